"""Element-wise operators read views where they lie, and softmax keeps any dense layout."""

import math
import random

import pytest
import torch
from formulas import darknet as formulas
from support.accuracy import assert_matches_formula
from support.tensors import DTYPES, every_dtype, padded_rows, strided, transposed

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
def test_large_transposed_planes(device, dtype):
    x, source = torch.randn(2, 3, 2, 130, 101, device=device).to(dtype)
    arguments = {"x": x.mT, "stride": 2}
    assert_matches_formula(torchops.upsample, formulas.upsample, arguments)
    arguments = {"x": x.mT, "source": source.mT.contiguous(), "activation": "tanh"}
    assert_matches_formula(torchops.shortcut, formulas.shortcut, arguments)


@every_dtype
@pytest.mark.parametrize("width", [1, 3, 7, 8, 15, 16, 24, 70, 130])
def test_rows_with_gaps_beside_dense_and_absent_ones(device, dtype, width):
    a, s = torch.randn(2, 90, width, device=device).to(dtype)
    arguments = {"a": padded_rows(a), "b": None, "s": s}
    assert_matches_formula(torchops.weighted_sum, formulas.weighted_sum, arguments)


@pytest.mark.parametrize("layout", [padded_rows, strided, transposed])
def test_views_are_not_copied(layout):
    a, b = (layout(torch.randn(2, 3, 4, 5)).requires_grad_() for _ in range(2))
    with torch.autograd.profiler.profile() as profile:
        y = torchops.sam(a, b, "mish")
        gated = torchops.channel_affine(a, b[0, :, 0, 0].detach())
        torch.autograd.grad((y, gated), (a, b), [torch.ones(()).expand_as(y)] * 2)
        torchops.channel_moments(a)
    assert not [event for event in profile.function_events if event.name == "aten::copy_"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_permuted_input_gives_its_order_to_the_result(device, compiled):
    def both(x):
        return torchops.suppress(x, 0.5), torchops.softmax(x, 1)

    x = torch.randn(3, 4, 5, device=device).permute(1, 2, 0)
    function = torch.compile(both, backend="aot_eager", dynamic=True) if compiled else both
    for result, expected in zip(function(x), both(x.contiguous()), strict=True):
        assert result.stride() == x.stride()
        torch.testing.assert_close(result, expected)
