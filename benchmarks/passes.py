"""Turns a function and its inputs into the calls that are timed."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import Function
from benchmarks.results import BACKWARD, FORWARD, GRAD_GRAD, WITH_BACKWARD

Call = Callable[[], object]


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors and parameters in an arbitrarily nested argument or result."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, nn.Module):
        return list(values.parameters())
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


def differentiable(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.requires_grad]


def random_like(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Gradients in each tensor's own layout, so that no implementation pays for a copy."""
    return [torch.randn_like(tensor) for tensor in tensors]


def pull_back(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], gradients: Sequence[Tensor], **options: Any
) -> tuple[Tensor, ...]:
    """`torch.autograd.grad` that passes over constant outputs. An unused leaf gets None."""
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    roots, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, leaves, seeds, allow_unused=True, **options)


def prepare(name: str, function: Function, inputs: Sequence[Any], linear: bool) -> Call:
    """The call for one pass, to be run with gradients enabled unless it is the forward alone."""
    forward = partial(function, *inputs)
    if name == FORWARD:
        return forward

    leaves, outputs = differentiable(inputs), differentiable(forward())
    gradients = random_like(outputs)
    if name == BACKWARD:
        return partial(torch.autograd.grad, outputs, leaves, gradients, retain_graph=True)

    def with_backward(create_graph: bool = False) -> tuple[Tensor, ...]:
        roots = differentiable(forward())
        return torch.autograd.grad(roots, leaves, gradients, create_graph=create_graph)

    if name == WITH_BACKWARD:
        return with_backward

    # As in a gradient penalty, the gradients that arrive depend on parameters too.
    second_leaves = [gradient.requires_grad_() for gradient in gradients]
    second_leaves += [] if linear else leaves
    first = with_backward(create_graph=True)
    directions = random_like(first)
    if name == GRAD_GRAD:
        return partial(pull_back, first, second_leaves, directions, retain_graph=True)
    return lambda: pull_back(with_backward(create_graph=True), second_leaves, directions)
