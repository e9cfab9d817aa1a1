from functools import partial

import pytest
import torch
from formulas import lstm as formulas
from support.accuracy import assert_identical, assert_matches_formula, assert_near
from support.tensors import (
    DTYPES,
    case,
    channels_last,
    every_dtype,
    map_tensors,
    normal,
    padded_rows,
    place,
    strided,
    transposed,
)
from table.lstm import MODULES
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

import torchops

with_and_without_bias = pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
every_cell = pytest.mark.parametrize("entry", MODULES, ids=str)


def as_formula(module):
    return lambda input, state, **parameters: functional_call(module, parameters, (input, state))


def stepping(module):
    return lambda input, hidden, cell, **rest: as_formula(module)(input, (hidden, cell), **rest)


def check_three_steps(module, formula, input_shape, state_shape, device, layout=lambda x: x):
    """Compares a short loop, with random parameters, through its second derivatives."""

    def loop(step, inputs, hidden, cell, **parameters):
        state = layout(hidden), layout(cell)
        for input in inputs:
            state = step(layout(input), state, **parameters)
        return state

    arguments = {name: normal(*value.shape) / 2 for name, value in module.named_parameters()}
    arguments |= {"hidden": normal(*state_shape), "cell": normal(*state_shape)}
    arguments = place(arguments | {"inputs": normal(3, *input_shape)}, device)
    assert_matches_formula(partial(loop, as_formula(module)), partial(loop, formula), arguments)


@with_and_without_bias
@pytest.mark.parametrize("batch", [(), (1,), (4,)], ids=str)
def test_lstm_cell_has_the_derivatives_of_pytorchs(device, bias, batch):
    ours, theirs = torchops.LSTMCell(3, 5, bias), torch.nn.LSTMCell(3, 5, bias)
    check_three_steps(ours, as_formula(theirs), (*batch, 3), (*batch, 5), device)


# Rows, features and units. A GPU takes all but the last two in one launch.
CELL_SIZES = [
    (1, 1, 1),
    (5, 3, 9),
    (4001, 2, 3),
    (7, 70, 33),
    (2, 900, 64),
    (3, 2050, 4),
    (90, 200, 200),
]
CELL_LAYOUTS = [torch.clone, padded_rows, strided, transposed]


@pytest.mark.parametrize(
    ("sizes", "dtype", "layout"),
    [
        case(sizes, dtype, (n + k) % 4, kernels=n < 4)
        for n, sizes in enumerate(CELL_SIZES)
        for k, dtype in enumerate(DTYPES)
    ],
)
def test_lstm_cell_at_any_size_type_and_layout(device, sizes, dtype, layout):
    rows, features, units = sizes
    cells = torchops.LSTMCell(features, units), torch.nn.LSTMCell(features, units)
    arguments = {name: value.detach() for name, value in cells[1].named_parameters()}
    arguments |= {name: normal(rows, units) for name in ("hidden", "cell")}
    arguments = place(arguments | {"input": normal(rows, features)}, device, dtype)
    assert_matches_formula(*map(stepping, cells), map_tensors(CELL_LAYOUTS[layout], arguments))


@pytest.mark.cuda
@every_dtype
@pytest.mark.parametrize(
    ("features", "units", "bias", "layout"), [(35, 35, True, strided), (21, 42, False, transposed)]
)
def test_a_step_so_large_that_it_is_one_product(dtype, features, units, bias, layout):
    ours = torchops.LSTMCell(features, units, bias, device="cuda", dtype=dtype)
    exact = torch.nn.LSTMCell(features, units, bias, device="cuda", dtype=torch.float64)
    exact.load_state_dict(ours.state_dict())
    input, *state = (normal(60_001, size).to("cuda", dtype) for size in (features, units, units))
    expected = exact(input.double(), [each.double() for each in state])
    results = ours(layout(input), tuple(map(layout, state)))
    for actual, value in zip(results, expected, strict=True):
        assert_near(actual, value)
    for outputs in (results, expected):
        outputs[0][-3:].sum().backward()
    assert_near(ours.weight_ih.grad, exact.weight_ih.grad)


@pytest.mark.parametrize("name", ["weight_ih", "weight_hh", "bias_ih", "bias_hh"])
def test_lstm_cell_refuses_a_parameter_of_too_few_gates(device, name):
    cell = torchops.LSTMCell(3, 5, device=device)
    with pytest.raises(ValueError, match=f"expected {name} of shape"):
        functional_call(cell, {name: getattr(cell, name)[:-1]}, torch.ones(2, 3, device=device))


@with_and_without_bias
def test_lstm_cell_to_third_order_and_for_each_tensor_alone(device, bias):
    cells = torchops.LSTMCell(3, 5, bias), torch.nn.LSTMCell(3, 5, bias)
    arguments = {name: normal(*value.shape) / 2 for name, value in cells[0].named_parameters()}
    arguments |= {"input": normal(2, 3), "hidden": normal(2, 5), "cell": normal(2, 5)}
    arguments = place(arguments, device)
    assert_matches_formula(*map(stepping, cells), arguments, order=3)
    for name in arguments:
        assert_matches_formula(*map(stepping, cells), arguments, constant=arguments.keys() - {name})


def test_a_frozen_lstm_cell_keeps_no_input():
    input, hidden = torch.ones(2, 3), torch.ones(2, 5, requires_grad=True)
    output, _ = torchops.LSTMCell(3, 5).requires_grad_(False)(input, (hidden, hidden))
    input.zero_()
    assert torch.autograd.grad(output.sum(), hidden)[0].any()


def test_the_two_biases_get_separate_gradients():
    cell = torchops.LSTMCell(3, 5)
    first, second = torch.autograd.grad(cell(torch.ones(3))[0].sum(), [cell.bias_ih, cell.bias_hh])
    first.zero_()
    assert second.any()


def test_a_flop_counter_sees_the_products_of_lstm_cell():
    with FlopCounterMode(display=False) as counter:
        torchops.LSTMCell(3, 5)(torch.ones(2, 3))
    assert counter.get_total_flops() == 2 * 2 * (3 + 5) * 20


@with_and_without_bias
def test_lstm_cell_loads_pytorchs_state_dict(device, bias):
    theirs = torch.nn.LSTMCell(20, 33, bias)
    ours = torchops.LSTMCell(20, 33, bias, device=device, dtype=torch.float32)
    ours.load_state_dict(theirs.state_dict())
    input = torch.randn(7, 20)
    for actual, expected in zip(ours(input.to(device)), theirs(input), strict=True):
        assert_near(actual, expected)


@with_and_without_bias
def test_lstm_cell_is_initialised_like_pytorchs(bias):
    def initial_state(library):
        torch.manual_seed(1)
        return library.LSTMCell(3, 5, bias).state_dict()

    assert_identical(initial_state(torchops), initial_state(torch.nn))


def test_forget_bias_is_added_to_the_forget_gate_only(device):
    ours, theirs = torchops.LSTMCell(3, 5, forget_bias=1.5), torch.nn.LSTMCell(3, 5)
    shift = torch.tensor([0, 1.5, 0, 0]).repeat_interleave(5)

    def shifted(input, state, bias_ih, **parameters):
        return as_formula(theirs)(input, state, bias_ih=bias_ih + shift, **parameters)

    check_three_steps(ours, shifted, (4, 3), (4, 5), device)


@with_and_without_bias
@pytest.mark.parametrize(
    "settings", [{}, {"forget_bias": 1.5, "eps": 0.01}], ids=["default", "set"]
)
def test_layer_norm_cell(device, bias, settings):
    module = torchops.LayerNormLSTMCell(6, 20, bias, **settings)
    formula = partial(formulas.layer_norm_lstm_cell, **settings)
    check_three_steps(module, formula, (4, 6), (4, 20), device)


def test_layer_norm_cell_starts_with_unit_gains():
    state = torchops.LayerNormLSTMCell(3, 5).state_dict()
    assert {name: tuple(value.shape) for name, value in state.items()} == {
        "weight_ih": (20, 3),
        "weight_hh": (20, 5),
        "bias": (20,),
        "gain_ih": (20,),
        "gain_hh": (20,),
        "gain_cell": (5,),
        "bias_cell": (5,),
    }
    assert all((value == 1).all() for name, value in state.items() if name.startswith("gain"))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize(
    ("kernel_size", "bias", "peephole", "forget_bias"),
    [(3, True, False, 0.0), ((1, 5), False, True, 1.5)],
    ids=["plain", "peephole"],
)
def test_conv_cell(device, layout, kernel_size, bias, peephole, forget_bias):
    module = torchops.ConvLSTMCell(3, 2, kernel_size, bias, peephole, forget_bias)
    names = {name for name, _ in module.named_parameters()}
    assert ("bias" in names, "weight_peephole" in names) == (bias, peephole)
    assert module.weight.shape[:2] == (4 * 2, 3 + 2)
    formula = partial(formulas.conv_lstm_cell, forget_bias=forget_bias)
    check_three_steps(module, formula, (2, 3, 4, 5), (2, 2, 4, 5), device, layout)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_conv_cell_keeps_its_layout_from_step_to_step(device, layout):
    module = torchops.ConvLSTMCell(3, 8, 3, peephole=True).to(device, memory_format=layout)
    input = torch.randn(2, 3, 4, 5).to(device, memory_format=layout)
    first = module(input)
    for tensor in (*first, *module(input, first)):
        assert tensor.is_contiguous(memory_format=layout)


def test_conv_cell_refuses_an_even_kernel():
    with pytest.raises(ValueError, match="kernel_size"):
        torchops.ConvLSTMCell(3, 2, (3, 4))


@every_cell
def test_the_default_state_is_zero(device, entry):
    module, (input,) = entry.build(device)
    state = module(input)
    explicit = module(input, tuple(map(torch.zeros_like, state)))
    for actual, expected in zip(state, explicit, strict=True):
        assert_near(actual, expected)


@every_cell
def test_a_state_of_the_wrong_size_is_refused(device, entry):
    module, (input,) = entry.build(device)
    hidden, cell = module(input)
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)cell|state"):
        module(input, (hidden, cell[:, 1:]))


@every_cell
def test_a_loop_trains_under_autocast(device, entry):
    module, (input,) = entry.build(device)
    module, input = module.float(), input.float()

    def run(autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            hidden, _ = module(input, module(input))
        return hidden.float(), *torch.autograd.grad(hidden.sum(), list(module.parameters()))

    for actual, expected in zip(run(True), run(False), strict=True):
        assert actual.dtype == torch.float32
        assert (actual - expected).norm() <= 0.2 * expected.norm()
