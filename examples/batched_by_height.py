"""The recursive networks in plain PyTorch, computing all nodes of one height at a time.

These are what the benchmarks and sentiment.py time torchops against. They use the parameters of a
torchops module, and none of its kernels.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchops


@dataclass(frozen=True)
class Levels:
    """A forest with its nodes sorted by height, so that each level appends a block of rows."""

    # For each height from 1, the rows of its nodes' children: left, right, left, right...
    children: tuple[Tensor, ...]
    # The row of each of the forest's nodes.
    rows: Tensor


def sort_by_height(forest: torchops.Forest, device: torch.device) -> Levels:
    """`forest` is on the CPU. The result reaches `device` in one copy."""
    heights = [0] * forest.num_leaves
    for left, right in forest.children.tolist():
        heights.append(1 + max(heights[left], heights[right]))
    ascending, nodes = torch.tensor(heights, device="cpu").sort(stable=True)
    rows = nodes.argsort()
    children = rows[forest.children[nodes[forest.num_leaves :] - forest.num_leaves]]
    indices = torch.cat([children.flatten(), rows]).to(device, non_blocking=True)
    *levels, rows = indices.split([*(2 * ascending.bincount()[1:]).tolist(), len(rows)])
    return Levels(tuple(levels), rows)


def compose(pairs: Tensor, tensor: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    """The parents of `[N, 2d]` pairs of children."""
    if tensor is None:
        return F.linear(pairs, weight, bias).tanh()
    # xᵀ·T·x + W·x is (T·x + W)·x, in which the weight rides along as the first product's bias.
    matrices = F.linear(pairs, tensor.flatten(0, 1), weight.flatten()).view(-1, *weight.shape)
    return torch.baddbmm(bias[None], pairs[:, None], matrices.mT).squeeze(1).tanh()


def _recursive(network: nn.Module, leaves: Tensor, levels: Levels) -> Tensor:
    states, tensor = leaves, getattr(network, "tensor", None)
    for children in levels.children:
        pairs = states.index_select(0, children).view(-1, 2 * leaves.shape[1])
        states = torch.cat([states, compose(pairs, tensor, network.weight, network.bias)])
    return states.index_select(0, levels.rows)


def _tree_lstm(network: nn.Module, leaves: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
    i, u, o = F.linear(leaves, network.weight_leaf, network.bias_leaf).chunk(3, 1)
    cells = i.sigmoid() * u.tanh()
    hiddens, width = o.sigmoid() * cells.tanh(), cells.shape[1]
    for children in levels.children:
        pairs = hiddens.index_select(0, children).view(-1, 2 * width)
        kept, u, o = F.linear(pairs, network.weight, network.bias).split(
            [3 * width, width, width], 1
        )
        i, forget_left, forget_right = kept.sigmoid().chunk(3, 1)
        left, right = cells.index_select(0, children).view(-1, 2 * width).chunk(2, 1)
        cell = (i * u.tanh()).addcmul(forget_left, left).addcmul(forget_right, right)
        hiddens = torch.cat([hiddens, o.sigmoid() * cell.tanh()])
        cells = torch.cat([cells, cell])
    return hiddens.index_select(0, levels.rows), cells.index_select(0, levels.rows)


def run_by_height(
    network: nn.Module, leaves: Tensor, levels: Levels
) -> Tensor | tuple[Tensor, Tensor]:
    """What `network(leaves, forest)` returns, for an RNTN, a RecursiveNN or a TreeLSTM."""
    run = _tree_lstm if hasattr(network, "weight_leaf") else _recursive
    return run(network, leaves, levels)
