"""Cases for Darknet's layers, element-wise fusions, non-finite checks and Adam."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchops
from benchmarks.case import (
    BF16,
    F32,
    FUSED_ON_CPU,
    MEMORY_BOUND,
    Case,
    Function,
    Peer,
    Scale,
    gain,
    label,
    leaf,
    near_floor,
    tiny,
)
from benchmarks.results import BACKWARD, FORWARD, SAVED, SECOND_ORDER, WITH_BACKWARD

Shape = tuple[int, ...]

LARGE = (32, 128, 104, 104)
# The three scales of a detector's head. A stride of 2 needs the even maps that they come from.
MAP_13, MAP_19, MAP_76 = (128, 1024, 13, 13), (64, 1024, 19, 19), (32, 128, 76, 76)
MAP_26, MAP_38 = (128, 256, 26, 26), (64, 256, 38, 38)

ACTIVATIONS: dict[str, Function] = {
    "linear": lambda x: x,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "mish": F.mish,
    "swish": F.silu,
}


class Images(NamedTuple):
    """The shape, type and layout of a case."""

    shape: Shape
    dtype: torch.dtype
    cl: bool

    def leaf(self, *shape: int) -> Tensor:
        return leaf(*shape or self.shape, dtype=self.dtype, channels_last=self.cl)


def fitted(scale: Scale, shape: Shape, dtype: torch.dtype = F32, cl: bool = False) -> Images:
    batch, *plane = scale.fit(shape[0], *shape[2:], each=shape[1])
    return Images((batch, shape[1], *plane), dtype, cl)


def fused(
    operator: str,
    images: Images,
    inputs: Callable[[], Sequence[Any]],
    plain: Function,
    *notes: str,
) -> Case:
    """Compiling is slow, so the peer is eager unless the case goes through `compiled`."""
    name = label(images.shape, images.dtype, *notes, cl=images.cl)
    peers = [Peer("plain", plain, compiled=False)]
    return Case(operator, name, inputs, getattr(torchops, operator), peers)


def compiled(case: Case) -> Case:
    return replace(case, peers=[replace(peer, compiled=True) for peer in case.peers])


def unfused(case: Case, linear: bool = False) -> Case:
    """For what is one kernel in PyTorch too, in each pass."""
    at_floor = near_floor(FORWARD, BACKWARD, WITH_BACKWARD, SECOND_ORDER)
    return replace(case, gpu_targets=at_floor, cpu_targets=(), linear=linear)


def plain_batch_norm(*arguments: Any) -> Tensor:
    *of_batch_norm, activation = arguments
    return ACTIVATIONS[activation](F.batch_norm(*of_batch_norm))


def batch_norm(images: Images, activation: str, training: bool = True) -> Case:
    channels = images.shape[1]

    def inputs() -> Sequence[Any]:
        vectors = torch.zeros(channels), torch.ones(channels), leaf(channels), leaf(channels)
        return images.leaf(), *vectors, training, 0.1, 1e-5, activation

    notes = activation, "" if training else "eval"
    case = compiled(fused("batch_norm_act", images, inputs, plain_batch_norm, *notes))
    if activation != "mish" or not training:
        return case
    halved = gain(2, SAVED, over="eager")
    targets = MEMORY_BOUND + gain(2, WITH_BACKWARD) + gain(10, SECOND_ORDER) + halved
    return replace(case, gpu_targets=targets, cpu_targets=FUSED_ON_CPU + halved)


def plain_moments(x: Tensor) -> tuple[Tensor, ...]:
    return torch.var_mean(x, (0, 2, 3))[::-1]


def moments(images: Images) -> Case:
    return fused("channel_moments", images, lambda: (images.leaf(),), plain_moments)


def plain_affine(x: Tensor, scale: Tensor, bias: Tensor, activation: str) -> Tensor:
    scale, bias = (vector.to(x.dtype)[:, None, None] for vector in (scale, bias))
    return ACTIVATIONS[activation](torch.addcmul(bias, x, scale))


def affine(images: Images) -> Case:
    def inputs() -> Sequence[Any]:
        return images.leaf(), leaf(images.shape[1]), leaf(images.shape[1]), "swish"

    return fused("channel_affine", images, inputs, plain_affine, "swish")


def plain_shortcut(x: Tensor, source: Tensor, activation: str) -> Tensor:
    if source.shape == x.shape:
        return ACTIVATIONS[activation](x + source)
    total = x.clone()
    total[:, : source.shape[1]] += source
    return ACTIVATIONS[activation](total)


def shortcut(images: Images, narrow: bool = False) -> Case:
    batch, channels, *plane = images.shape
    source = (batch, channels // 2 if narrow else channels, *plane)

    def inputs() -> Sequence[Any]:
        return images.leaf(), images.leaf(*source), "mish"

    return fused("shortcut", images, inputs, plain_shortcut, "mish", "half" if narrow else "")


def plain_gated(x: Tensor, gate: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x * gate)


def gated(images: Images, per: str, activation: str = "linear") -> Case:
    """A gate `per` "channel" or "cell", which is scale_channels, or per "element", which is sam."""
    batch, channels, *plane = images.shape
    gate = {"channel": (batch, channels, 1, 1), "cell": (batch, 1, *plane), "element": ()}[per]

    def inputs() -> Sequence[Any]:
        return images.leaf(), images.leaf(*gate), activation

    operator, note = ("scale_channels", f"g/{per}") if gate else ("sam", "")
    return fused(operator, images, inputs, plain_gated, activation, note)


def plain_upsample(x: Tensor, stride: int) -> Tensor:
    if stride > 0:
        return F.interpolate(x, scale_factor=float(stride))
    return F.avg_pool2d(x, -stride, divisor_override=1)


def plain_reorg3d(x: Tensor, stride: int) -> Tensor:
    blocks = x.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
    if x.is_contiguous():
        return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3).contiguous()
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).contiguous().movedim(3, 1)


def plain_reorg(x: Tensor, stride: int) -> Tensor:
    batch, _, height, width = x.shape
    moved = plain_reorg3d(x.reshape(batch, -1, height * stride, width * stride), stride)
    output = moved.view(batch, -1, height // stride, width // stride)
    return output if x.is_contiguous() else output.contiguous(memory_format=torch.channels_last)


def moving(operator: str, images: Images, stride: int) -> Case:
    plain = {"upsample": plain_upsample, "reorg": plain_reorg, "reorg3d": plain_reorg3d}[operator]
    case = fused(operator, images, lambda: (images.leaf(), stride), plain, f"s{stride}")
    return unfused(case, linear=True)


def flatten(images: Images) -> Case:
    def plain(x: Tensor) -> Tensor:
        return x.flatten(2).mT.clone(memory_format=torch.contiguous_format)

    return unfused(fused("flatten", images, lambda: (images.leaf(),), plain), linear=True)


def unflatten(images: Images) -> Case:
    batch, channels, *plane = images.shape

    def inputs() -> Sequence[Any]:
        return images.leaf(batch, math.prod(plane), channels), plane

    def plain(x: Tensor, plane: Shape) -> Tensor:
        return x.mT.unflatten(2, plane).clone(memory_format=torch.contiguous_format)

    return unfused(fused("unflatten", images, inputs, plain), linear=True)


def plain_softmax(x: Tensor, dim: int, groups: int, temperature: float) -> Tensor:
    if x.is_contiguous():
        return (x / temperature).unflatten(dim, (groups, -1)).softmax(dim + 1).flatten(dim, dim + 1)
    runs = (x / temperature).movedim(dim, -1).unflatten(-1, (groups, -1))
    return runs.softmax(-1).flatten(-2).movedim(-1, dim)


def softmax(images: Images, groups: int) -> Case:
    def inputs() -> Sequence[Any]:
        return images.leaf(), 1, groups, 0.5

    return fused("softmax", images, inputs, plain_softmax, f"g{groups}")


def yolo9000_group_sizes() -> list[int]:
    """1846 groups of 1 to 149 nodes, 9418 in all, with the median and tail of YOLO9000's tree."""
    count, singles = 1846, 46
    shares = ((number + 0.5) / (count - singles) for number in range(count - singles))
    sizes = [min(int(2 + 4.02 * (share**-0.482 - 1)), 149) for share in shares] + [1] * singles
    random.Random(0).shuffle(sizes)
    return sizes


class Groups:
    """A tree, and the indices with which plain PyTorch works on its sibling groups."""

    def __init__(self, sizes: list[int]) -> None:
        owners = [group for group, size in enumerate(sizes) for _ in range(size)]
        self.tree = torchops.WordTree([group - 1 for group in owners]).to(
            torch.get_default_device()
        )
        self.count, self.owners = len(sizes), torch.tensor(owners)
        # Groups are padded to a power of two with the index of an extra column.
        rows: dict[int, list[list[int]]] = {}
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
            width = 1 << (size - 1).bit_length()
            padding = [len(owners)] * (width - size)
            rows.setdefault(width, []).append([*range(end - size, end), *padding])
        self.shapes = [(len(members), width) for width, members in rows.items()]
        self.padded = torch.cat([torch.tensor(members).flatten() for members in rows.values()])
        self.unpadded = self.padded.argsort()[: len(owners)]


def tree_softmax_by_scatter(x: Tensor, groups: Groups) -> Tensor:
    index, empty = groups.owners.expand_as(x), x.new_zeros(len(x), groups.count)
    highest = empty.scatter_reduce(1, index, x.detach(), "amax", include_self=False)
    weights = (x - highest.gather(1, index)).exp()
    return weights / empty.scatter_add(1, index, weights).gather(1, index)


def tree_softmax_by_padding(x: Tensor, groups: Groups) -> Tensor:
    padded = F.pad(x, (0, 1), value=-math.inf).gather(1, groups.padded.expand(len(x), -1))
    buckets = padded.split([count * width for count, width in groups.shapes], 1)
    pairs = zip(buckets, groups.shapes, strict=True)
    results = [bucket.unflatten(1, shape).softmax(2).flatten(1) for bucket, shape in pairs]
    return torch.cat(results, 1).gather(1, groups.unpadded.expand_as(x))


def tree_softmax(scale: Scale, rows: int) -> Case:
    sizes = yolo9000_group_sizes()
    shape = (*scale.fit(rows, each=sum(sizes)), sum(sizes))
    return Case(
        "tree_softmax",
        label(shape, F32),
        lambda: (leaf(*shape), Groups(sizes)),
        lambda x, groups: torchops.tree_softmax(x, groups.tree, 1),
        [Peer("scatter", tree_softmax_by_scatter), Peer("padded", tree_softmax_by_padding)],
        MEMORY_BOUND + gain(5, FORWARD, WITH_BACKWARD),
    )


def plain_l2(prediction: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    delta = truth - prediction
    return delta * delta, delta


def plain_smooth_l1(prediction: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    delta = truth - prediction
    clamped = F.hardtanh(delta)
    return clamped * delta.lerp(clamped, -1.0), clamped


def plain_cross_entropy(prediction: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    return -prediction.masked_fill(truth == 0, 1).log(), truth - prediction


# The number of tensors, the other arguments, and the peer.
ELEMENT_WISE: dict[str, tuple[int, tuple[Any, ...], Function]] = {
    "l2_error": (2, (), plain_l2),
    "smooth_l1_error": (2, (), plain_smooth_l1),
    "cross_entropy_error": (2, (), plain_cross_entropy),
    "weighted_sum": (3, (), lambda a, b, s: b.lerp(a, s)),
    "add_activate": (3, ("tanh",), lambda a, b, c, _: (a + b).add_(c).tanh_()),
    "sum_of_products": (4, (), lambda a1, a2, b1, b2: torch.addcmul(a1 * a2, b1, b2)),
    "activate_multiply": (2, ("logistic",), lambda a, b, _: a.sigmoid() * b),
    "scale_add": (1, (1.5, 0.25), lambda x, alpha, beta: torch.rsub(x, beta, alpha=-alpha)),
    "suppress": (1, (0.5,), F.hardshrink),
}


def element_wise(operator: str, images: Images) -> Case:
    count, settings, plain = ELEMENT_WISE[operator]

    def inputs() -> Sequence[Any]:
        tensors = [images.leaf() for _ in range(count)]
        if operator == "cross_entropy_error":
            tensors[0].detach().sigmoid_()
        return *tensors, *settings

    return fused(operator, images, inputs, plain)


def mask_fill(images: Images) -> Case:
    def inputs() -> Sequence[Any]:
        return images.leaf(), images.leaf().detach().round(), 0.0

    def plain(x: Tensor, mask: Tensor, value: float) -> Tensor:
        return torch.where(mask == value, value, x)

    return replace(fused("mask_fill", images, inputs, plain), passes=(FORWARD, WITH_BACKWARD))


def detector_parameters(scale: Scale) -> list[int]:
    """The sizes of 330 tensors and 62 million values, about those of YOLOv4."""
    blocks = {64: 7, 128: 15, 256: 14, 512: 11, 1024: 8}
    sizes = [
        size
        for width, count in blocks.items()
        for size in [9 * width**2 // 2, width**2 // 2, *[width, width // 2] * 2] * count
    ]
    divisor = max(4 * sum(sizes) / scale.elements, 1)
    return [math.ceil(size / divisor) for size in sizes]


def forward_only(case: Case) -> Case:
    return replace(case, passes=(FORWARD,), gpu_targets=near_floor(FORWARD))


def plain_has_nonfinite(tensors: list[Tensor]) -> Tensor:
    """The kernel of torch.amp.GradScaler, which also multiplies by one."""
    found = tensors[0].new_zeros(())
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, found + 1)
    return found.bool()


def has_nonfinite_by_norms(tensors: list[Tensor]) -> Tensor:
    return ~torch.stack(torch._foreach_norm(tensors, math.inf)).isfinite().all()


def has_nonfinite(scale: Scale) -> Case:
    sizes = detector_parameters(scale)
    peers = {"unscale": plain_has_nonfinite, "norms": has_nonfinite_by_norms}
    return forward_only(
        Case(
            "has_nonfinite",
            label((sum(sizes),), F32, f"in {len(sizes)}"),
            lambda: ([torch.randn(size) for size in sizes],),
            torchops.has_nonfinite,
            [Peer(name, function, compiled=False) for name, function in peers.items()],
        )
    )


def plain_fix_nonfinite(x: Tensor) -> Tensor:
    replacements = torch.arange(1, x.numel() + 1, device=x.device).reciprocal().view(x.shape)
    return torch.where(x.isfinite(), x, replacements, out=x)


def fix_nonfinite(images: Images) -> Case:
    def inputs() -> Sequence[Any]:
        return (images.leaf().detach().log(),)

    case = fused("fix_nonfinite_", images, inputs, plain_fix_nonfinite)
    return replace(forward_only(case), in_place=True)


def our_adam(params: list[Tensor], grads: list[Tensor], *state: list[Tensor]) -> Any:
    settings = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 5e-4}
    torchops.adam_update_(params, grads, *state, **settings)
    return params, state[:2]


def fused_adam(params: list[Tensor], grads: list[Tensor], *state: list[Tensor]) -> Any:
    """The two calls of torch.optim.Adam(fused=True), without its Python."""
    exp_avgs, exp_avg_sqs, steps = state
    settings = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 5e-4}
    torch._foreach_add_(steps, 1)
    torch._fused_adam_(
        params, grads, exp_avgs, exp_avg_sqs, [], steps, **settings, amsgrad=False, maximize=False
    )
    return params, state[:2]


def adam(scale: Scale) -> Case:
    sizes = detector_parameters(scale)

    def inputs() -> Sequence[Any]:
        lists = ([torch.rand(size) + 0.5 for size in sizes] for _ in range(4))
        return *lists, [torch.zeros(()) for _ in sizes]

    name = label((sum(sizes),), F32, f"in {len(sizes)}")
    peers = [Peer("fused", fused_adam, compiled=False)]
    return forward_only(Case("adam_update_", name, inputs, our_adam, peers, (), (), in_place=True))


def cases(scale: Scale) -> Iterator[Case]:
    def planar(shape: Shape, dtype: torch.dtype = F32) -> Images:
        return fitted(scale, shape, dtype)

    def last(shape: Shape, dtype: torch.dtype = BF16) -> Images:
        return fitted(scale, shape, dtype, cl=True)

    for images in planar(LARGE), last(LARGE), planar(MAP_19), last(MAP_13), planar(MAP_76, BF16):
        yield batch_norm(images, "mish")
    for images in planar(MAP_13, BF16), last(MAP_19):
        yield batch_norm(images, "leaky")
    yield batch_norm(last(MAP_76, F32), "mish", training=False)
    yield tiny(batch_norm(planar((2, 4, 2, 2)), "leaky"))
    yield from map(moments, [planar(MAP_13), last(MAP_76)])
    yield from map(affine, [planar(MAP_19, BF16), last(MAP_13)])

    yield shortcut(planar(MAP_19, BF16), narrow=True)
    yield shortcut(last(MAP_76))
    for images in planar(LARGE), last(LARGE):
        yield compiled(gated(images, "channel"))
    yield gated(planar(MAP_13, BF16), "channel", "swish")
    yield gated(planar(MAP_19), "cell")
    yield gated(last(MAP_76), "cell")
    yield gated(planar(MAP_13), "element", "swish")
    yield gated(last(MAP_19), "element", "swish")

    for images in planar(LARGE), last(LARGE):
        yield compiled(moving("upsample", images, 2))
    yield moving("upsample", planar(MAP_13, BF16), 2)
    yield moving("upsample", last(MAP_19), 2)
    yield moving("upsample", planar(MAP_76), -2)
    yield moving("reorg", planar(MAP_26), 2)
    yield moving("reorg", last(MAP_38), 2)
    for images in planar(LARGE), last(LARGE):
        yield compiled(moving("reorg3d", images, 2))
    yield flatten(planar(MAP_13, BF16))
    yield flatten(last(MAP_76))
    yield unflatten(planar(MAP_19))

    yield softmax(planar((256, 255, 19, 19)), 3)
    yield softmax(last((16, 255, 76, 76)), 3)
    yield softmax(planar((512, 255, 13, 13), BF16), 3)
    yield softmax(planar((16, 255, 76, 76), BF16), 3)
    yield softmax(planar((64, 4, 256, 256)), 1)
    yield softmax(planar((64, 1000, 19, 19)), 1)
    yield tree_softmax(scale, 6936)

    yield element_wise("l2_error", last(MAP_76))
    yield element_wise("smooth_l1_error", planar(MAP_19))
    yield element_wise("cross_entropy_error", planar(MAP_13))
    yield element_wise("weighted_sum", last(MAP_19))
    yield element_wise("add_activate", planar(MAP_76, BF16))
    yield element_wise("sum_of_products", last(MAP_13, F32))
    yield element_wise("activate_multiply", planar(MAP_19, BF16))
    yield unfused(element_wise("scale_add", last(MAP_76)), linear=True)
    yield unfused(element_wise("suppress", planar(MAP_13)))
    yield mask_fill(planar(MAP_19))

    yield has_nonfinite(scale)
    yield fix_nonfinite(planar(MAP_76))
    yield adam(scale)
