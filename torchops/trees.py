"""Recursive networks, which run a whole forest in one launch."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchops._library import ops
from torchops.forest import Forest


def tensor_compose(
    left: Tensor, right: Tensor, tensor: Tensor | None, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`parent[k] = tanh(xᵀ·tensor[k]·x + (weight·x)[k] + bias[k])`, for `x = [left; right]`.

    `left` and `right` are `[N, d]`, `tensor` is `[d, 2d, 2d]` or None, and `weight` is `[d, 2d]`.
    """
    result: Tensor = ops.tensor_compose.default(left, right, tensor, weight, bias)
    return result


def node_classify(
    states: Tensor, weight: Tensor, bias: Tensor | None = None, target: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A linear layer and a softmax: the probabilities, `[N, classes]`, and each node's loss.

    `target` holds int64 classes, of which negative ones are ignored, or distributions. The loss is
    their cross entropy, or None without a target.
    """
    result: tuple[Tensor, Tensor | None] = ops.node_classify.default(states, weight, bias, target)
    return result


def _uniform(*shape: int, fan_in: int, **options: Any) -> nn.Parameter:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return nn.Parameter(torch.empty(shape, **options).uniform_(-bound, bound))


def _check_leaves(module: nn.Module, leaves: Tensor, forest: Forest, size: int) -> None:
    if leaves.dim() != 2 or leaves.shape[0] != forest.num_leaves or leaves.shape[1] != size:
        raise ValueError(
            f"{type(module).__name__}: expected leaves of shape {[forest.num_leaves, size]}, a row "
            f"for each leaf of the forest, but got {list(leaves.shape)}"
        )


class RecursiveNN(nn.Module):
    """`parent = tanh(weight·[left; right] + bias)` at every inner node."""

    tensor: Tensor | None

    def __init__(
        self, dim: int, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.dim = dim
        self.register_parameter("tensor", None)
        self.weight = _uniform(dim, 2 * dim, fan_in=2 * dim, device=device, dtype=dtype)
        self.bias = nn.Parameter(self.weight.new_zeros(dim))

    def forward(self, leaves: Tensor, forest: Forest) -> Tensor:
        """From `[num_leaves, d]` to the states `[num_nodes, d]`, which start with the leaves."""
        _check_leaves(self, leaves, forest, self.dim)
        parameters = (self.tensor, self.weight, self.bias)
        states: Tensor = ops._recursive_network.default(leaves, *parameters, forest.schedule)
        return states

    def extra_repr(self) -> str:
        return str(self.dim)


class RNTN(RecursiveNN):
    """The recursive neural tensor network of Socher et al. (2013): see `tensor_compose`."""

    def __init__(
        self, dim: int, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(dim, device, dtype)
        side = 2 * dim
        self.tensor = _uniform(dim, side, side, fan_in=side * side, device=device, dtype=dtype)


class TreeLSTM(nn.Module):
    """The binary tree LSTM of Tai et al. (2015).

    A leaf's gates are i, u and o. An inner node's are i, f_left, f_right, u and o, and see its
    children's hidden states.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = size = hidden_size
        options: dict[str, Any] = {"device": device, "dtype": dtype}
        self.weight_leaf = _uniform(3 * size, input_size, fan_in=input_size, **options)
        self.bias_leaf = nn.Parameter(torch.zeros(3 * size, **options))
        self.weight = _uniform(5 * size, 2 * size, fan_in=2 * size, **options)
        self.bias = nn.Parameter(torch.zeros(5 * size, **options))

    def forward(self, leaves: Tensor, forest: Forest) -> tuple[Tensor, Tensor]:
        """From `[num_leaves, input_size]` to `(hidden, cell)`, each `[num_nodes, hidden_size]`."""
        _check_leaves(self, leaves, forest, self.input_size)
        i, u, o = functional.linear(leaves, self.weight_leaf, self.bias_leaf).chunk(3, 1)
        nothing = torch.zeros_like(i)
        cell, hidden = ops.lstm_gates4.default(nothing, i, u, nothing, o)
        result: tuple[Tensor, Tensor] = ops._tree_lstm.default(
            hidden, cell, self.weight, self.bias, forest.schedule
        )
        return result

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"
