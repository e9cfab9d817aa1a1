"""Every operator has true derivatives of any order, and fused first and second ones."""

import pytest
import torch
from support.accuracy import assert_matches_formula
from support.derivatives import positional
from support.recording import record_passes
from support.tensors import as_tuple
from table import every_operator, operators_promising, operators_where
from torch.autograd import gradcheck, gradgradcheck


def has_several_inputs(operator):
    return len(operator.differentiable(operator.sample(2, 3))) > 1


@every_operator
@pytest.mark.parametrize(
    ("check", "forward_mode"),
    [
        (gradcheck, {"check_forward_ad": True, "check_batched_forward_grad": True}),
        (gradgradcheck, {"check_fwd_over_rev": True}),
    ],
    ids=["gradcheck", "gradgradcheck"],
)
def test_against_finite_differences(operator, device, check, forward_mode):
    function, inputs = positional(operator, operator.function, operator.arguments(device))
    assert check(
        function,
        [tensor.requires_grad_() for tensor in inputs],
        fast_mode=True,
        check_batched_grad=True,
        check_undefined_grad=True,
        nondet_tol=1e-10 if operator.atomics else 0.0,
        **forward_mode,
    )


@every_operator
def test_third_order(operator, device):
    arguments = operator.arguments(device)
    assert_matches_formula(
        operator.function, operator.formula, arguments, order=3, constant=operator.constant
    )


@operators_where(has_several_inputs)
def test_third_order_with_inputs_that_depend_on_each_other(operator):
    arguments = operator.arguments("cpu")

    def chained(function):
        call, inputs = positional(operator, function, arguments)

        def scaled(scale):
            first = inputs[0] * scale
            return call(first, *(other * (1 + first.mean().sin() / 4) for other in inputs[1:]))

        return scaled

    scale = {"scale": torch.tensor(1.1, dtype=torch.float64)}
    assert_matches_formula(chained(operator.function), chained(operator.formula), scale, order=3)


@pytest.mark.kernels
@operators_where(has_several_inputs)
def test_each_input_differentiated_alone(operator, device):
    arguments = operator.arguments(device, torch.float32, size=8)
    for name in operator.differentiable(arguments):
        others = arguments.keys() - {name}
        assert_matches_formula(operator.function, operator.formula, arguments, constant=others)


@pytest.mark.kernels
@every_operator
def test_each_output_differentiated_alone(operator, device):
    def one_output(function, position):
        return lambda **arguments: as_tuple(function(**arguments))[position]

    arguments = operator.arguments(device, torch.float32, size=8)
    for position, output in enumerate(as_tuple(operator.function(**arguments))):
        if output.is_floating_point():
            pair = (one_output(f, position) for f in (operator.function, operator.formula))
            assert_matches_formula(*pair, arguments, constant=operator.constant)


@operators_promising("own_kernels")
def test_first_and_second_backward_are_fused(operator, device):
    arguments = operator.arguments(device, torch.float32)
    forward, backward, second = record_passes(operator.function, arguments, operator.constant)
    assert bool(forward) == operator.has_kernels_on(device)
    fused = bool(forward) and "backward_kernels" not in operator.exempt
    assert bool(backward) == bool(second) == fused


@operators_where(
    lambda operator: has_several_inputs(operator) and "only_asked_gradients" not in operator.exempt
)
@pytest.mark.parametrize("level", [1, 2])
def test_only_the_gradients_asked_for_are_computed(operator, device, level):
    arguments = operator.arguments(device, torch.float32)

    def elements_computed(name):
        passes = record_passes(operator.function, arguments, operator.constant, {level: name})
        return sum(output.numel() for call in passes[level] for output in call.outputs)

    for_all = elements_computed(None)
    for name in operator.differentiable(arguments):
        assert elements_computed(name) < for_all, name
