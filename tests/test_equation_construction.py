import itertools
import random

import pytest
import torch
from formulas import gauss_newton as formulas
from support.accuracy import (
    assert_all_finite,
    assert_identical,
    assert_matches_formula,
    assert_near,
    assert_values,
)
from support.derivatives import derivatives
from support.tensors import DTYPES, case, large, normal, place, uniform

import torchops

F64, F32, F16, BF16 = DTYPES
PARAMETERS = (*range(1, 10), 12, 17, 31, 32, 38, 134, 200)
CHANNELS = (1, 2, 3, 7, 16, 17, 32, 38, 128, 700, 5000)
WEIGHTS = ("none", "point", "channel", "point_mask", "channel_mask")
FIELDS = ("shape", "sides", "weights", "dtype")


def problem(shape, sides=None, weights="point"):
    """`shape` is (B, N, C, K, P). C = None leaves out G, and sides = None the last axis of d."""
    batch, points, channels, coordinates, parameters = shape
    gradient = None
    if channels is None:
        channels = coordinates
    else:
        gradient = normal(batch, points, channels, coordinates) / channels**0.5
    weight = None
    if weights != "none":
        weight = uniform(batch, points, *([channels] if "channel" in weights else []), low=-0.5)
        weight = weight > 0 if "mask" in weights else weight
    return {
        "jacobian": normal(batch, points, coordinates, parameters),
        "gradient": gradient,
        "difference": normal(batch, points, channels, *([sides] if sides else [])),
        "weight": weight,
    }


def check(arguments):
    assert_matches_formula(
        torchops.equation_construction, formulas.equation_construction, arguments
    )


def sweep():
    """Every P with every K and with every C, and the other choices drawn at random."""
    rng = random.Random(0)
    sizes = [
        (rng.choice((None, *CHANNELS[:8])), k, p)
        for k, p in itertools.product(range(1, 6), PARAMETERS)
    ]
    sizes += [
        (c, rng.choice((1, 2, 2, 2, 3, 4)), p)
        for c, p in itertools.product((None, *CHANNELS), PARAMETERS)
    ]
    for channels, coordinates, parameters in sizes:
        batch = rng.choice((1, 2, 3))
        per_point = batch * max(channels or 0, coordinates) * (parameters + 4)
        counts = [n for n in (2, 7, 33, 64, 257, 1000, 3001) if n * per_point < 300_000]
        shape = (batch, rng.choice(counts[-4:] or [3]), channels, coordinates, parameters)
        sides = rng.choice((None, None, None, 1, 2, 3))
        yield case(shape, sides, rng.choice(WEIGHTS), rng.choice(DTYPES))


@pytest.mark.parametrize(FIELDS, list(sweep()))
def test_shapes(device, shape, sides, weights, dtype):
    check(place(problem(shape, sides, weights), device, dtype))


@pytest.mark.kernels
@pytest.mark.parametrize(
    FIELDS,
    [
        case((2, 1, 1, 1, 1), None, "none", F32),
        case((2, 2051, 1, 2, 6), None, "point", F32),
        case((1, 1025, 1, 2, 6), None, "point_mask", BF16),
        case((2, 515, 3, 2, 6), None, "channel", F16),
        case((2, 515, 32, 2, 6), None, "point", F32),
        case((1, 130, 128, 2, 6), None, "channel", BF16),
        case((1, 67, 128, 2, 6), 1, "none", F64),
        case((3, 259, None, 2, 6), None, "channel_mask", F32),
        case((1, 259, None, 3, 9), 2, "point", F64),
        case((2, 131, 7, 1, 3), None, "channel", F32),
        case((2, 131, 17, 3, 7), None, "point", F16),
        case((1, 131, 38, 4, 8), 3, "channel", F32),
        case((1, 261, 2, 2, 12), None, "none", F32),
        case((2, 131, 16, 2, 17), None, "point", BF16),
        case((1, 131, 3, 3, 32), None, "channel", F64),
        case((1, 261, 38, 2, 38), None, "point", F32),
        case((2, 131, 128, 2, 134), None, "point", F32),
        case((1, 67, 32, 2, 134), 2, "channel", F16),
        case((1, 35, None, 4, 200), None, "channel", F64),
        case((1, 9, 700, 2, 6), None, "channel", F32),
        case((1, 5, 5000, 3, 17), None, "point", BF16),
        case((1, 3, 5000, 4, 6), None, "channel", F64),
        # Either side of the limits of the fused kernels.
        case((1, 19, 3, 4, 512), None, "point", F64),
        case((1, 19, 3, 2, 512), None, "point", F32),
        case((1, 5, 3, 2, 513), None, "point", F32),
        case((2, 19, 3, 5, 6), None, "point", F32),
        case((2, 19, 3, 2, 6), 8, "point", F32),
        case((2, 19, 3, 2, 6), 9, "point", F32),
    ],
)
def test_kernel_paths(device, shape, sides, weights, dtype):
    check(place(problem(shape, sides, weights), device, dtype))


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("channels", [None, 1, 32])
@pytest.mark.parametrize("parameters", [6, 38])
def test_every_weight_form(device, weights, channels, parameters):
    arguments = problem((2, 301, channels, 2, parameters), weights=weights)
    check(place(arguments, device, F32))
    check(place(arguments, device, F16, float32=["weight"]))


@pytest.mark.parametrize("shape", [(2, 0, 3, 2, 6), (2, 0, None, 2, 134), (2, 0, 3, 5, 6)], ids=str)
def test_no_points_give_zeros(device, shape):
    arguments = place(problem(shape), device, F32)
    left, right = torchops.equation_construction(**arguments)
    assert_identical(left, torch.zeros(2, shape[-1], shape[-1]))
    assert_identical(right, torch.zeros(2, shape[-1], 1))
    check(arguments)


@pytest.mark.parametrize(
    ("weight", "left", "right"),
    [
        (None, [[1, 0], [0, 1]], [[3], [4]]),
        ([[[1.0, 0.0]]], [[1, 0], [0, 0]], [[3], [0]]),
    ],
)
def test_known_answers(device, weight, left, right):
    identity = torch.eye(2, device=device)[None, None]
    difference = torch.tensor([[[3.0, 4.0]]], device=device)
    weight = weight and torch.tensor(weight, device=device)
    actual = torchops.EquationConstruction()(identity, identity, difference, weight)
    assert_values(actual[0], [left])
    assert_values(actual[1], [right])


def test_known_answer_with_a_masked_point_of_nan(device):
    identity = torch.stack([torch.eye(2), torch.full((2, 2), torch.nan)])[None]
    arguments = {
        "jacobian": identity,
        "gradient": identity,
        "difference": torch.tensor([[[3.0, 4.0], [torch.nan, torch.nan]]]),
        "weight": torch.tensor([[1.0, 0.0]]),
    }
    results = derivatives(torchops.equation_construction, place(arguments, device, F32), order=3)
    assert_values(results["output 0"], [[[1, 0], [0, 1]]])
    assert_values(results["output 1"], [[[3], [4]]])
    assert_all_finite(results)


def ignorable_entries(arguments):
    """For J, G and d: half of the entries whose value a zero weight makes irrelevant."""
    unused = arguments["weight"] == 0
    unused = unused if unused.dim() == 3 else unused[..., None]
    rows = unused if arguments["gradient"] is None else unused.all(2, keepdim=True)
    masks = {}
    for name, mask in {"jacobian": rows, "gradient": unused, "difference": unused}.items():
        if (tensor := arguments[name]) is not None:
            mask = mask if tensor.dim() == 3 else mask[..., None]
            masks[name] = mask & (torch.rand(tensor.shape) < 0.5)
    return masks


@pytest.mark.parametrize(
    FIELDS,
    [
        case(shape, sides, weights, dtype, kernels=weights == "channel")
        for shape, sides, dtype in [
            ((2, 67, 1, 2, 6), None, F32),
            ((2, 67, 3, 2, 6), 2, F64),
            ((2, 67, 32, 2, 6), None, BF16),
            ((2, 67, None, 3, 7), None, F32),
            ((1, 35, 17, 2, 38), None, F16),
            ((1, 35, None, 2, 134), None, F32),
            ((1, 9, 700, 4, 12), None, F32),
            ((2, 9, 3, 5, 6), None, F32),
        ]
        for weights in WEIGHTS[1:]
    ],
)
def test_non_finite_values_under_zero_weight_are_read_as_zero(device, shape, sides, weights, dtype):
    arguments = problem(shape, sides, weights)
    arguments["weight"][torch.rand(arguments["weight"].shape) < 0.3] = 0
    arguments["weight"][:, ::4] = 0
    masks = ignorable_entries(arguments)

    def filled(arguments, values):
        return arguments | {
            name: arguments[name].masked_fill(mask.to(arguments[name].device), value)
            for (name, mask), value in zip(masks.items(), itertools.cycle(values))
        }

    arguments = place(arguments, device, dtype)
    for poison in [(torch.nan,), (torch.inf, -torch.inf)]:
        assert_matches_formula(
            lambda p=poison, **clean: torchops.equation_construction(**filled(clean, p)),
            lambda **clean: formulas.equation_construction(**filled(clean, [0.0])),
            arguments,
        )
        assert_all_finite(derivatives(torchops.equation_construction, filled(arguments, poison)))


@pytest.mark.parametrize("weights", ["point", "channel"])
def test_a_zero_weight_still_gets_its_gradient(device, weights):
    arguments = problem((2, 9, 3, 2, 6), weights=weights)
    arguments["weight"].zero_()
    check(place(arguments, device))


@pytest.mark.parametrize("parameters", [3, 6, 17, 134])
@pytest.mark.parametrize("coordinates", [2, 5])
def test_left_is_exactly_symmetric_and_repeatable(device, parameters, coordinates):
    arguments = place(problem((2, 3001, 3, coordinates, parameters)), device, F32)
    left, right = torchops.equation_construction(**arguments)
    assert_identical(left, left.mT)
    assert_identical(torchops.equation_construction(**arguments), (left, right))


def test_gradients_behind_a_general_solver(device):
    """The gradient that `torch.linalg.solve` sends back to `left` is not symmetric."""

    def solved(function):
        return lambda **arguments: torch.linalg.solve(*(x.cpu() for x in function(**arguments)))

    arguments = problem((2, 40, 3, 2, 6), weights="none")
    assert_matches_formula(
        solved(torchops.equation_construction),
        solved(formulas.equation_construction),
        place(arguments, device),
    )


@pytest.mark.parametrize("parameters", [6, 12])
def test_float32_sum_over_a_million_points(device, parameters):
    # Positive terms make the running sum large, which is what loses precision.
    arguments = {
        "jacobian": torch.rand(1, 1_000_000, 1, parameters) + 0.5,
        "gradient": None,
        "difference": torch.rand(1, 1_000_000, 1) + 0.5,
    }
    actual = torchops.equation_construction(**place(arguments, device, F32))
    expected = formulas.equation_construction(**place(arguments, "cpu"))
    for ours, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu().double(), exact, rtol=1e-5, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("parameters", [6, 134])
def test_scratch_memory_does_not_grow_with_the_points(parameters):
    def scratch_bytes(points):
        shapes = [(2, parameters), (4, 2), (4,), ()]
        inputs = [torch.ones(2, points, *shape, device="cuda") for shape in shapes]
        # PyTorch keeps a cuBLAS workspace from the first call on.
        torchops.equation_construction(*inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torchops.equation_construction(*inputs)
        statistics = torch.cuda.memory_stats()
        assert statistics["requested_bytes.all.current"] == before
        return statistics["requested_bytes.all.peak"] - before

    # Enough points that even the smaller problem occupies the whole GPU.
    points = 12_000_000 // parameters
    assert scratch_bytes(3 * points) <= 1.05 * scratch_bytes(points)


@large
def test_one_problem_of_more_than_2_to_the_31_elements(roomy_gpu):
    """Only the first and last few points are not zero, so those alone give the same results."""
    ends = place(problem((1, 8, 128, 2, 6)), roomy_gpu, BF16)
    whole = {}
    for name, value in ends.items():
        whole[name] = value.new_zeros(1, 2**23 + 8, *value.shape[2:])
        whole[name][:, :4], whole[name][:, -4:] = value.chunk(2, 1)
    expected = derivatives(torchops.equation_construction, ends, order=1)
    for name, value in derivatives(torchops.equation_construction, whole, order=1).items():
        if name.startswith("gradient"):
            value = torch.cat([value[:, :4], value[:, -4:]], 1)
        assert_near(value, expected[name], name)
