"""Checking operators that have no derivative, take lists of tensors and may change them."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.accuracy import assert_near


def map_all(transform, arguments):
    """Transforms every tensor, those in lists included."""
    return tree_map_only(torch.Tensor, transform, arguments)


def all_tensors(values):
    return [value for value in tree_leaves(values) if torch.is_tensor(value)]


def copy_to(arguments, device, dtype=torch.float64):
    """A copy in which float64 tensors take `dtype`, and the others keep their type."""
    return map_all(
        lambda x: x.to(device, dtype if x.dtype == torch.float64 else x.dtype, copy=True), arguments
    )


def assert_same_effect(function, formula, arguments):
    """The result, and the arguments afterwards, are those of the formula in float64."""
    exact = map_all(lambda x: x.detach().to("cpu", torch.float64, copy=True), arguments)
    actual, expected = [function(**arguments), arguments], [formula(**exact), exact]
    for number, pair in enumerate(zip(all_tensors(actual), all_tensors(expected), strict=True)):
        assert_near(*pair, f"tensor {number}")
