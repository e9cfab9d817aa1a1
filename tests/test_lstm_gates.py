"""The fused gate operators, and the split and concatenation that go with them."""

import itertools
import random

import pytest
import torch
from formulas import lstm as formulas
from support.accuracy import (
    assert_all_finite,
    assert_identical,
    assert_matches_formula,
    assert_values,
    largest,
    run_formula,
)
from support.derivatives import derivatives, random_probe
from support.tensors import (
    DTYPES,
    case,
    channels_last,
    every_dtype,
    half_dtypes,
    map_tensors,
    normal,
    place,
)
from table import lstm as table

import torchops

F64, F32, F16, BF16 = DTYPES
ARGUMENTS = {
    "lstm_gates": table.gates_arguments,
    "lstm_gates4": table.gates4_arguments,
    "split4": table.split_arguments,
    "concat4": table.concat_arguments,
    "layer_norm_lstm_gates": table.layer_norm_arguments,
    "conv_lstm_gates": lambda rows, width: table.conv_arguments(1, width, *rows, 2),
}
GATES = [name for name in ARGUMENTS if "gates" in name]
PARAMETERS = (*table.NORM_PARAMETERS, "peephole")
OPTIONAL = ("bias", "bias_cell", "peephole")


def check(name, arguments, **options):
    function, formula = getattr(torchops, name), getattr(formulas, name)
    return assert_matches_formula(function, formula, arguments, **options)


def with_parameters(arguments, form, device, dtype):
    """`form` is "same", "float32" (beside 16-bit inputs) or "none" (left out where optional)."""
    if form == "none":
        arguments = arguments | {name: None for name in OPTIONAL if name in arguments}
    return place(arguments, device, dtype, PARAMETERS if form == "float32" else ())


def sweep(name, widths, kernel_widths):
    """Each width in each type, with few rows or with as many as a quick test allows."""
    rng = random.Random(name)
    for (number, width), (turn, dtype) in itertools.product(enumerate(widths), enumerate(DTYPES)):
        if width > 5000 and (number + turn) % 2:
            continue
        kernels = width in kernel_widths and turn == kernel_widths.index(width) % 4
        many = max(min(20_000 // width, 4099), 3)
        rows = [(many // 4 + 2,), (many,), rng.choice([(1,), (), (2, 1)]), (many // 3 + 1,)]
        rows = rows[0 if kernels else (number + turn) % 4]
        form = rng.choice(("same", "float32", "float32" if kernels else "none"))
        yield case(name, rows, width, form, dtype, kernels=kernels)


NORM_WIDTHS = (1, 2, 3, 8, 20, 32, 33, 100, 128, 256, 257, 512, 1000, 1024, 2048, 2049, 4096)


@pytest.mark.parametrize(
    ("name", "rows", "width", "form", "dtype"),
    [
        *sweep("lstm_gates", (1, 2, 3, 6, 8, 12, 33, 64, 250, 512, 1001, 2048), (6, 64, 33, 512)),
        *sweep("lstm_gates4", (1, 7, 10, 64, 1001), (7, 10, 64)),
        *sweep("split4", (1, 7, 10, 12, 64), (7, 10, 64)),
        *sweep("concat4", (1, 7, 10, 12, 64), (7, 10, 64)),
        *sweep(
            "layer_norm_lstm_gates",
            (*NORM_WIDTHS, 8192, 16_385, 70_000),
            (3, 32, 128, 257, 512, 2048, 4096, 2049, 8192, 16_385),
        ),
    ],
)
def test_shapes(device, name, rows, width, form, dtype):
    check(name, with_parameters(ARGUMENTS[name](rows, width), form, device, dtype))


@pytest.mark.parametrize("name", ["lstm_gates", "layer_norm_lstm_gates"])
@pytest.mark.parametrize(("rows", "width"), [(2500, 64), (300, 520)])
def test_parameter_gradients_summed_over_many_wide_rows(device, name, rows, width):
    check(name, place(ARGUMENTS[name]((rows,), width), device, F32))


@pytest.mark.cuda
def test_layer_norm_of_more_wide_rows_than_clusters_can_run_at_once():
    name = "layer_norm_lstm_gates"
    check(name, place(ARGUMENTS[name]((40,), 16_384), "cuda", F32), order=1)


def conv_sweep():
    rng = random.Random(0)
    shapes = [(1, 1, 1, 1), (2, 3, 5, 7), (2, 8, 4, 6), (3, 16, 1, 1), (2, 6, 3, 2), (1, 1, 9, 8)]
    shapes += [(2, 64, 8, 8), (1, 33, 7, 9), (2, 2, 48, 64), (1, 8, 45, 47), (1, 520, 2, 3)]
    for number, shape in enumerate(shapes):
        for layout, turn in itertools.product(("planar", "last"), (0, 1)):
            kernels = number in (1, 2, 4, 7) and turn == 0
            form = rng.choice(("same", "float32", "float32" if kernels else "none"))
            yield case(shape, layout, form, DTYPES[(number + 2 * turn) % 4], kernels=kernels)


@pytest.mark.parametrize(("shape", "layout", "form", "dtype"), list(conv_sweep()))
def test_conv_shapes(device, shape, layout, form, dtype):
    lay_out = channels_last if layout == "last" else torch.Tensor.contiguous
    arguments = with_parameters(table.conv_arguments(*shape), form, device, dtype)
    check(
        "conv_lstm_gates",
        map_tensors(lay_out, arguments),
        probe=lambda like, seed: lay_out(random_probe(like, seed)),
    )


@pytest.mark.parametrize("name", ["cell", "gates"])
def test_conv_inputs_in_different_layouts(device, name):
    arguments = place(table.conv_arguments(2, 8, 3, 4), device, F32)
    check("conv_lstm_gates", arguments | {name: channels_last(arguments[name])})


@pytest.mark.parametrize(
    ("name", "omitted"),
    [
        case(name, omitted, kernels=True)
        for name, optional in [
            ("lstm_gates", ["bias"]),
            ("layer_norm_lstm_gates", ["bias", "bias_cell"]),
            ("conv_lstm_gates", ["bias", "peephole"]),
        ]
        for omitted in optional
    ],
)
def test_each_optional_argument_left_out(device, name, omitted):
    check(name, place(ARGUMENTS[name]((5,), 16) | {omitted: None}, device, F32))


@pytest.mark.parametrize("name", GATES)
def test_default_settings(device, name):
    arguments = ARGUMENTS[name]((3,), 16)
    tensors = {key: value for key, value in arguments.items() if torch.is_tensor(value)}
    check(name, place(tensors, device), order=0)


def test_known_answer_tells_the_gates_apart(device):
    # The gates open to 1/2, 3/4 (with the default forget_bias) and 1/4; the update is 4/5.
    log3 = torch.tensor(3.0).log().item()
    gates = torch.tensor([0, log3, log3 - 1, -log3], device=device)
    cell = torch.tensor([2.0], device=device)
    for outputs in torchops.lstm_gates(cell, gates), torchops.lstm_gates4(cell, *gates.split(1)):
        assert_values(torch.cat(outputs), [1.9, 0.2390594])


def test_four_gates_that_are_views_of_one_tensor(device):
    def through_views(cell, gates):
        return torchops.lstm_gates4(cell, *gates.chunk(4, -1))

    arguments = place({"cell": normal(9, 6), "gates": normal(9, 24)}, device, F32)
    assert_matches_formula(through_views, formulas.lstm_gates, arguments)


@every_dtype
def test_split4_and_concat4_copy_exactly(device, dtype):
    x = normal(3, 5, 28).to(device, dtype)
    quarters = torchops.split4(x)
    assert all(quarter.is_contiguous() for quarter in quarters)
    assert_identical(quarters, x.chunk(4, -1))
    assert_identical(torchops.concat4(*quarters), x)


@half_dtypes
@pytest.mark.parametrize("name", GATES)
def test_16_bit_error_is_at_most_twice_plain_pytorchs(device, name, dtype):
    arguments = place(ARGUMENTS[name]((32,), 250), device, dtype)
    exact, plain = run_formula(getattr(formulas, name), arguments)
    for key, value in derivatives(getattr(torchops, name), arguments).items():
        assert value.isfinite().all(), key
        assert largest(value.cpu() - exact[key]) <= 2 * largest(plain[key] - exact[key]), key


@every_dtype
@pytest.mark.parametrize("name", GATES)
def test_huge_gates_give_finite_values_and_gradients(device, name, dtype):
    arguments = ARGUMENTS[name]((9,), 24)
    for key in arguments.keys() & {"gates", "i", "u", "f", "o", "input_products", "bias"}:
        arguments[key] = arguments[key].sign() * (10_000 if key != "bias" else 100)
    assert_all_finite(check(name, place(arguments, device, dtype)))


def test_gates_and_cells_near_the_largest_float32(device):
    arguments = {"cell": normal(9, 24).sign() * 1e37, "gates": normal(9, 96).sign() * 1e37}
    assert_all_finite(derivatives(torchops.lstm_gates, place(arguments, device, F32)))


@every_dtype
@pytest.mark.parametrize("value", [0.0, 0.1, 10_000.0])
def test_layer_norm_of_constant_rows_is_finite(device, dtype, value):
    arguments = table.layer_norm_arguments((3,), 24)
    constant = ["input_products", "hidden_products"]
    # Each norm of a constant row scales gradients by 1/sqrt(eps), which float16 can hold only once.
    if dtype != F16:
        constant += ["cell", "bias", "gain_ih", "gain_hh"]
    for name in constant:
        arguments[name].fill_(value if "products" in name else 0.5)
    function, arguments = torchops.layer_norm_lstm_gates, place(arguments, device, dtype)
    assert_all_finite(derivatives(function, arguments, order=1 if dtype == F16 else 2))


@pytest.mark.parametrize("width", [24, 3000])
def test_layer_norm_of_rows_with_a_large_mean(device, width):
    """A variance taken as mean(x^2) - mean(x)^2 would lose most of its digits here."""
    arguments = table.layer_norm_arguments((16,), width)
    arguments["hidden_products"] += 1000
    actual = torchops.layer_norm_lstm_gates(**place(arguments, device, F32))
    exact = formulas.layer_norm_lstm_gates(**arguments)
    torch.testing.assert_close([x.cpu().double() for x in actual], exact, rtol=0, atol=2e-3)
