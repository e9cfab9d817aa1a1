import itertools
from functools import partial

import torch
from formulas import darknet as formulas
from support.tensors import normal, uniform

import torchops
from table.entry import NOT_AN_IMAGE, Module, Operator, Procedure

VIEWS = {"backward_kernels": "its gradient is a view"}

PER_CHANNEL = ("running_mean", "running_var", "weight", "bias", "scale")
# Groups of 3, 2, 1, 4 and 2 nodes.
PARENTS = [-1, -1, -1, 0, 0, 2, 1, 1, 1, 1, 3, 3]
UNKNOWN_ACTIVATION = ("activation", "mush")
BAD_SOFTMAX_SETTINGS = (("dim", 4), ("dim", -5), ("temperature", 0.0), ("temperature", -1.0))
ONE_GRADIENT = {"only_asked_gradients": "the terms of a sum share one gradient"}


def random_signs(*shape):
    return normal(*shape).sign()


def clear_of(threshold, *shape):
    """Magnitudes on both sides of `threshold`, too far from it for rounding to change the side."""
    return threshold * random_signs(*shape) * (1 + random_signs(*shape) * uniform(*shape) / 2)


def batch_norm_arguments(*shape, training=True):
    channels = shape[1]
    return {
        "x": 2 * normal(*shape) + 1,
        "running_mean": None if training else normal(channels),
        "running_var": None if training else 4 * uniform(channels),
        "weight": random_signs(channels) * uniform(channels),
        "bias": normal(channels),
        "training": training,
        # A few values can have almost no variance, which a small eps would make ill-conditioned.
        "eps": 1e-5 if shape[0] * torch.Size(shape[2:]).numel() >= 16 else 0.25,
        "activation": "mish",
        "residual": normal(*shape),
    }


def affine_arguments(*shape):
    parameters = {"scale": normal(shape[1]), "bias": normal(shape[1])}
    return {"x": normal(*shape), **parameters, "activation": "swish"}


def operands(*names, **settings):
    return lambda *shape: {name: normal(*shape) for name in names} | settings


def gated_arguments(per_cell, batch, channels, *plane):
    gate = normal(batch, 1, *plane) if per_cell else normal(batch, channels, 1, 1)
    return {"x": normal(batch, channels, *plane), "gate": gate, "activation": "swish"}


def smooth_l1_arguments(*shape):
    prediction = normal(*shape)
    return {"prediction": prediction, "truth": prediction + clear_of(1, *shape)}


def bounds_of(group_sizes):
    return torch.tensor([0, *itertools.accumulate(group_sizes)], dtype=torch.int32)


ELEMENT_WISE = {
    "sam": operands("x", "gate", activation="mish"),
    "l2_error": operands("prediction", "truth"),
    "smooth_l1_error": smooth_l1_arguments,
    # No truth is zero, where the error jumps and finite differences fail.
    "cross_entropy_error": lambda *shape: {"prediction": uniform(*shape), "truth": uniform(*shape)},
    "weighted_sum": operands("a", "b", "s"),
    "add_activate": operands("a", "b", "c", activation="tanh"),
    "sum_of_products": operands("a1", "a2", "b1", "b2"),
    "activate_multiply": operands("a", "b", activation="logistic"),
    "scale_add": operands("x", alpha=1.5, beta=-0.25),
    "suppress": lambda *shape: {"x": clear_of(0.5, *shape), "alpha": 0.5},
    "mask_fill": lambda *shape: {
        "x": normal(*shape),
        "mask": torch.randint(3, shape).double(),
        "mask_value": 1.0,
        "value": -2.5,
    },
}


def on_images(arguments):
    """The default sample is [2, 3, 2, 4]."""
    return lambda batch, size: arguments(batch, size, 2, size + 1)


def entry(name, sample, *refuses, **options):
    return Operator(name, getattr(formulas, name), sample, refuses, **options)


def element_wise_entry(name, *refuses, **options):
    """Every operand after the first is refused if it would have to be broadcast."""
    sample = ELEMENT_WISE[name](1)
    _, *others = (key for key, value in sample.items() if torch.is_tensor(value))
    refuses += tuple((key, normal(2, 3, 1, 4)) for key in others)
    refuses += (UNKNOWN_ACTIVATION,) if "activation" in sample else ()
    return entry(name, on_images(ELEMENT_WISE[name]), *refuses, **options)


def wrong_vectors(*names):
    return [(name, wrong) for name in names for wrong in (uniform(4), uniform(1, 3))]


def batch_norm_entry(training, *refuses):
    return entry(
        "batch_norm_act",
        on_images(partial(batch_norm_arguments, training=training)),
        ("x", normal(3)),
        ("residual", normal(2, 3, 1, 4)),
        UNKNOWN_ACTIVATION,
        *wrong_vectors("weight", "bias"),
        *refuses,
        variant="training" if training else "evaluation",
        constant=("running_mean", "running_var"),
        float32=PER_CHANNEL,
    )


def shortcut_sample(batch, size):
    x, source = normal(batch, size + 1, 2, 3), normal(batch, size, 4, 6)
    return {"x": x, "source": source, "activation": "mish"}


def scale_channels_entry(per_cell):
    return entry(
        "scale_channels",
        on_images(partial(gated_arguments, per_cell)),
        *[("gate", normal(*shape)) for shape in [(2, 4, 1, 1), (1, 3, 1, 1), (2, 1, 2, 1), (2, 3)]],
        ("x", normal(2, 3)),
        UNKNOWN_ACTIVATION,
        variant="cells" if per_cell else "channels",
    )


def rearranging_entry(name, *refuses, **settings):
    return entry(
        name,
        lambda batch, size: {"x": normal(batch, 4 * size, 2, 2 * size), "stride": 2, **settings},
        ("x", normal(4, 4, 4)),
        ("stride", 0),
        ("stride", -5),
        *refuses,
    )


def tree_softmax_sample(batch, size):
    x, bounds = normal(batch, len(PARENTS), 2, size), bounds_of([3, 2, 1, 4, 2])
    return {"x": x, "bounds": bounds, "dim": 1, "temperature": 0.5}


OPERATORS = [
    batch_norm_entry(True),
    batch_norm_entry(
        False,
        *wrong_vectors("running_mean", "running_var"),
        ("running_mean", None),
        ("running_var", None),
    ),
    entry(
        "channel_moments",
        on_images(operands("x", correction=1)),
        ("x", normal(3)),
        exempt={"any_batch": "it reduces over the batch"},
    ),
    entry(
        "channel_affine",
        on_images(affine_arguments),
        ("x", normal(3)),
        UNKNOWN_ACTIVATION,
        *wrong_vectors("scale", "bias"),
        float32=PER_CHANNEL,
    ),
    entry(
        "shortcut",
        shortcut_sample,
        *[("source", normal(*shape)) for shape in [(1, 3, 4, 6), (2, 3, 6, 6), (3, 4, 6)]],
        UNKNOWN_ACTIVATION,
        resized=2,
        exempt=ONE_GRADIENT,
    ),
    scale_channels_entry(per_cell=False),
    scale_channels_entry(per_cell=True),
    element_wise_entry("sam"),
    rearranging_entry("upsample", scale=0.5),
    rearranging_entry("reorg", ("stride", 3), ("x", normal(2, 6, 2, 6))),
    rearranging_entry("reorg3d", ("stride", 3), ("x", normal(2, 4, 2, 5))),
    entry("flatten", on_images(operands("x")), ("x", normal(2, 3)), exempt=NOT_AN_IMAGE | VIEWS),
    entry(
        "unflatten",
        lambda batch, size: {"x": normal(batch, 6, size), "shape": (2, 3)},
        ("x", normal(6, 3)),
        *[("shape", shape) for shape in [(6,), (2, 4), (-2, -3), (4, 2, 3), (1, 3, 2, 3)]],
        exempt={"channels_last": "its input is not an image, and its output is contiguous"} | VIEWS,
    ),
    entry(
        "softmax",
        lambda batch, size: {
            "x": normal(batch, 2 * size + 2, 2, size),
            "dim": 1,
            "groups": 2,
            "temperature": 0.5,
        },
        ("groups", 0),
        ("groups", 3),
        *BAD_SOFTMAX_SETTINGS,
    ),
    entry(
        "tree_softmax",
        tree_softmax_sample,
        ("bounds", bounds_of([12])[None]),
        ("bounds", bounds_of([])[:0]),
        *BAD_SOFTMAX_SETTINGS,
        structure=("bounds",),
        through_ops=True,
    ),
    element_wise_entry("l2_error"),
    element_wise_entry("smooth_l1_error"),
    element_wise_entry("cross_entropy_error"),
    element_wise_entry("weighted_sum"),
    element_wise_entry("add_activate", exempt=ONE_GRADIENT),
    element_wise_entry("sum_of_products"),
    element_wise_entry("activate_multiply"),
    element_wise_entry("scale_add"),
    element_wise_entry("suppress", exempt={"own_gpu_kernels": "PyTorch's hardshrink is as fast"}),
    element_wise_entry("mask_fill", constant=("mask",), any_type=("mask",)),
]


def spoiled(*shape):
    """NaN or an infinity in every third element, the first included."""
    x = normal(*shape)
    for start, value in zip((0, 3, 6), (torch.nan, torch.inf, -torch.inf), strict=True):
        x.view(-1)[start::9] = value
    return x


def adam_arguments(*shapes):
    """Parameters that have each taken a different number of steps."""
    return {
        "params": [normal(*shape) for shape in shapes],
        "grads": [normal(*shape) for shape in shapes],
        "exp_avgs": [normal(*shape) / 2 for shape in shapes],
        "exp_avg_sqs": [uniform(*shape) for shape in shapes],
        "steps": [torch.tensor(7.0 * number) for number in range(len(shapes))],
        "lr": 0.5,
        "betas": (0.8, 0.95),
        "eps": 0.01,
        "weight_decay": 0.25,
        "clamp": 1.0,
        "zero_grad": True,
    }


PROCEDURES = [
    Procedure(
        "has_nonfinite",
        formulas.has_nonfinite,
        on_images(lambda *shape: {"tensors": [normal(*shape), spoiled(*shape), normal(shape[1])]}),
    ),
    Procedure(
        "fix_nonfinite_", formulas.fix_nonfinite_, on_images(lambda *shape: {"x": spoiled(*shape)})
    ),
    Procedure(
        "adam_update_",
        formulas.adam_update_,
        on_images(lambda *shape: adam_arguments(shape, (shape[1] + 1,))),
    ),
]


def images(*channels):
    return lambda: [normal(2, count, 4, 6) for count in channels]


MODULES = [
    Module("BatchNormAct2d", {"num_features": 3, "activation": "mish"}, images(3, 3)),
    Module("ChannelAffine", {"num_features": 3, "activation": "leaky"}, images(3)),
    Module("Shortcut", {"activation": "leaky"}, images(3, 2)),
    Module("ScaleChannels", {"activation": "swish"}, images(3, 1)),
    Module("SAM", {"activation": "logistic"}, images(3, 3)),
    Module("Upsample", {"stride": 3, "scale": 0.5}, images(3)),
    Module("Reorg", {"stride": 2, "reverse": True}, images(4)),
    Module("Reorg3d", {"stride": 2, "reverse": True}, images(16)),
    Module("Softmax", {"dim": 1, "groups": 2, "temperature": 0.5}, images(6)),
    Module(
        "TreeSoftmax",
        lambda: {"tree": torchops.WordTree(PARENTS), "dim": 1, "temperature": 0.5, "log": True},
        images(len(PARENTS)),
    ),
]
