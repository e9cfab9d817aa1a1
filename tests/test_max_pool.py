import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from formulas import pooling as formulas
from support.accuracy import (
    assert_all_near,
    assert_identical,
    assert_matches_formula,
    assert_near,
    assert_values,
)
from support.derivatives import derivatives, random_probe
from support.process import run_in_own_process
from support.recording import record_calls
from support.tensors import DTYPES, case, channels_last, is_floating, large, normal
from torch.utils._pytree import tree_leaves, tree_map_only

import torchops

F64, F32, F16, BF16 = DTYPES
LAYOUTS = {"planar": torch.Tensor.contiguous, "last": channels_last}
TIES = ("first", "all")
FIELDS = ("shape", "window", "layout", "ties", "dtype")
every_tie_rule = pytest.mark.parametrize("ties", TIES)
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def max_pool(dims):
    return getattr(torchops, f"max_pool{dims}d")


def settings_of(window):
    """A window is written as a leading part of the positional arguments."""
    names = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    return dict(zip(names, window, strict=False))


def awkward_values(shape, kernel_size):
    """Ties in most windows, NaN in some, and a corner where every cell is -inf."""
    dims = len(shape) - 2
    cells = kernel_size**dims if isinstance(kernel_size, int) else math.prod(kernel_size)
    values = torch.randint(-1 - min(cells // 2, 100), 2, shape).double()
    values[torch.rand(shape) < 0.1] = -torch.inf
    values[torch.rand(shape) < 0.03 / cells] = torch.inf
    values[torch.rand(shape) < 0.2 / cells] = torch.nan
    values[0, 0][tuple(slice(length // 2) for length in shape[2:])] = -torch.inf
    return values


def check(device, shape, window, layout, ties, dtype):
    """Checks the three entry points at once: with indices, without, and max_pool_grad_grad."""
    dims, lay_out = len(shape) - 2, LAYOUTS[layout]
    settings = settings_of(window) | {"ties": ties}
    input = lay_out(awkward_values(shape, window[0]).to(device, dtype))

    def ours(input):
        pool = max_pool(dims)
        return pool(input, **settings), *pool(input, return_indices=True, **settings)

    def formula(input):
        output, indices = formulas.max_pool(dims, input, return_indices=True, **settings)
        return output, output, indices

    def probe(like, seed):
        return lay_out(random_probe(like, seed))

    results = assert_matches_formula(ours, formula, {"input": input}, probe=probe)
    output, indices = results["output 0"], results["output 2"]
    assert_identical(output.flatten(2), input.flatten(2).gather(2, indices.flatten(2)))

    vector = probe(input, 200)
    product = torchops.max_pool_grad_grad(input, output, vector, **settings)
    assert_near(product, results["gradient 2 for probe of output 0"], "max_pool_grad_grad")


def common_windows():
    """The windows that networks use, in every layout, for widths with and without alignment."""
    rng = random.Random(0)
    planes = {
        1: [(64,), (131,), (1000,)],
        2: [(16, 16), (15, 21), (12, 40), (14, 18)],
        3: [(4, 6, 8), (5, 7, 9), (6, 4, 16)],
    }
    windows = [(2, 2, 0), (3, 2, 1), (3, 2, 0, 1, True), (3, 1, 1)]
    for dims, window, layout, channels in itertools.product(
        planes, windows, LAYOUTS, (1, 3, 8, 16, 64)
    ):
        for ties in TIES if dims == 2 else [rng.choice(("first", *TIES))]:
            shape = (1 if channels > 8 else 2, channels, *rng.choice(planes[dims]))
            yield case(shape, window, layout, ties, rng.choice(DTYPES))


def pyramid_windows():
    """Large windows of stride 1, on planes that are smaller and larger than the window."""
    rng = random.Random(1)
    for kernel, layout, ties in itertools.product((5, 9, 13), LAYOUTS, TIES):
        for shape in [(2, 3, 19, 19), (1, 8, 13, 20), (1, 64, 4, 7), (2, 16, 90), (1, 2, 3, 5, 6)]:
            yield case(shape, (kernel, 1, kernel // 2), layout, ties, rng.choice(DTYPES))
        yield case((1, 8, 15, 22), (kernel, 1, 0), layout, ties, rng.choice(DTYPES))


def large_planes():
    rng = random.Random(2)
    windows = [(2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2), (9, 1, 4), (13, 1, 6)]
    for window, layout in itertools.product(windows, LAYOUTS):
        channels = 1 if layout == "planar" else 8 if window[0] < 9 else 2
        yield case((1, channels, 70, 150), window, layout, "first", rng.choice(DTYPES))
        if window[0] < 9:
            yield case((1, 3, 71, 149), window, layout, "all", rng.choice(DTYPES))
    for window, ties in itertools.product(windows[:4], TIES):
        yield case((1, 1, 70_001), window, "planar", ties, rng.choice(DTYPES))
    for window, (dtype, width) in itertools.product(windows[:2], [(F32, 112), (BF16, 224)]):
        yield case((2, 3, 112, width), window, "planar", "first", dtype)
        yield case((1, 2, 9, 28, width // 2), window, "planar", "first", dtype)


def many_small_planes():
    rng = random.Random(3)
    shapes = [(3, 13, 7, 6), (1, 32, 14, 14), (2, 19, 4, 5, 4), (5, 9, 8)]
    windows = [(2, 2, 0), (3, 1, 1), (4, 3, 1, 1, True), (2, 1, 1, 2), (1, 2, 0)]
    for shape, window in itertools.product(shapes, windows):
        yield case(shape, window, "planar", rng.choice(TIES), rng.choice(DTYPES))
    for window in ((1, 3), (2, 2)), ((1, 2), (3, 1)), ((1, 1), (1, 1)):
        yield case((2, 3, 11, 40), window, "planar", "first", rng.choice(DTYPES))


@pytest.mark.parametrize(
    FIELDS, [*common_windows(), *pyramid_windows(), *large_planes(), *many_small_planes()]
)
def test_shapes(device, shape, window, layout, ties, dtype):
    check(device, shape, window, layout, ties, dtype)


@every_tie_rule
@pytest.mark.parametrize("shape", [(2, 40, 5, 4, 7), (1, 33, 1, 2, 2)], ids=str)
def test_narrow_volumes_that_need_a_copy(device, shape, ties):
    input = awkward_values(shape, 3).to(device).mT.contiguous().mT
    settings = {"kernel_size": 3, "stride": 2, "padding": 1, "ties": ties, "return_indices": True}
    results = assert_matches_formula(
        torchops.max_pool3d, partial(formulas.max_pool, 3), {"input": input} | settings
    )
    assert results["output 0"].is_contiguous()


@pytest.mark.kernels
@pytest.mark.parametrize(
    FIELDS,
    [
        case(shape, window, layout, ties, dtype)
        for shape, window, dtype in [
            ((2, 8, 12, 16), (2, 2, 0), F32),
            ((2, 16, 12, 16), (3, 2, 1), BF16),
            ((2, 3, 11, 13), (3, 2, 1), F16),
            ((1, 4, 9, 10), (3, 1, 1), F64),
            ((2, 3, 9, 30, 31), (3, 1, 1), F64),
            ((1, 3, 70, 151), (3, 2, 1), F64),
            ((1, 8, 19, 19), (13, 1, 6), F32),
            ((1, 2, 40, 150), (5, 1, 2), BF16),
            ((1, 3, 131), (3, 2, 1), F32),
            ((1, 8, 5, 6, 8), (3, 2, 1), F16),
            ((1, 3, 4, 7, 5), (2, 2, 0, 1, True), F32),
            ((1, 5, 11, 14), ((3, 2), (1, 3), (4, 1), (2, 3), True), F32),
            # Channels past a multiple of 32 go in pieces of 16, of which the last overlaps.
            ((1, 55, 7, 8), (3, 2, 1), F32),
            ((1, 40, 6, 8), (2, 2, 0), BF16),
            # Larger windows over such channels go in groups of nine cells.
            ((1, 55, 9, 14), (4, 3, 1), F16),
            ((1, 33, 5, 7, 8), (3, 2, 1), F64),
            ((1, 17, 4, 6), (2, 2, 0), F64),
            ((1, 64, 5, 9, 6), (4, 3, 1, 1, True), BF16),
            ((2, 7, 5, 301), ((2, 3), (1, 4), (0, 1), (1, 2)), F32),
            # 256 cells are the most whose offsets fit in a byte.
            ((1, 2, 20, 21), (16, 2, 3), F32),
            ((1, 8, 20, 21), (17, 2, 8), F16),
        ]
        for layout, ties in itertools.product(LAYOUTS, TIES)
    ],
)
def test_kernel_paths(device, shape, window, layout, ties, dtype):
    check(device, shape, window, layout, ties, dtype)


@every_layout
@every_tie_rule
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        case((2, 3, 1, 1), (1, 1, 0)),
        case((2, 3, 1, 1), (3, 1, 2)),
        case((2, 3, 9, 9), (2, 5, 0)),
        case((1, 2, 20, 20), (17, 1, 8)),
        case((1, 2, 18, 17), (16, 1, 0)),
        case((1, 2, 9, 8, 9), (7, 1, 1)),
        case((1, 2, 600), (257, 1, 100)),
        case((1, 2, 300, 260), ((290, 250), (5, 7), 0)),
    ],
)
def test_extreme_windows(device, shape, window, layout, ties):
    check(device, shape, window, layout, ties, F32)


def random_geometry(rng, largest_padding):
    """A shape, and a window that fits it. `largest_padding` maps (kernel, extent) to a bound."""
    axes = []
    for _ in range(rng.randint(1, 3)):
        kernel, dilation = rng.randint(1, 4), rng.choice((1, 1, 2, 3))
        extent = (kernel - 1) * dilation + 1
        padding = rng.randint(0, largest_padding(kernel, extent))
        length = max(extent - 2 * padding, 1) + rng.randint(0, 9)
        axes.append((length, kernel, rng.randint(1, 4), padding, dilation))
    plane, *window = zip(*axes, strict=True)
    shape = (rng.randint(1, 3), rng.choice((1, 2, 3, 8)), *plane)
    return shape, (*window, rng.random() < 0.5)


def leaves_a_window_empty(shape, window):
    try:
        formulas.max_pool(len(shape) - 2, torch.zeros(shape), **settings_of(window))
    except formulas.EmptyWindowError:
        return True
    return False


@pytest.mark.parametrize("seed", range(100))
def test_random_windows_with_any_padding(device, seed):
    rng = random.Random(seed)
    shape, window = random_geometry(rng, lambda kernel, extent: extent - 1)
    if leaves_a_window_empty(shape, window):
        with pytest.raises((ValueError, RuntimeError), match=r"max_pool.*window"):
            max_pool(len(shape) - 2)(torch.zeros(shape, device=device), *window)
    else:
        check(device, shape, window, rng.choice([*LAYOUTS]), rng.choice(TIES), rng.choice(DTYPES))


@pytest.mark.parametrize("seed", range(60))
def test_replaces_pytorchs_max_pool(device, seed):
    rng = random.Random(seed)
    shape, window = random_geometry(rng, lambda kernel, extent: kernel // 2)
    while leaves_a_window_empty(shape, window):
        shape, window = random_geometry(rng, lambda kernel, extent: kernel // 2)
    dims = len(shape) - 2
    input = awkward_values(shape, window[0]).float()
    laid_out = rng.choice([*LAYOUTS.values()])(input).to(device)
    if rng.random() < 0.25:
        input, laid_out = input[0], laid_out[0]

    def run(pool, input):
        return derivatives(lambda input: pool(input, *window, True), {"input": input})

    actual, expected = run(max_pool(dims), laid_out), run(getattr(F, f"max_pool{dims}d"), input)
    assert_identical(actual["output 0"], expected["output 0"])
    assert_all_near(actual, expected)


@pytest.mark.parametrize(
    ("ties", "gradient", "product"),
    [("first", [[0, 1], [0, 0]], 20), ("all", [[0, 1], [1, 1]], 90)],
)
def test_known_answers_for_ties(device, ties, gradient, product):
    input = torch.tensor([[[1.0, 2.0], [2.0, 2.0]]], device=device, requires_grad=True)
    output = torchops.max_pool2d(input, 2, ties=ties)
    assert_values(torch.autograd.grad(output.sum(), input)[0], [gradient])
    vector = torch.tensor([[[10.0, 20.0], [30.0, 40.0]]], device=device)
    unbatched = torchops.max_pool_grad_grad(input, output, vector, (2, 2), ties=ties)
    batched = torchops.max_pool_grad_grad(input[None], output[None], vector[None], 2, ties=ties)
    assert_values(unbatched, [[[product]]])
    assert_values(batched, [[[[product]]]])


@every_tie_rule
def test_known_hessian(device, ties):
    def function(x):
        return torchops.max_pool2d(x.outer(x)[None], 2, ties=ties).sum().exp()

    x = torch.tensor([1.0, 2.0], device=device)
    assert_values(torch.autograd.functional.hessian(function, x), [[0, 0], [0, 982.7667]])
    assert_values(torch.func.hessian(function)(x), [[0, 0], [0, 982.7667]])


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("value", [-5.0, -torch.inf, torch.nan])
def test_padding_never_wins(device, dims, value):
    input = torch.full((1, 2, *[4] * dims), value, device=device)
    output, indices = max_pool(dims)(input, 3, 1, 1, return_indices=True)
    assert_identical(output, input)
    assert 0 <= indices.min() <= indices.max() < 4**dims


@every_tie_rule
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_third_order_with_ties(device, dims, ties):
    settings = {"kernel_size": 3, "stride": 2, "padding": 1, "ties": ties}
    assert_matches_formula(
        lambda x: max_pool(dims)(x.sin(), **settings).exp(),
        lambda x: formulas.max_pool(dims, x.sin(), **settings).exp(),
        {"x": torch.randint(3, (2, 2, *[5] * dims)).to(device, F64)},
        order=3,
    )


@every_tie_rule
def test_func_transforms_follow_the_tie_rule(device, ties):
    def pool(input):
        return torchops.max_pool2d(input, 3, 2, 1, ties=ties)

    input = awkward_values((2, 2, 6, 7), 3).to(device)
    results = derivatives(pool, {"input": input})
    output, pull_back = torch.func.vjp(pool, input)
    assert_identical(output, results["output 0"])
    assert_near(pull_back(random_probe(output, 100))[0], results["gradient 1 for input"])
    _, tangent = torch.func.jvp(pool, (input,), (random_probe(input, 200),))
    assert_near(tangent, results["gradient 2 for probe of output 0"])


@every_layout
@every_tie_rule
@pytest.mark.parametrize("shape", [(2, 8, 3000), (2, 8, 50, 60), (2, 8, 12, 14, 16)], ids=str)
def test_overlapping_windows_give_the_same_bits_on_every_run(device, shape, layout, ties):
    def pool(input):
        return max_pool(len(shape) - 2)(input, 3, 1, 1, ties=ties)

    def probe(like, seed):
        # Sums of these are inexact, so a change of order would show.
        return random_probe(like, seed).exp()

    arguments = {"input": LAYOUTS[layout](awkward_values(shape, 3).to(device, F32))}
    assert_identical(*(derivatives(pool, arguments, probe=probe) for _ in range(2)))


@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (13, 1, 6), (16, 1, 0)], ids=str)
def test_saves_an_eighth_of_what_pytorch_saves(device, window):
    input = torch.randn(2, 3, 20, 20, device=device, requires_grad=True)

    def saved_bytes(pool):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            pool(input, *window)
        return sum(tensor.nbytes for tensor in saved)

    assert 0 < 8 * saved_bytes(torchops.max_pool2d) <= saved_bytes(F.max_pool2d)


def test_indices_suit_max_unpool(device):
    input = normal(2, 3, 6, 8)
    restored = F.max_unpool2d(*torchops.max_pool2d(input.to(device), 2, return_indices=True), 2)
    assert_identical(restored, F.max_unpool2d(*F.max_pool2d(input, 2, return_indices=True), 2))


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1, 2, True, True)], ids=str)
def test_modules_take_the_arguments_of_pytorchs(device, dims, window):
    ours, theirs = (
        getattr(library, f"MaxPool{dims}d")(*window) for library in (torchops, torch.nn)
    )
    input = normal(2, 3, *[8] * dims)
    assert_identical(ours(input.to(device)), theirs(input))
    assert not ours.state_dict()


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_modules_pass_on_the_tie_rule(dims):
    input = torch.ones(1, 1, *[2] * dims, requires_grad=True)
    getattr(torchops, f"MaxPool{dims}d")(2, ties="all")(input).sum().backward()
    assert_identical(input.grad, torch.ones_like(input))


def test_a_window_that_steps_over_the_whole_input_is_refused(device):
    with pytest.raises((ValueError, RuntimeError), match=r"max_pool1d.*window"):
        torchops.max_pool1d(torch.ones(1, 1, 1, device=device), 2, 1, padding=1, dilation=2)


def fenced(tensor):
    """A copy with NaN on both sides, which a read outside it would carry into the result."""
    if not is_floating(tensor):
        return tensor
    storage = tensor.new_full((tensor.numel() + 8192,), torch.nan)
    return storage.as_strided(tensor.shape, tensor.stride(), 4096).copy_(tensor)


def forged_offsets(tensor):
    if tensor.is_floating_point():
        return []
    limits = torch.iinfo(tensor.dtype)
    return [torch.full_like(tensor, value) for value in (0, 8, 100, limits.max, limits.min)]


def replay_with_forged_offsets(device):
    replays = 0
    for window, lay_out in itertools.product([(3, 2, 1), (17, 1, 8)], LAYOUTS.values()):
        arguments = {"input": lay_out(torch.randn(2, 8, 5, 6, device=device))}
        for call in record_calls(torchops.max_pool2d, arguments | settings_of(window)):
            for changed in call.with_one_tensor_changed(forged_offsets):
                args, kwargs = tree_map_only(torch.Tensor, fenced, changed)
                replays += 1
                try:
                    outputs = tree_leaves(call.operator(*args, **kwargs))
                except (IndexError, ValueError, RuntimeError):
                    if device == "cuda":
                        torch.cuda.synchronize()
                    continue
                assert all(output.isfinite().all() for output in outputs), call.operator
    assert replays


def test_forged_offsets_stay_inside_the_tensors_on_the_cpu():
    replay_with_forged_offsets("cpu")


@pytest.mark.cuda
def test_forged_offsets_stay_inside_the_tensors_on_the_gpu():
    run = run_in_own_process(replay_with_forged_offsets, "cuda")
    assert run.returncode == 0 or "device-side assert" in run.stderr, run.stderr


@large
def test_one_plane_of_more_than_2_to_the_31_cells(roomy_gpu):
    def run(input):
        def pool(input):
            return torchops.max_pool2d(input, 4, return_indices=True)

        return derivatives(pool, {"input": input}, probe=lambda like, seed: like)

    width, zero_rows = 2**15, 2**16
    strip = torch.randn(1, 1, 8, width, device=roomy_gpu, dtype=BF16)
    whole = strip.new_zeros(1, 1, zero_rows + 8, width)
    whole[:, :, :8] = whole[:, :, -8:] = strip
    expected = run(strip)
    for name, value in run(whole).items():
        rows = expected[name].shape[2]
        shift = 0 if value.is_floating_point() else zero_rows * width
        assert_identical(value[:, :, :rows], expected[name])
        assert_identical(value[:, :, -rows:] - shift, expected[name])
