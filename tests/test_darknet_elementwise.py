"""The errors and the element-wise fusions."""

import pytest
import torch
from support.accuracy import assert_all_finite, assert_identical, assert_values
from support.layers import check, check_laid_out
from support.tensors import DTYPES, case, channels_last, normal, place, short_name, tensors_in
from table.darknet import ELEMENT_WISE

import torchops

F32 = torch.float32
# Scalars, tails shorter than a vector, and enough for several blocks and threads.
SHAPES = [(3, 5, 13, 13), (2, 16, 8, 8), (), (7,), (1, 255, 19, 19), (2, 3, 2, 4, 5), (33, 1)]
X = [-2, -0.5, 0, 3]
KNOWN = [
    ("sam", (X, [2, 2, 2, 0.5], "leaky"), [-0.4, -0.1, 0, 1.5]),
    ("l2_error", (X, [1, 0, 0, 2]), [[9, 0.25, 0, 1], [3, 0.5, 0, -1]]),
    ("smooth_l1_error", (X, [1, 0, 1, -1]), [[5, 0.25, 1, 7], [1, 0.5, 1, -1]]),
    ("cross_entropy_error", ([0.5, 0.5], [0.25, 0]), [[0.6931472, 0], [-0.25, -0.5]]),
    ("weighted_sum", (X, [4, 4, 4, 4], [0.25, 0, 1, 2]), [2.5, 4, 0, 2]),
    ("weighted_sum", (X, None, [0.25, 0, 1, 2]), [-0.5, 0, 0, 6]),
    ("add_activate", (X, X), [-4, -1, 0, 6]),
    ("add_activate", (X, X, [1, 2, 3, 4], "relu"), [0, 1, 3, 10]),
    ("sum_of_products", ([2], [3], [5], [7]), [41]),
    ("activate_multiply", (X, [-1, -1, -1, -1], "relu"), [0, 0, 0, -3]),
    ("scale_add", (X, 2, 1), [-3, 0, 1, 7]),
    ("suppress", (X, 2), [-2, 0, 0, 3]),
    ("suppress", (X, -2.5), [0, 0, 0, 3]),
    ("mask_fill", (X, [7, 1, 7, 0], 7), [7, -0.5, 7, 3]),
    ("mask_fill", (X, [7, 1, 7, 0], 7, 0), [0, -0.5, 0, 3]),
]


@pytest.mark.parametrize(
    ("name", "shape", "layout", "dtype"),
    [
        case(name, shape, ("planar", "last")[column % 2], DTYPES[(row + column) % 4], kernels=small)
        for row, name in enumerate(ELEMENT_WISE)
        for column, shape in enumerate(SHAPES)
        for small in [column < 2]
    ],
)
def test_shapes(device, name, shape, layout, dtype):
    check_laid_out(name, ELEMENT_WISE[name](*shape), device, layout, dtype)


@pytest.mark.parametrize(("name", "arguments", "expected"), KNOWN, ids=[row[0] for row in KNOWN])
def test_known_answers(device, name, arguments, expected):
    result = getattr(torchops, name)(
        *(torch.tensor(x, dtype=F32, device=device) if type(x) is list else x for x in arguments)
    )
    assert_values(result if torch.is_tensor(result) else torch.stack(result), expected)


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "omitted"), [("weighted_sum", "b"), ("add_activate", "c")])
def test_an_optional_operand_left_out(device, name, omitted):
    check(name, place(ELEMENT_WISE[name](3, 37) | {omitted: None}, device, F32), order=3)


@pytest.mark.parametrize("name", ["sum_of_products", "l2_error", "mask_fill"])
def test_operands_in_different_layouts(device, name):
    arguments = place(ELEMENT_WISE[name](2, 8, 3, 5), device, F32)
    for key, value in tensors_in(arguments).items():
        check(name, arguments | {key: channels_last(value)})


@pytest.mark.kernels
@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, *DTYPES], ids=short_name
)
def test_a_mask_of_any_type(device, dtype):
    arguments = place(ELEMENT_WISE["mask_fill"](3, 37), device, torch.float16)
    check("mask_fill", arguments | {"mask": arguments["mask"].to(dtype)})


def test_a_mask_is_compared_in_its_own_type(device):
    """Neither x's type nor float32 can tell these two apart."""
    x = torch.ones(2, device=device, dtype=torch.bfloat16)
    mask = torch.tensor([2**24, 2**24 + 1], device=device)
    assert_values(torchops.mask_fill(x, mask, 2**24 + 1, 0), [1, 0])


def test_a_masked_nan_is_gone(device):
    x = torch.tensor([torch.nan, torch.inf, 1], device=device)
    assert_values(torchops.mask_fill(x, x.new_tensor([5, 5, 0]), 5, 0), [0, 0, 1])


def test_cross_entropy_ignores_the_prediction_where_the_truth_is_zero(device):
    truth = (normal(5, 37) > 0).double()
    prediction = torch.where(truth == 0, normal(5, 37).round(), normal(5, 37).sigmoid())
    arguments = place({"prediction": prediction, "truth": truth}, device, F32)
    assert_all_finite(check("cross_entropy_error", arguments, order=3))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("alpha", "kept"),
    [
        (0.5, [0, 0, 0, 1, 1, 1, 1, 1]),
        (-0.0, [1] * 8),
        (torch.nan, [1] * 8),
        (-torch.inf, [0, 0, 0, 0, 0, 1, 1, 1]),
    ],
)
def test_the_gradient_of_suppress_at_its_edges(device, dtype, alpha, kept):
    values = [0, -0.0, -0.25, 0.5, -0.5, torch.inf, torch.nan, -torch.nan]
    x = torch.tensor(values * 5, dtype=dtype, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(torchops.suppress(x, alpha), x, torch.full_like(x, torch.inf))
    assert slope.tolist() == [torch.inf if each else 0 for each in kept * 5]


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("alpha", [0.0, 1e-45, 1e-7, 0.1, 0.5, 0.7, 65_504.0, 1e5, 1e39, torch.inf])
def test_suppress_of_the_numbers_next_to_its_limit(device, dtype, alpha):
    nearest = torch.tensor(alpha, dtype=torch.float64).to(dtype)
    x = torch.stack([nearest.nextafter(nearest.new_tensor(to)) for to in (0, alpha, torch.inf)])
    x = torch.cat([x, -x])
    real = torch.promote_types(dtype, F32)
    dropped = x.to(real).abs() < torch.tensor(alpha, dtype=torch.float64).to(real)
    assert_identical(torchops.suppress(x.to(device), alpha), x.masked_fill(dropped, 0))


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 40, 47, 48)], ids=["small", "large"])
@pytest.mark.parametrize("name", ["sam", "scale_channels"])
def test_a_gate_without_an_activation(device, name, shape, dtype):
    gate = normal(*shape) if name == "sam" else normal(*shape[:2], 1, 1)
    check(name, place({"x": normal(*shape), "gate": gate, "activation": "linear"}, device, dtype))


def test_suppress_of_values_whose_squares_leave_float32(device):
    x = torch.tensor([1e-30, 3e-30, 1e30, 3e30], device=device)
    assert_identical(torchops.suppress(x, 2e-30), x * x.new_tensor([0, 1, 1, 1]))
    assert_identical(torchops.suppress(x, 2e30), x * x.new_tensor([0, 0, 0, 1]))
