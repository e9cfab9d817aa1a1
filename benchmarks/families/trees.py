"""Cases for the recursive networks, tensor_compose and node_classify.

A forest's shape changes with every batch, so no peer is compiled. For the same reason a network's
time as a graph is only a bound on the peer: it repeats one fixed batch.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchops
from benchmarks.case import BF16, F32, FAST_SECOND_ORDER, Case, Peer, Scale, gain, label, leaf
from benchmarks.results import FORWARD, SECOND_ORDER, WITH_BACKWARD
from examples.batched_by_height import Levels, compose, run_by_height, sort_by_height
from examples.made_trees import make_trees

CLASSES = 5
NODES_PER_TREE = 37
SEED = 3  # gives that mean even in the smallest batch


def fused(network: nn.Module, leaves: Tensor, forest: torchops.Forest, _: Levels) -> Any:
    return network(leaves, forest)


def by_height(network: nn.Module, leaves: Tensor, _: torchops.Forest, levels: Levels) -> Any:
    return run_by_height(network, leaves, levels)


def network(
    scale: Scale, operator: str, trees: int, dim: int, factor: float, replayed: bool = False
) -> Case:
    """`factor` is the gain asked of a GPU: in eager time, or with both sides `replayed`."""
    each = NODES_PER_TREE * (dim // 4 if operator == "RNTN" else 4)
    fitted_trees, fitted_dim = scale.fit(trees, dim, each=each)

    def inputs() -> tuple[nn.Module, Tensor, torchops.Forest, Levels]:
        sizes = [fitted_dim] * (2 if operator == "TreeLSTM" else 1)
        module = getattr(torchops, operator)(*sizes)
        with torch.device("cpu"):
            forest = torchops.Forest.parse(make_trees(fitted_trees, SEED))
        leaves = leaf(forest.num_leaves, fitted_dim)
        return module, leaves, forest.to(leaves.device), sort_by_height(forest, leaves.device)

    shrunk = "" if fitted_trees == trees else f"of {trees}"
    return Case(
        operator,
        label((fitted_trees, fitted_dim), F32, shrunk, replayed=replayed),
        inputs,
        fused,
        [Peer("by height", by_height, compiled=False)],
        gain(factor, WITH_BACKWARD, over="eager"),
        gain(2, WITH_BACKWARD, over="eager"),
        (FORWARD, WITH_BACKWARD, SECOND_ORDER),
        host_bound=not replayed,
    )


def plain_compose(
    left: Tensor, right: Tensor, tensor: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    return compose(torch.cat([left, right], 1), tensor, weight, bias)


def tensor_compose(scale: Scale, rows: int, dim: int, dtype: torch.dtype) -> Case:
    (rows,) = scale.fit(rows, each=dim * dim // 4)

    def inputs() -> list[Tensor]:
        parameters = torchops.RNTN(dim, dtype=dtype)
        children = [leaf(rows, dim, dtype=dtype) for _ in range(2)]
        return [*children, parameters.tensor, parameters.weight, parameters.bias]

    return Case(
        "tensor_compose",
        label((rows, dim), dtype),
        inputs,
        torchops.tensor_compose,
        [Peer("plain", plain_compose, compiled=False)],
        gpu_targets=FAST_SECOND_ORDER,  # bound by arithmetic, so the floor says nothing
    )


def plain_classify(
    states: Tensor, weight: Tensor, bias: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    logarithms = F.linear(states, weight, bias).log_softmax(1)
    return logarithms.exp(), F.nll_loss(logarithms, target, reduction="none")


def node_classify(scale: Scale, rows: int, dim: int, dtype: torch.dtype) -> Case:
    (rows,) = scale.fit(rows, each=dim)

    def inputs() -> list[Tensor]:
        layer, target = nn.Linear(dim, CLASSES, dtype=dtype), torch.randint(CLASSES, (rows,))
        return [leaf(rows, dim, dtype=dtype), layer.weight, layer.bias, target]

    return Case(
        "node_classify",
        label((rows, dim), dtype),
        inputs,
        torchops.node_classify,
        [Peer("plain", plain_classify, compiled=False)],
    )


def cases(scale: Scale) -> Iterator[Case]:
    for trees, dim in (27, 30), (256, 30), (1024, 30), (256, 16), (256, 64):
        yield network(scale, "RNTN", trees, dim, 4, replayed=True)
    yield network(scale, "RNTN", 27, 30, 20)
    yield network(scale, "RNTN", 1024, 30, 20)
    yield network(scale, "RNTN", 256, 64, 20)
    yield network(scale, "RNTN", 256, 128, 2)
    yield network(scale, "RecursiveNN", 256, 300, 2)
    yield network(scale, "TreeLSTM", 256, 300, 2)
    yield tensor_compose(scale, 16384, 30, F32)
    yield node_classify(scale, 318582, 30, F32)
    yield node_classify(scale, 318582, 128, BF16)
