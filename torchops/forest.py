"""A batch of binary trees."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import torchops._library  # noqa: F401 (checks the build before _C loads)
from torchops._C import Topology, parse_trees

_SCHEDULE_COLUMNS = 5
_TENSORS = ("children", "labels", "roots", "schedule", "leaf_origin")


def _tensor(data: bytearray, dtype: torch.dtype = torch.int64) -> Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).clone()


class Forest:
    """Trees whose nodes are numbered leaves first, and then children before their parents.

    Make one with `parse` or `from_children`.

    Attributes:
        children: `[num_nodes − num_leaves, 2]`, the children of each inner node.
        labels: `[num_nodes]`.
        roots: `[num_trees]`.
        leaf_origin: `[num_leaves]`, each leaf's number in the forest that it was selected from.
        schedule: the order in which the networks visit the nodes.
    """

    def __init__(
        self, topology: Topology, words: list[str], leaf_origin: Tensor | None = None
    ) -> None:
        self._topology = topology
        # A batch looks its words up only when asked, since training rarely does.
        self._source_words = words
        self._word_numbers = leaf_origin
        self.num_leaves = topology.leaves()
        self.children = _tensor(topology.children()).view(-1, 2)
        self.labels = _tensor(topology.labels())
        self.roots = _tensor(topology.roots())
        self.schedule = _tensor(topology.schedule(), torch.int32).view(-1, _SCHEDULE_COLUMNS)
        if leaf_origin is None:
            leaf_origin = torch.arange(self.num_leaves, device="cpu")
        self.leaf_origin = leaf_origin
        self.num_nodes = len(self.labels)
        self.num_trees = len(self.roots)

    @classmethod
    def parse(cls, lines: Iterable[str]) -> "Forest":
        """Reads one tree from each line that is not blank: `(3 (2 a) (4 film))`."""
        if isinstance(lines, str | bytes):
            raise TypeError("Forest.parse: expected lines as a list or a file, not one string")
        return cls(*parse_trees(list(lines)))

    @classmethod
    def from_children(cls, children: Tensor | Sequence[Sequence[int]], num_leaves: int) -> "Forest":
        """Row i of `children` belongs to node `num_leaves + i`. Labels are -1, and words empty."""
        try:
            pairs = torch.as_tensor(children)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"Forest: expected children as pairs of integers: {error}") from None
        integers = not (pairs.is_floating_point() or pairs.dtype == torch.bool)
        if pairs.numel() and not (integers and pairs.shape[1:] == (2,)):
            raise ValueError(
                f"Forest: expected children as integers of shape [inner nodes, 2], but got "
                f"{pairs.dtype} of shape {list(pairs.shape)}"
            )
        return cls(Topology(num_leaves, pairs.flatten().tolist(), [], []), [""] * num_leaves)

    @classmethod
    def concatenate(cls, forests: Iterable["Forest"]) -> "Forest":
        """All the trees, in order, on the CPU."""
        parts = list(forests)
        num_leaves = sum(part.num_leaves for part in parts)
        leaf_labels: list[int] = []
        inner_labels: list[int] = []
        children: list[int] = []
        roots: list[int] = []
        for part in parts:
            own = part.num_leaves
            shifts = (len(leaf_labels), num_leaves + len(inner_labels) - own)
            for nodes, target in (part.children.flatten(), children), (part.roots, roots):
                target += (node + shifts[node >= own] for node in nodes.tolist())
            labels = part.labels.tolist()
            leaf_labels += labels[:own]
            inner_labels += labels[own:]
        words = [word for part in parts for word in part.words]
        return cls(Topology(num_leaves, children, leaf_labels + inner_labels, roots), words)

    @property
    def words(self) -> list[str]:
        """One string for each leaf."""
        if self._word_numbers is not None:
            self._source_words = [self._source_words[i] for i in self._word_numbers.tolist()]
            self._word_numbers = None
        return self._source_words

    def select(self, trees: Tensor | Sequence[int]) -> "Forest":
        """A batch of the chosen trees, numbered anew, on the CPU."""
        chosen = trees.tolist() if isinstance(trees, Tensor) else list(trees)
        topology, leaf_origin = self._topology.select(chosen)
        return type(self)(topology, self.words, _tensor(leaf_origin))

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Forest":
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__ | {name: change(getattr(self, name)) for name in _TENSORS}
        return result

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Forest":
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Forest":
        return self._with_tensors(Tensor.pin_memory)

    def __len__(self) -> int:
        return self.num_trees

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the words of the corpus that a batch came from."""
        return self.__dict__ | {"_source_words": self.words, "_word_numbers": None}

    def __repr__(self) -> str:
        return f"Forest({self.num_trees} trees, {self.num_leaves} leaves, {self.num_nodes} nodes)"
