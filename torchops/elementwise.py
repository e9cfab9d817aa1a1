"""Darknet's element-wise fusions and errors. Operands have one shape and one dtype."""

from collections.abc import Sequence

from torch import Tensor

from torchops._library import ops

_Pair = tuple[Tensor, Tensor]


def add_activate(
    a: Tensor, b: Tensor, c: Tensor | None = None, activation: str = "linear"
) -> Tensor:
    """`activation(a + b + c)`."""
    result: Tensor = ops.add_activate.default(a, b, c, activation)
    return result


def activate_multiply(a: Tensor, b: Tensor, activation: str) -> Tensor:
    """`activation(a) · b`."""
    result: Tensor = ops.activate_multiply.default(a, b, activation)
    return result


def sum_of_products(a1: Tensor, a2: Tensor, b1: Tensor, b2: Tensor) -> Tensor:
    """`a1 · a2 + b1 · b2`."""
    result: Tensor = ops.sum_of_products.default(a1, a2, b1, b2)
    return result


def weighted_sum(a: Tensor, b: Tensor | None, s: Tensor) -> Tensor:
    """`s · a + (1 − s) · b`, or `s · a` without `b`."""
    result: Tensor = ops.weighted_sum.default(a, b, s)
    return result


def scale_add(x: Tensor, alpha: float, beta: float) -> Tensor:
    """`alpha · x + beta`."""
    result: Tensor = ops.scale_add.default(x, alpha, beta)
    return result


def suppress(x: Tensor, alpha: float) -> Tensor:
    """`x`, with zeros where it is smaller in magnitude than `alpha`."""
    result: Tensor = ops.suppress.default(x, alpha)
    return result


def mask_fill(x: Tensor, mask: Tensor, mask_value: float, value: float | None = None) -> Tensor:
    """`x`, with `value` (by default `mask_value`) where `mask == mask_value`."""
    result: Tensor = ops.mask_fill.default(x, mask, mask_value, value)
    return result


def l2_error(prediction: Tensor, truth: Tensor) -> _Pair:
    """`(r², r)`, for `r = truth − prediction`."""
    result: _Pair = ops.l2_error.default(prediction, truth)
    return result


def smooth_l1_error(prediction: Tensor, truth: Tensor) -> _Pair:
    """`(r², r)` where `|r| < 1`, else `(2|r| − 1, sign r)`, for `r = truth − prediction`."""
    result: _Pair = ops.smooth_l1_error.default(prediction, truth)
    return result


def cross_entropy_error(prediction: Tensor, truth: Tensor) -> _Pair:
    """`−log prediction` where `truth` is not zero, else zero; and `truth − prediction`."""
    result: _Pair = ops.cross_entropy_error.default(prediction, truth)
    return result


def has_nonfinite(tensors: Sequence[Tensor]) -> Tensor:
    """Whether any element is NaN or infinite, as a flag that stays on the device."""
    result: Tensor = ops.has_nonfinite.default(tensors)
    return result


def fix_nonfinite_(x: Tensor) -> Tensor:
    """Replaces each NaN or infinity by `1 / (i + 1)`, for its row-major position i. Returns `x`."""
    ops.fix_nonfinite_.default(x)
    return x
