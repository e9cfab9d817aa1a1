"""Comparing results with a float64 formula, with bounds that follow from the precision."""

import torch

from support.derivatives import derivatives, named_outputs
from support.tensors import is_floating, place

# Allowed error, in units of eps times the largest value. A 16-bit result is computed in float32
# and rounded once. Wider types also gather rounding error along the way, and float64 has no more
# precise run to measure plain PyTorch's error against.
EPS_MULTIPLE = {torch.float16: 2, torch.bfloat16: 2, torch.float32: 32, torch.float64: 2**16}


def largest(tensor):
    """The largest finite magnitude."""
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def assert_near(actual, expected, name="result", slack=0.0):
    """Equal to the rounding of `actual`'s type, plus `slack`. Test data is of order one."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if actual.is_floating_point():
        rounding = EPS_MULTIPLE[actual.dtype] * torch.finfo(actual.dtype).eps
        slack += rounding * max(largest(expected), 1.0)
        actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=slack, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )


def assert_all_near(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert value.dtype == expected[name].dtype, name
        assert_near(value, expected[name], name)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_values(actual, expected, tolerance=1e-5):
    """Compares with a known answer that is written out as numbers."""
    expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=tolerance, atol=tolerance)


def assert_all_finite(results):
    assert [name for name, value in results.items() if not value.isfinite().all()] == []


def run_formula(formula, arguments, **options):
    """The formula's results on the CPU: in float64, and in the arguments' own types."""
    exact = derivatives(formula, place(arguments, "cpu"), **options)
    if all(value.dtype == torch.float64 for value in filter(is_floating, arguments.values())):
        return exact, exact
    on_cpu = {name: value.cpu() for name, value in arguments.items() if torch.is_tensor(value)}
    return exact, derivatives(formula, arguments | on_cpu, **options)


def assert_matches_formula(function, formula, arguments, **options):
    """Values and gradients are within rounding, plus twice plain PyTorch's error, of float64.

    `options` are those of `derivatives`, whose results for `function` are returned.
    """
    actual = derivatives(function, arguments, **options)
    exact, plain = run_formula(formula, arguments, **options)
    assert actual.keys() == exact.keys()
    # With no gradient to prepare for, a forward pass may take another path.
    with torch.no_grad():
        forward_only = named_outputs(function(**arguments))
    for name, value in [*actual.items(), *forward_only.items()]:
        assert value.dtype == plain[name].dtype, name
        plain_error = largest(plain[name] - exact[name]) if is_floating(value) else 0.0
        assert_near(value, exact[name], name, slack=2 * plain_error)
    return actual
