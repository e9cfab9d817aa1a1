"""Many operators read views where they lie, and some keep a permuted layout."""

import math
import random

import pytest
import torch
from formulas import darknet as formulas
from formulas import lstm as lstm_formulas
from support.accuracy import assert_identical, assert_matches_formula, assert_near
from support.tensors import (
    DTYPES,
    channels_last,
    every_dtype,
    expanded,
    map_tensors,
    normal,
    padded_rows,
    place,
    strided,
    transposed,
    turned,
)
from table.lstm import conv_arguments, gates_arguments

import torchops


def random_view(draw, values):
    """Values of the same shape, in a random order of dimensions, perhaps with gaps or repeats."""
    order = draw.sample(range(values.dim()), values.dim()) if draw.random() < 0.4 else None
    view = values if order is None else values.permute(order)
    dim, kind = draw.randrange(view.dim()), draw.choice(["dense", "narrow", "step", "repeat"])
    sizes, size = list(view.shape), view.shape[dim]
    sizes[dim] = 2 * size + draw.choice([0, 1, 8])
    around = view.new_full(sizes, torch.nan)
    view = {
        "dense": view.contiguous,
        "narrow": lambda: around.narrow(dim, sizes[dim] - size, size).copy_(view),
        "step": lambda: around.unfold(dim, 1, 2).squeeze(-1).narrow(dim, 0, size).copy_(view),
        "repeat": lambda: view.narrow(dim, 0, 1).expand_as(view),
    }[kind]()
    return view if order is None else view.permute([order.index(n) for n in range(len(order))])


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_views(device, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 2, 3, 8, 16]) for _ in range(draw.randint(0, 3))]
    shape.append(draw.choice([1, 5, 8, 64, 2500] if math.prod(shape) < 100 else [1, 5, 8]))
    dtype = draw.choice(DTYPES)
    values = {name: torch.randn(shape, device=device).to(dtype) for name in "abs"}
    arguments = {name: random_view(draw, value) for name, value in values.items()}

    assert_matches_formula(
        torchops.weighted_sum, formulas.weighted_sum, arguments, probe=viewed_probe
    )


def viewed_probe(like, seed):
    numbers = torch.arange(like.numel(), device=like.device).remainder(7) - 3
    return random_view(random.Random(seed), numbers.to(like.dtype).view(like.shape))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["channel_affine", "scale_channels", "channel_moments", "sam"])
@pytest.mark.parametrize("seed", range(24))
def test_images_with_gaps_in_several_dimensions(device, name, seed):
    draw = random.Random(seed)
    batch, channels, *plane = shape = [draw.choice([1, 2, 3, 8]) for _ in range(3)] + [0]
    plane[1] = shape[3] = draw.choice([2, 7, 16, 700])
    gate = draw.choice([(batch, channels, 1, 1), (batch, 1, *plane)])
    shapes = {"x": shape} | {
        "channel_affine": {"scale": [channels], "bias": [channels]},
        "scale_channels": {"gate": gate},
        "sam": {"gate": shape},
    }.get(name, {})
    dtype = draw.choice(DTYPES)

    def cropped(sizes):
        around = [2 * size + 1 if draw.random() < 0.5 else size for size in sizes]
        whole = random_view(draw, torch.randn(around, device=device).to(dtype))
        return whole[tuple(slice(-size, None) for size in sizes)]

    arguments = {key: cropped(sizes) for key, sizes in shapes.items()}
    functions = getattr(torchops, name), getattr(formulas, name)
    assert_matches_formula(*functions, arguments, probe=viewed_probe)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [*zip([torch.clone, padded_rows, strided, torch.clone], DTYPES, strict=True)],
)
@pytest.mark.parametrize("shape", [(3, 5, 21, 901), (11, 151, 13, 13)])
def test_many_planes_that_are_not_whole_packs(device, shape, layout, dtype):
    x, gate = (torch.randn(sizes, device=device).to(dtype) for sizes in (shape, (*shape[:2], 1, 1)))
    arguments = {"x": layout(x), "gate": layout(gate), "activation": "swish"}
    assert_matches_formula(torchops.scale_channels, formulas.scale_channels, arguments)


@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize(
    ("shape", "gate"),
    [
        ((1, 3, 601, 595), (1, 1, 601, 595)),
        ((3, 531, 27, 25), (3, 1, 27, 25)),
        ((2, 5, 8, 12), (2, 1, 8, 12)),
        ((3, 2131, 13, 13), (3, 2131, 1, 1)),
        ((3, 131, 1, 3), (3, 131, 1, 1)),
        ((4, 6, 2, 3), (4, 6, 1, 1)),
    ],
    ids=str,
)
def test_gates_of_runs_that_are_short_or_odd(device, dtype, shape, gate):
    x = normal(*shape) if gate[1] > 1 else channels_last(normal(*shape))
    arguments = place({"x": x, "gate": normal(*gate), "activation": "swish"}, device, dtype)
    assert_matches_formula(torchops.scale_channels, formulas.scale_channels, arguments)


@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("shape", [(1, 37, 171, 171), (6, 8, 3), (5, 24, 1, 5)], ids=str)
def test_channels_that_share_packs(device, dtype, shape):
    vectors = {"scale": normal(shape[1]), "bias": normal(shape[1])}
    arguments = place({"x": normal(*shape)} | vectors, device, dtype, vectors)
    assert_matches_formula(torchops.channel_affine, formulas.channel_affine, arguments)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(32))
def test_reorg_of_any_view(device, seed):
    draw = random.Random(seed)
    name, reverse = draw.choice([("reorg", False), ("reorg", True), ("reorg3d", False)])
    batch, channels, height, width = draw.choice([(1, 1, 1, 1), (2, 3, 5, 7), (2, 5, 37, 120)])
    stride = draw.choice([2, 3])
    shape = (batch, channels * stride**2, height * stride, width * stride)
    values = torch.randn(shape, device=device).to(draw.choice(DTYPES))
    for x in (random_view(draw, values), channels_last(values), turned(values)):
        ours, plain = (getattr(each, name)(x, stride, reverse) for each in (torchops, formulas))
        assert_identical(ours, plain)


@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("rows", [(3,), (40,), (2, 301)], ids=str)
def test_transposed_gates_keep_their_layout(device, dtype, rows):
    arguments = map_tensors(turned, place(gates_arguments(rows, 13), device, dtype))
    results = assert_matches_formula(
        torchops.lstm_gates, lstm_formulas.lstm_gates, arguments, probe=viewed_probe
    )
    assert results["output 0"].stride() == arguments["cell"].stride()


@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("shape", [(77, 36), (1, 2001, 44), (2, 77, 36), (2, 3, 320, 76)], ids=str)
def test_quarters_of_transposed_matrices(device, dtype, shape):
    arguments = place({"x": turned(normal(*shape))}, device, dtype)
    assert_matches_formula(torchops.split4, lstm_formulas.split4, arguments)


@pytest.mark.kernels
@every_dtype
def test_large_transposed_planes(device, dtype):
    x, source = torch.randn(2, 3, 2, 130, 101, device=device).to(dtype)
    arguments = {"x": x.mT, "stride": 2}
    assert_matches_formula(torchops.upsample, formulas.upsample, arguments)
    arguments = {"x": x.mT, "source": source.mT.contiguous(), "activation": "tanh"}
    assert_matches_formula(torchops.shortcut, formulas.shortcut, arguments)


# Large enough that an operand in another order is copied.
IMAGE = (2, 3, 99, 120)
BESIDE_TURNED_PLANES = [
    ("channel_affine", {"scale": [3], "bias": [3]}),
    ("scale_channels", {"gate": (2, 3, 1, 1)}),
    ("scale_channels", {"gate": (2, 1, 99, 120)}),
    ("shortcut", {"source": (2, 2, 99, 120)}),
    ("shortcut", {"source": (2, 4, 198, 240)}),
    ("channel_moments", {}),
]


@pytest.mark.kernels
@pytest.mark.parametrize("layout", [torch.clone, turned])
@pytest.mark.parametrize(("name", "shapes"), BESIDE_TURNED_PLANES, ids=str)
def test_turned_planes(device, name, shapes, layout):
    others = {key: layout(normal(*shape)) for key, shape in shapes.items()}
    arguments = place({"x": turned(normal(*IMAGE))} | others, device, torch.float32)
    functions = getattr(torchops, name), getattr(formulas, name)
    results = assert_matches_formula(*functions, arguments, probe=viewed_probe)
    if name != "channel_moments":
        assert results["output 0"].stride() == arguments["x"].stride()
    compiled = torch.compile(functions[0], backend="aot_eager", dynamic=True)
    assert_identical(compiled(**arguments), functions[0](**arguments))


@pytest.mark.parametrize("x_layout", [torch.clone, turned, channels_last, transposed])
@pytest.mark.parametrize("source_layout", [torch.clone, turned, channels_last, transposed])
def test_a_shortcut_too_large_to_read_across_its_layout(device, x_layout, source_layout):
    x, source = x_layout(normal(2, 8, 90, 100)), source_layout(normal(2, 4, 90, 100))
    arguments = place({"x": x, "source": source, "activation": "tanh"}, device, torch.float32)
    assert_matches_formula(torchops.shortcut, formulas.shortcut, arguments)


@pytest.mark.kernels
def test_turned_planes_of_gates(device):
    arguments = map_tensors(turned, place(conv_arguments(2, 3, 4, 5), device))
    assert_matches_formula(torchops.conv_lstm_gates, lstm_formulas.conv_lstm_gates, arguments)


def test_the_reference_maps_a_cell_whose_channels_come_last(device):
    arguments = place(conv_arguments(2, 3, 4, 5), device)
    cells = torch.stack([arguments.pop("cell").movedim(1, -1)] * 2).movedim(-1, 2)

    def slopes(gates):
        return torch.func.vmap(torch.func.grad(lambda cell: gates(cell, **arguments)[1].sum()))(
            cells
        )

    torch.testing.assert_close(
        *map(slopes, (torchops.conv_lstm_gates, lstm_formulas.conv_lstm_gates))
    )


@pytest.mark.cuda
@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("layout", [padded_rows, strided])
def test_moments_of_a_few_large_images_with_gaps(dtype, layout):
    levels = 100 + 3 * torch.randn(6, 37, 1, 1, device="cuda")
    x = layout((levels + torch.randn(6, 37, 130, 151, device="cuda")).to(dtype))
    x[1, 2, 3, 4], x[4, 5, 6, 7] = torch.inf, torch.nan
    for images, mapped in ((x, False), (x.unflatten(0, (2, 3)), True)):
        ours, plain = (
            torch.func.vmap(each.channel_moments) if mapped else each.channel_moments
            for each in (torchops, formulas)
        )
        for actual, expected in zip(ours(images), plain(images.double()), strict=True):
            assert_near(actual, expected)


@pytest.mark.cuda
@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("shape", [(3, 37, 141, 143), (2, 5, 471, 469)], ids=str)
def test_a_few_large_images_that_fill_no_packs(dtype, shape):
    vectors = {"scale": normal(shape[1]), "bias": strided(normal(shape[1]))}
    arguments = place({"x": normal(*shape)} | vectors, "cuda", dtype, vectors)
    exact = place(arguments, "cuda")
    assert_near(torchops.channel_affine(**arguments), formulas.channel_affine(**exact))
    pair = torchops.channel_moments(arguments["x"]), formulas.channel_moments(exact["x"])
    for actual, expected in zip(*pair, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("shape", [(0, 3, 16, 16), (3, 0, 16, 16)], ids=str)
def test_moments_of_no_large_planes(device, shape):
    mean, variance = torchops.channel_moments(torch.empty(shape, device=device))
    assert mean.shape == variance.shape == shape[1:2]
    assert mean.isnan().all()


@every_dtype
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 3, 5, 7, 6)], ids=str)
def test_the_gradient_of_the_means_alone(device, dtype, shape, mapped):
    def squared_means(module):
        moments = torch.func.vmap(module.channel_moments) if mapped else module.channel_moments
        return lambda x: moments(x)[0].square()

    arguments = place({"x": normal(*shape)}, device, dtype)
    assert_matches_formula(squared_means(torchops), squared_means(formulas), arguments)


@pytest.mark.cuda
@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("channels", [3, 40, 1030])
@pytest.mark.parametrize("count", [1 << 20, 1 << 24])
def test_moments_far_from_zero_of_many_pixels(dtype, channels, count):
    levels = 100 + 3 * torch.randn(channels, device="cuda")
    x = (levels + torch.randn(count // channels // 8 * 8, channels, device="cuda")).to(dtype)
    pair = torchops.channel_moments(x), formulas.channel_moments(x.double())
    for actual, expected in zip(*pair, strict=True):
        assert_near(actual, expected)


MOVES = [("upsample", 2, 0.5), ("upsample", -2, 1.5), ("reorg", 2, False), ("reorg3d", 2, False)]
MOVES += [("reorg", 2, True), ("reorg3d", 2, True)]


@every_dtype
@pytest.mark.parametrize("move", MOVES, ids=str)
def test_moving_a_gradient_that_is_one_value(device, dtype, move):
    def through_a_sum(module):
        return lambda x: getattr(module, move[0])(x, *move[1:]).mean().square()

    arguments = place({"x": normal(2, 16, 4, 6)}, device, dtype)
    assert_matches_formula(through_a_sum(torchops), through_a_sum(formulas), arguments)


@pytest.mark.parametrize("move", MOVES, ids=str)
def test_moving_one_value_gives_a_tensor_that_takes_updates(device, move):
    x = torch.tensor(3.0, device=device).expand(2, 16, 4, 6)
    actual, expected = (getattr(each, move[0])(x, *move[1:]) for each in (torchops, formulas))
    assert_identical(actual.add_(1), expected + 1)


def test_mapped_moments_of_turned_planes(device):
    x = turned(normal(2, *IMAGE)).to(device)
    ours, plain = (torch.func.vmap(each.channel_moments) for each in (torchops, formulas))
    assert_matches_formula(lambda x: ours(x), lambda x: plain(x), {"x": x})


@pytest.mark.cuda
def test_flatten_of_large_turned_planes():
    x = turned(torch.randn(3, 700, 33, 65, device="cuda"))
    assert_identical(torchops.flatten(x), formulas.flatten(x))


@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize(
    "shape", [(2, 255, 26, 26), (4, 3, 150, 150), (3, 90, 35, 36), (1, 2, 371, 371)]
)
def test_many_pixels_whose_channels_are_not_whole_packs(device, dtype, shape):
    vectors = {"scale": normal(shape[1]), "bias": normal(shape[1])}
    arguments = place({"x": channels_last(normal(*shape))} | vectors, device, dtype, vectors)
    assert_matches_formula(torchops.channel_affine, formulas.channel_affine, arguments)
    assert_matches_formula(
        torchops.channel_moments, formulas.channel_moments, {"x": arguments["x"]}
    )


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(16))
def test_quarters_of_any_view(device, seed):
    draw = random.Random(seed)
    shape = [draw.choice([1, 3, 8]) for _ in range(draw.randint(0, 2))]
    values = torch.randn(*shape, 4 * draw.choice([1, 5, 8, 301]), device=device)
    arguments = {"x": random_view(draw, values.to(draw.choice(DTYPES)))}
    assert_matches_formula(torchops.split4, lstm_formulas.split4, arguments, probe=viewed_probe)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "layout", [strided, padded_rows, expanded, lambda x: x[0, 0, 0, 0].expand_as(x)]
)
def test_pooling_gathers_from_views(device, layout):
    x, values = torch.randn(2, 2, 3, 5, 140, device=device)
    output, indices = torch.nn.functional.max_pool2d(x, 3, 1, 1, return_indices=True)
    expected = layout(values).flatten(2).gather(2, indices.flatten(2)).view_as(output)
    assert_identical(torchops.max_pool_grad_grad(x, output, layout(values), 3, 1, 1), expected)


@pytest.mark.kernels
@every_dtype
@pytest.mark.parametrize("count", [9, 15, 1025, 2048 + 7, 3 * 2048 + 1])
def test_elements_after_the_last_whole_pack(device, dtype, count):
    x, gate = (torch.randn(count, device=device).to(dtype) for _ in range(2))
    assert_matches_formula(torchops.sam, formulas.sam, {"x": x, "gate": gate, "activation": "mish"})


@every_dtype
@pytest.mark.parametrize("width", [1, 3, 7, 8, 15, 16, 24, 70, 130])
def test_rows_with_gaps_beside_dense_and_absent_ones(device, dtype, width):
    a, s = torch.randn(2, 90, width, device=device).to(dtype)
    arguments = {"a": padded_rows(a), "b": None, "s": s}
    assert_matches_formula(torchops.weighted_sum, formulas.weighted_sum, arguments)


@every_dtype
@pytest.mark.parametrize("activation", ["leaky", "swish", "elu"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((200_003,), torch.clone), ((9001, 19), padded_rows), ((3, 20_011), padded_rows)],
    ids=["dense", "short rows", "long rows"],
)
def test_tensors_of_several_long_runs(dtype, activation, shape, layout):
    x, gate = (layout(normal(*shape).to(dtype)) for _ in range(2))
    arguments = {"x": x, "gate": gate, "activation": activation}
    assert_matches_formula(torchops.sam, formulas.sam, arguments)


@pytest.mark.parametrize("layout", [padded_rows, strided, transposed, turned])
def test_views_are_not_copied(layout):
    a, b = (layout(torch.randn(2, 3, 4, 5)).requires_grad_() for _ in range(2))
    with torch.autograd.profiler.profile() as profile:
        y = torchops.sam(a, b, "mish")
        gated = torchops.channel_affine(a, b[0, :, 0, 0].detach())
        torch.autograd.grad((y, gated), (a, b), [torch.ones(()).expand_as(y)] * 2)
        torchops.channel_moments(a)
    assert not [event for event in profile.function_events if event.name == "aten::copy_"]


@pytest.mark.parametrize("name", ["sam", "scale_channels"])
@pytest.mark.parametrize("seed", range(20))
def test_a_gate_gives_the_same_layout_with_and_without_an_activation(device, name, seed):
    draw = random.Random(seed)
    x, gate = (random_view(draw, torch.randn(2, 3, 4, 5, device=device)) for _ in range(2))
    gate = (gate if name == "sam" else gate[..., :1, :1]).requires_grad_()
    plain, fused = (getattr(torchops, name)(x, gate, each) for each in ("linear", "relu"))
    assert plain.stride() == fused.stride()


@pytest.mark.parametrize("name", ["sam", "scale_channels"])
def test_a_mapped_gate_without_an_activation_whose_channels_come_last(device, name):
    x = normal(2, 3, 4, 5, 6).to(device).movedim(-1, 2)
    arguments = {"x": x, "gate": x.flip(0) if name == "sam" else x[..., :1, :1].clone()}
    ours, plain = (torch.func.vmap(getattr(each, name)) for each in (torchops, formulas))
    assert_matches_formula(lambda x, gate: ours(x, gate), lambda x, gate: plain(x, gate), arguments)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_permuted_input_gives_its_order_to_the_result(device, compiled):
    def both(x):
        return torchops.suppress(x, 0.5), torchops.softmax(x, 1)

    x = torch.randn(3, 4, 5, device=device).permute(1, 2, 0)
    function = torch.compile(both, backend="aot_eager", dynamic=True) if compiled else both
    for result, expected in zip(function(x), both(x.contiguous()), strict=True):
        assert result.stride() == x.stride()
        torch.testing.assert_close(result, expected)
