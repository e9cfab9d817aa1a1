"""Checks that ours and a peer compute the same thing, to second order."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import Case, Function, Peer
from benchmarks.passes import differentiable, pull_back, tensors_in

_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3}
_WIDE_TOLERANCE = 1e-3


def _widened(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_widened(item) for item in value]
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).float()
    if isinstance(value, Tensor) and value.dtype in _TOLERANCES:
        return value.detach().float().requires_grad_(value.requires_grad)
    return value


def _seeded_like(tensors: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Random values that do not depend on the tensors' types or layouts."""
    torch.manual_seed(seed)
    return [
        torch.randn(tensor.shape, device=tensor.device, dtype=torch.bfloat16).to(tensor.dtype)
        for tensor in tensors
    ]


def _derivatives(
    function: Function, inputs: Sequence[Any], twice: bool
) -> Iterator[tuple[str, Sequence[Tensor]]]:
    outputs = tensors_in(function(*inputs))
    yield "output", outputs
    leaves, roots = differentiable(inputs), differentiable(outputs)
    if not leaves:
        return
    gradients = [gradient.requires_grad_(twice) for gradient in _seeded_like(roots, 1)]
    first = pull_back(roots, leaves, gradients, create_graph=twice)
    yield "gradient", first
    if twice:
        sources = leaves + gradients
        second = pull_back(first, sources, _seeded_like(first, 2))
        pairs = zip(second, sources, strict=True)
        yield "second gradient", [torch.zeros_like(x) if d is None else d for d, x in pairs]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    expected = expected.detach().float()
    distance = torch.linalg.vector_norm(actual.detach().float() - expected)
    return (distance / torch.linalg.vector_norm(expected).clamp_min(1e-30)).item()


def check_agreement(case: Case, peer: Peer, inputs: Sequence[Any]) -> None:
    """Raises ValueError on a difference.

    The peer runs eagerly on inputs widened to float32, so that its own rounding is not in the way.
    """
    narrow = [_TOLERANCES[x.dtype] for x in tensors_in(inputs) if x.dtype in _TOLERANCES]
    tolerance = case.tolerance or max(narrow, default=_WIDE_TOLERANCE)
    wide = _widened(inputs) if narrow else inputs
    if case.in_place:
        inputs, wide = copy.deepcopy(inputs), copy.deepcopy(wide)
    twice = peer.twice_differentiable and peer.eager
    ours = _derivatives(case.ours, inputs, twice)
    theirs = _derivatives(peer.function, wide, twice)
    for (kind, actuals), (_, expecteds) in zip(ours, theirs, strict=True):
        for position, (actual, expected) in enumerate(zip(actuals, expecteds, strict=True)):
            if actual.shape != expected.shape:
                raise ValueError(f"{kind} {position} is {actual.shape}, not {expected.shape}")
            error = _relative_error(actual, expected)
            if not error <= tolerance:
                raise ValueError(f"{kind} {position} differs by {error:.1e} (limit {tolerance})")
