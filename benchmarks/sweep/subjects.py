"""For each public operator and module, how a draw becomes a float32 case of a benchmark family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from formulas import darknet as darknet_formulas
from formulas import gauss_newton as gauss_newton_formulas
from formulas import lstm as lstm_formulas
from formulas.precision import widen
from torch import Tensor, nn

import torchops
from benchmarks.case import F32, GPU_SCALE, Case, Function, Peer, Scale, label, leaf
from benchmarks.families import (
    alignment,
    darknet,
    gauss_newton,
    lstm,
    lstm_sequences,
    pooling,
    trees,
)
from benchmarks.results import FORWARD
from benchmarks.sweep.draw import F64, Draw

AS_DRAWN = GPU_SCALE  # shrinks nothing
WINDOWS = (pooling.STEM, pooling.HALVING, (3, 1, 1), (3, 3, 0), (4, 3, 1))
ACTIVATION_MODULES = {"leaky": partial(nn.LeakyReLU, 0.1), "mish": nn.Mish, "swish": nn.SiLU}


@dataclass(frozen=True)
class Subject:
    case: Callable[[Draw], Case]
    # The positions of the inputs that stay float32 beside 16-bit ones.
    wide: tuple[int, ...] = ()
    # The call through torch.ops, where its arguments are not the case's inputs.
    through_ops: Function | None = None
    # The module that wraps an operator: its name, and how many inputs precede its settings.
    module: tuple[str, int] | None = None


def new_case(
    operator: str, shape: Sequence[int], inputs: Callable[[], Sequence[Any]], plain: Function
) -> Case:
    ours = getattr(torchops, operator)
    return Case(operator, label(shape, F32), inputs, ours, [Peer("plain", plain)])


def with_formula(case: Case, formulas: ModuleType) -> Case:
    """Adds the tests' formula, for a type or a layout that the family's peers refuse."""
    return replace(case, peers=[*case.peers, Peer("formula", getattr(formulas, case.operator))])


def images(draw: Draw, each: int = 1, channels: int = 1, plane: int = 1) -> darknet.Images:
    """`channels` and `plane` divide the sizes that they name."""
    batch, depth, height, width = draw.sizes(8, 64, 32, 32, each=each * channels * plane**2)
    return darknet.Images((batch, depth * channels, height * plane, width * plane), F32, False)


def activation(draw: Draw) -> str:
    return draw.pick(*darknet.ACTIVATIONS)


def batch_norm(draw: Draw) -> Case:
    return darknet.batch_norm(images(draw, plane=2), activation(draw), draw.pick(True, False))


def batch_norm_module(draw: Draw) -> Case:
    shape, name = images(draw, plane=2).shape, draw.pick(*ACTIVATION_MODULES)
    training = draw.pick(True, False)

    def inputs() -> Sequence[Any]:
        ours = torchops.BatchNormAct2d(shape[1], activation=name)
        other = nn.Sequential(nn.BatchNorm2d(shape[1]), ACTIVATION_MODULES[name]())
        other[0].weight, other[0].bias = ours.weight, ours.bias
        return nn.ModuleList([ours, other]).train(training), leaf(*shape)

    return Case(
        "BatchNormAct2d",
        label(shape, F32, name, eval=not training),
        inputs,
        lambda pair, x: pair[0](x),
        [Peer("modules", lambda pair, x: pair[1](x))],
    )


def affine_module(draw: Draw) -> Case:
    shape, name = images(draw).shape, activation(draw)
    return Case(
        "ChannelAffine",
        label(shape, F32, name),
        lambda: (torchops.ChannelAffine(shape[1], activation=name), leaf(*shape)),
        lambda module, x: module(x),
        [Peer("plain", lambda module, x: darknet.plain_affine(x, *module.parameters(), name))],
    )


def upsample(draw: Draw) -> Case:
    stride = draw.pick(2, 3, -2)
    drawn = images(draw, each=stride**2) if stride > 0 else images(draw, plane=-stride)
    return darknet.moving("upsample", drawn, stride)


def softmax(draw: Draw) -> Case:
    groups = draw.pick(1, 3)
    return darknet.softmax(images(draw, channels=groups), groups)


def tree_softmax(draw: Draw, as_module: bool = False) -> Case:
    sizes = darknet.yolo9000_group_sizes()[: draw.width(1846)]
    shape = (*draw.sizes(2, each=2 * sum(sizes)), sum(sizes))

    def inputs() -> Sequence[Any]:
        groups = darknet.Groups(sizes)
        groups.module = torchops.TreeSoftmax(groups.tree, 1)
        return leaf(*shape), groups

    case = replace(darknet.tree_softmax(AS_DRAWN, 1), label=label(shape, F32), inputs=inputs)
    return replace(case, ours=lambda x, groups: groups.module(x)) if as_module else case


def optimizer(draw: Draw) -> Case:
    case = darknet.adam(Scale(draw.elements))

    def inputs() -> Sequence[Any]:
        params, grads = draw.converted(case.inputs()[:2])
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return torchops.Adam(params), torch.optim.Adam(params, fused=True)

    peers = [Peer("fused", lambda _, other: other.step())]
    return replace(case, inputs=inputs, ours=lambda ours, _: ours.step(), peers=peers)


def adam_through_ops(*lists: list[Tensor]) -> None:
    torch.ops.torchops.adam_update_(*lists, lr=0.01, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1)


def pool(dimensions: int, build: Callable[..., Case], draw: Draw) -> Case:
    window = draw.pick(*WINDOWS)
    least = window[0] - 2 * window[2]
    batch, channels, *space = draw.sizes(
        8, 64, *[(4096, 48, 16)[dimensions - 1]] * dimensions, each=2
    )
    return build(AS_DRAWN, (batch, channels, *(max(size, least, 4) for size in space)), window)


def rows(draw: Draw, each: int) -> tuple[int, ...]:
    return draw.sizes(256, 512, each=each)


def layer_norm_gates(draw: Draw) -> Case:
    count, width = rows(draw, 18)

    def inputs() -> Sequence[Any]:
        vectors = [leaf(size * width) for size in (4, 4, 4, 1, 1)]
        return leaf(count, width), leaf(count, 4 * width), leaf(count, 4 * width), *vectors

    plain = lstm_formulas.layer_norm_lstm_gates
    return new_case("layer_norm_lstm_gates", (count, width), inputs, plain)


def conv_gates(draw: Draw) -> Case:
    batch, channels, *plane = shape = images(draw, each=5).shape

    def inputs() -> Sequence[Any]:
        return (
            leaf(*shape),
            leaf(batch, 4 * channels, *plane),
            leaf(4 * channels),
            leaf(3, channels),
        )

    return new_case("conv_lstm_gates", shape, inputs, lstm_formulas.conv_lstm_gates)


def with_products(draw: Draw, *typical: int, cost: int = 1) -> tuple[int, ...]:
    """Sizes, and then a width whose square the work grows with."""
    width = draw.width(2048, 0.4)
    return *draw.sizes(*typical, each=cost * width * (8 + width / 8)), width


def sequences(draw: Draw) -> tuple[int, ...]:
    steps, batch, width = with_products(draw, 64, 32)
    return min(steps, lstm_sequences.LONGEST_LOOP), batch, width


def lstm_module(draw: Draw) -> Case:
    shape, variant = sequences(draw), draw.pick("", "", "layer_norm", *lstm_sequences.VARIANTS)
    if variant == "layer_norm":
        case = lstm_sequences.layer_norm(shape, F32)
        return replace(case, label=f"{case.label} {variant}")
    return lstm_sequences.first_order("LSTM", shape, F32, variant)


def lstm_layer(draw: Draw) -> Case:
    _, batch, width = shape = sequences(draw)

    def inputs() -> Sequence[Any]:
        weights = [(leaf(1, 4 * width, width) / width).detach().requires_grad_() for _ in range(2)]
        return leaf(*shape), leaf(1, batch, width), leaf(1, batch, width), *weights

    def native(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> Any:
        layer, training = [weight[0].contiguous() for weight in weights], torch.is_grad_enabled()
        state = hidden.contiguous(), cell.contiguous()
        return torch.lstm(x, state, layer, False, 1, 0.0, training, False, False)

    case = new_case("lstm_layer", shape, inputs, lstm_formulas.lstm_layer)
    return replace(case, peers=[*case.peers, Peer("native", native)])


def one_step(case: Case) -> Case:
    """Without the family's loop over time. Every peer runs, since nn.LSTMCell has no vmap."""
    peers = [replace(peer, eager=True) for peer in case.peers]
    return replace(case, label=case.label.removeprefix(f"{lstm.STEPS}x"), peers=peers)


def cell(build: Callable[..., Case], draw: Draw) -> Case:
    return one_step(build(AS_DRAWN, *with_products(draw, 2), F32))


def conv_cell(draw: Draw) -> Case:
    batch, height, width, channels = with_products(draw, 8, 16, 16, cost=9)
    shape = (batch, channels, height, width)
    return one_step(lstm.conv_cell(AS_DRAWN, shape, F32, False, draw.pick(True, False)))


def network(name: str, draw: Draw) -> Case:
    width = draw.width(64 if name == "RNTN" else 512, 0.35)
    work = width * (width / 2 if name == "RNTN" else 8)
    (count,) = draw.sizes(2, each=trees.NODES_PER_TREE * work)
    # Making and parsing the trees is slow Python.
    return trees.network(AS_DRAWN, name, min(count, 1024), width, 1)


def tensor_compose(draw: Draw) -> Case:
    width = draw.width(96, 0.3)
    return trees.tensor_compose(AS_DRAWN, *draw.sizes(2, each=2 * width**2), width, F32)


def node_classify(draw: Draw) -> Case:
    width = draw.width(512)
    return trees.node_classify(AS_DRAWN, *draw.sizes(2, each=width + 20), width, F32)


def in_float64_too(case: Case, draw: Draw) -> Case:
    """These operators' peers compute in float32 whatever they are given."""
    if draw.dtype != F64:
        return case
    return with_formula(replace(case, peers=[]), gauss_newton_formulas)


def equations(draw: Draw) -> Case:
    channels, size = draw.width(128, 0.3), draw.pick(6, draw.width(134, 0.3))
    batch, points = draw.sizes(8, 4096, each=(channels + 8) * (size + 3))
    weights = draw.pick("", "point", "channel")
    case = gauss_newton.equations(AS_DRAWN, batch, points, channels, size, weights=weights)
    return in_float64_too(case, draw)


def sampled(draw: Draw, each: int) -> tuple[tuple[int, ...], int | None]:
    """An image, and a number of points or None for one at every pixel."""
    channels = draw.width(128, 0.3)
    batch, height, width = draw.sizes(4, 128, 128, each=each * (channels + 2))
    count = draw.pick(None, height * width // 16 + 1)
    return (batch, channels, height + 3, width + 3), count


def solve(draw: Draw) -> Case:
    size = draw.pick(6, draw.width(134, 0.4))
    case = gauss_newton.solving(AS_DRAWN, *draw.sizes(2, each=8 * size**2), size)
    return with_formula(case, gauss_newton_formulas)


def update_pose(draw: Draw) -> Case:
    (batch,) = draw.sizes(2, each=300)

    def inputs() -> Sequence[Any]:
        pose = gauss_newton.se3_by_rodrigues(torch.randn(batch, 6)).double().requires_grad_()
        return pose, *gauss_newton.solving(AS_DRAWN, batch, 6).inputs()

    def plain(pose: Tensor, *problem: Tensor) -> Tensor:
        step, _ = gauss_newton.solve_by_cholesky(*(tensor.double() for tensor in problem))
        return pose @ gauss_newton.se3_by_rodrigues(step[..., 0])

    return new_case("update_pose", (batch, 6, 6), inputs, plain)


def alignment_equations(draw: Draw) -> Case:
    shape, _ = sampled(draw, 16)

    def plain(source: Tensor, target: Tensor, depth: Tensor, camera: Tensor, pose: Tensor) -> Any:
        level = alignment.prepare_level(widen(source), widen(target), depth[:, None], camera, 1)
        terms = alignment._linearise(level, level.depth, pose)[:4]
        if draw.dtype == F64:
            return gauss_newton_formulas.equation_construction(*terms)
        return gauss_newton.equations_by_products(*terms)

    def inputs() -> Sequence[Any]:
        return alignment.make_inputs(shape, 0, True)[:5]

    return new_case("alignment_equations", shape, inputs, plain)


def dense_alignment(draw: Draw) -> Case:
    case = alignment.layer_case(AS_DRAWN, sampled(draw, 32)[0], 2, 2, training=True)
    peer = next(peer for peer in case.peers if peer.eager)
    in_float64 = partial(alignment.pose_step, equations=gauss_newton_formulas.equation_construction)
    step = in_float64 if draw.dtype == F64 else peer.step

    def plain(source: Tensor, target: Tensor, *geometry: Tensor) -> Any:
        return peer.function(widen(source), widen(target), *geometry, step=step)

    return replace(case, peers=[Peer(peer.name, plain)])


def element_wise(name: str, draw: Draw) -> Case:
    return darknet.element_wise(name, images(draw, each=darknet.ELEMENT_WISE[name][0]))


def quarters(name: str, draw: Draw) -> Case:
    return lstm.quarters(AS_DRAWN, name, *rows(draw, 4), F32)


def reorg(name: str, draw: Draw) -> Case:
    drawn = images(draw, channels=4 if name == "reorg" else 1, plane=2)
    return with_formula(darknet.moving(name, drawn, 2), darknet_formulas)


def grad_grad(draw: Draw) -> Case:
    return replace(pool(draw.pick(2, 3), pooling.grad_grad, draw), passes=(FORWARD,))


_GEOMETRY = (2, 3, 4)
SUBJECTS: dict[str, Subject] = {
    "batch_norm_act": Subject(batch_norm, wide=(1, 2, 3, 4)),
    "BatchNormAct2d": Subject(batch_norm_module, wide=(0,)),
    "channel_moments": Subject(lambda draw: darknet.moments(images(draw, plane=2))),
    "channel_affine": Subject(lambda draw: darknet.affine(images(draw))),
    "ChannelAffine": Subject(affine_module),
    "shortcut": Subject(
        lambda draw: darknet.shortcut(images(draw, 2, channels=2), draw.pick(True, False)),
        module=("Shortcut", 2),
    ),
    "scale_channels": Subject(
        lambda draw: darknet.gated(images(draw), draw.pick("channel", "cell"), activation(draw)),
        module=("ScaleChannels", 2),
    ),
    "sam": Subject(
        lambda draw: darknet.gated(images(draw, 2), "element", activation(draw)), module=("SAM", 2)
    ),
    "upsample": Subject(upsample, module=("Upsample", 1)),
    "reorg": Subject(partial(reorg, "reorg"), module=("Reorg", 1)),
    "reorg3d": Subject(partial(reorg, "reorg3d"), module=("Reorg3d", 1)),
    "flatten": Subject(lambda draw: darknet.flatten(images(draw))),
    "unflatten": Subject(lambda draw: darknet.unflatten(images(draw))),
    "softmax": Subject(softmax, module=("Softmax", 1)),
    "tree_softmax": Subject(
        tree_softmax,
        through_ops=lambda x, groups: torch.ops.torchops.tree_softmax(x, groups.tree.bounds, 1),
    ),
    "TreeSoftmax": Subject(partial(tree_softmax, as_module=True)),
    **{name: Subject(partial(element_wise, name)) for name in darknet.ELEMENT_WISE},
    "mask_fill": Subject(lambda draw: darknet.mask_fill(images(draw, 2))),
    "has_nonfinite": Subject(lambda draw: darknet.has_nonfinite(Scale(draw.elements))),
    "fix_nonfinite_": Subject(
        lambda draw: with_formula(darknet.fix_nonfinite(images(draw)), darknet_formulas)
    ),
    "adam_update_": Subject(
        lambda draw: darknet.adam(Scale(draw.elements)), through_ops=adam_through_ops
    ),
    "Adam": Subject(optimizer),
    **{
        f"max_pool{n}d": Subject(partial(pool, n, pooling.pooling), module=(f"MaxPool{n}d", 1))
        for n in (1, 2, 3)
    },
    "max_pool_grad_grad": Subject(grad_grad),
    "lstm_gates": Subject(
        lambda draw: lstm.gates(AS_DRAWN, *rows(draw, 5), F32, draw.pick(True, False))
    ),
    "lstm_gates4": Subject(lambda draw: lstm.gates4(AS_DRAWN, *rows(draw, 5), F32)),
    **{name: Subject(partial(quarters, name)) for name in ("split4", "concat4")},
    "sparse_relu": Subject(lambda draw: lstm.sparse_relu(AS_DRAWN, *rows(draw, 1), F32)),
    "layer_norm_lstm_gates": Subject(layer_norm_gates),
    "conv_lstm_gates": Subject(conv_gates),
    "lstm_layer": Subject(lstm_layer),
    "LSTM": Subject(lstm_module),
    "LSTMCell": Subject(partial(cell, lstm.lstm_cell)),
    "LayerNormLSTMCell": Subject(partial(cell, lstm.layer_norm_cell)),
    "ConvLSTMCell": Subject(conv_cell),
    **{name: Subject(partial(network, name)) for name in ("RNTN", "RecursiveNN", "TreeLSTM")},
    "tensor_compose": Subject(tensor_compose),
    "node_classify": Subject(node_classify),
    "equation_construction": Subject(equations, module=("EquationConstruction", 4)),
    "sample_with_gradient": Subject(
        lambda draw: in_float64_too(gauss_newton.sampling(AS_DRAWN, *sampled(draw, 16)), draw),
        wide=(1,),
    ),
    "warp": Subject(lambda draw: gauss_newton.warping(AS_DRAWN, *sampled(draw, 4))),
    "solve_damped": Subject(solve),
    "se3_exp": Subject(lambda draw: gauss_newton.exponential(AS_DRAWN, *draw.sizes(2, each=50))),
    "update_pose": Subject(update_pose),
    "alignment_equations": Subject(alignment_equations, wide=_GEOMETRY),
    "DenseAlignment": Subject(dense_alignment, wide=_GEOMETRY),
}
