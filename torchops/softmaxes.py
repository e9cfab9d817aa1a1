"""Softmaxes over equal groups, and over the sibling groups of a tree."""

from torch import Tensor, nn

from torchops._library import ops
from torchops.word_tree import WordTree


def softmax(x: Tensor, dim: int, groups: int = 1, temperature: float = 1.0) -> Tensor:
    """A softmax of `x / temperature` over each of `groups` equal runs of `dim`."""
    result: Tensor = ops.softmax.default(x, dim, groups, temperature)
    return result


def tree_softmax(
    x: Tensor, tree: WordTree, dim: int, temperature: float = 1.0, log: bool = False
) -> Tensor:
    """A softmax over each sibling group along `dim`: conditional probabilities, or their logs."""
    if -x.dim() <= dim < x.dim() and x.shape[dim] != len(tree):
        raise ValueError(
            f"tree_softmax: expected x of the tree's length, {len(tree)}, along dim {dim}, but "
            f"got {list(x.shape)}"
        )
    result: Tensor = ops.tree_softmax.default(x, tree.bounds.to(x.device), dim, temperature, log)
    return result


class Softmax(nn.Module):
    """`softmax` as a module."""

    def __init__(self, dim: int, groups: int = 1, temperature: float = 1.0) -> None:
        super().__init__()
        self.dim = dim
        self.groups = groups
        self.temperature = temperature

    def forward(self, x: Tensor) -> Tensor:
        return softmax(x, self.dim, self.groups, self.temperature)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, groups={self.groups}, temperature={self.temperature}"


class TreeSoftmax(nn.Module):
    """`tree_softmax` as a module, which moves its tree along with it."""

    def __init__(
        self, tree: WordTree, dim: int, temperature: float = 1.0, log: bool = False
    ) -> None:
        super().__init__()
        self.tree = tree
        self.dim = dim
        self.temperature = temperature
        self.log = log

    def forward(self, x: Tensor) -> Tensor:
        return tree_softmax(x, self.tree, self.dim, self.temperature, self.log)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, temperature={self.temperature}, log={self.log}"
