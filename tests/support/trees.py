"""Forests of chosen shapes, and checking a recursive network on one against its formula."""

import random
from functools import partial

import pytest
import torch
from formulas import trees as formulas
from table.trees import composition_parameters
from torch.func import functional_call

import torchops
from support.accuracy import assert_matches_formula
from support.tensors import normal, place

NETWORKS = ("RNTN", "RecursiveNN", "TreeLSTM")
every_network = pytest.mark.parametrize("name", NETWORKS)


def random_line(leaves, generator):
    phrases = [f"({generator.randrange(5)} w{generator.randrange(99)})" for _ in range(leaves)]
    while len(phrases) > 1:
        at = generator.randrange(len(phrases) - 1)
        phrases[at : at + 2] = [f"({generator.randrange(5)} {phrases[at]} {phrases[at + 1]})"]
    return phrases[0]


def random_lines(sizes, seed=0):
    """One tree for each number of leaves in `sizes`."""
    generator = random.Random(seed)
    return [random_line(leaves, generator) for leaves in sizes]


def random_forest(*sizes, seed=0):
    return torchops.Forest.parse(random_lines(sizes, seed))


def chain_line(leaves, side="left"):
    """A tree in which the child on `side` holds all the other inner nodes."""
    inner = leaves - 1
    if side == "left":
        return "(1 " * inner + "(2 a)" + " (3 b))" * inner
    return "(1 (3 b) " * inner + "(2 a)" + ")" * inner


def tangled_children(leaves, trees, seed=0):
    """Joins any two parentless nodes, so that the trees' numbers interleave."""
    generator, loose, children = random.Random(seed), list(range(leaves)), []
    while len(loose) > trees:
        generator.shuffle(loose)
        children.append([loose.pop(), loose.pop()])
        loose.append(leaves + len(children) - 1)
    return children


def network_parameters(name, dim):
    if name != "TreeLSTM":
        return composition_parameters(dim, with_tensor=name == "RNTN")
    return {
        "weight_leaf": normal(3 * dim, leaf_width(name, dim)) / dim**0.5,
        "bias_leaf": normal(3 * dim) / 4,
        "weight": normal(5 * dim, 2 * dim) / (2 * dim) ** 0.5,
        "bias": normal(5 * dim) / 4,
    }


def leaf_width(name, dim):
    return dim + 2 if name == "TreeLSTM" else dim


def new_network(name, dim):
    sizes = (leaf_width(name, dim), dim) if name == "TreeLSTM" else (dim,)
    return getattr(torchops, name)(*sizes)


def network_arguments(name, forest, dim, device="cpu", dtype=torch.float64):
    leaves = normal(forest.num_leaves, leaf_width(name, dim))
    return place({"leaves": leaves} | network_parameters(name, dim), device, dtype)


def as_function(name, forest, dim, device):
    """The module on `forest`, as a function of `network_arguments`."""
    with torch.device("meta"):
        module = new_network(name, dim)
    moved = forest.to(device)
    return lambda leaves, **parameters: functional_call(
        module, parameters, (leaves, moved), strict=True
    )


def node_by_node(name, forest):
    formula = formulas.tree_lstm if name == "TreeLSTM" else formulas.recursive_network
    return partial(formula, children=forest.children.tolist())


def check_network(name, forest, dim, device, dtype=torch.float64, **options):
    arguments = network_arguments(name, forest, dim, device, dtype)
    function = as_function(name, forest, dim, device)
    assert_matches_formula(function, node_by_node(name, forest), arguments, **options)
