"""RNTN, RecursiveNN and TreeLSTM agree with a recursion that takes one node at a time."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from formulas import trees as formulas
from support.accuracy import assert_matches_formula, assert_near
from support.derivatives import derivatives, random_probe
from support.hardware import portable_kernels
from support.tensors import DTYPES, case, every_dtype, map_tensors, misaligned, strided, transposed
from support.trees import (
    NETWORKS,
    as_function,
    chain_line,
    check_network,
    every_network,
    network_arguments,
    node_by_node,
    random_forest,
    random_lines,
    tangled_children,
)

from examples.batched_by_height import run_by_height, sort_by_height
from torchops import Forest

DIMS = (1, 2, 3, 7, 8, 15, 16, 17, 30, 31, 32, 33, 47, 48, 63, 64)
KERNEL_DIMS = (3, 16, 30, 33, 64)
SHAPES = {
    "random": lambda: random_forest(9, 1, 2, 14, 1, 5),
    "one leaf": lambda: random_forest(1),
    "only leaves": lambda: random_forest(1, 1, 1),
    "one pair": lambda: random_forest(2),
    "chains": lambda: Forest.parse([chain_line(9, "left"), chain_line(6, "right")]),
    "tangled": lambda: Forest.from_children(tangled_children(24, 3), 24),
}


@every_network
@every_dtype
def test_a_random_forest_in_every_type(device, name, dtype):
    check_network(name, random_forest(7, 1, 12, 2, seed=1), 10, device, dtype)


@every_network
@pytest.mark.parametrize("shape", [case(shape, kernels=True) for shape in SHAPES])
def test_shapes_of_trees(device, name, shape):
    check_network(name, SHAPES[shape](), 5, device)


@pytest.mark.parametrize(
    ("name", "dim", "dtype"),
    [
        case(name, dim, DTYPES[(row + column) % 4], kernels=dim in KERNEL_DIMS)
        for row, name in enumerate(NETWORKS)
        for column, dim in enumerate(DIMS)
    ],
)
def test_two_gradients_at_odd_and_even_widths(device, name, dim, dtype):
    check_network(name, random_forest(4, 1, 3, seed=dim), dim, device, dtype)


@every_network
def test_values_at_every_width_up_to_64(device, name):
    for dim in range(1, 65):
        check_network(name, random_forest(3, 2, seed=dim), dim, device, torch.float32, order=0)


@pytest.mark.parametrize(
    ("name", "dim", "dtype"),
    [
        case("RNTN", 65, torch.float16, kernels=True),
        case("RNTN", 128, torch.float32),
        case("RecursiveNN", 128, torch.bfloat16),
        case("RecursiveNN", 300, torch.float32, kernels=True),
        case("RecursiveNN", 301, torch.float64),
        case("TreeLSTM", 128, torch.float64),
        case("TreeLSTM", 300, torch.float32, kernels=True),
        case("TreeLSTM", 301, torch.float16),
    ],
)
def test_wide_states(device, name, dim, dtype):
    forest = random_forest(3, 1) if name == "RNTN" else random_forest(4, 1, 3)
    check_network(name, forest, dim, device, dtype)


@every_network
@pytest.mark.parametrize(("side", "leaves", "order"), [("left", 600, 1), ("right", 150, 2)])
def test_long_chains(device, name, side, leaves, order):
    check_network(name, Forest.parse([chain_line(leaves, side)]), 4, device, order=order)


def test_a_chain_of_a_million_nodes(device):
    """Too long to recurse over, so each node is checked against its own children."""
    forest = Forest.parse([chain_line(500_001)])
    arguments = network_arguments("RNTN", forest, 2, device)
    results = derivatives(as_function("RNTN", forest, 2, device), arguments, order=1)
    states, leaves = results["output 0"], arguments.pop("leaves")
    children = forest.children.T.to(device)
    parents, pull_back = torch.func.vjp(
        partial(formulas.tensor_compose, **arguments), *states[children]
    )
    assert_near(states, torch.cat([leaves, parents]))

    # The root has no parent, so the gradient of its leaf depends on nothing further down.
    probe = random_probe(states, 100)
    expected = probe[len(leaves) - 1] + pull_back(probe[len(leaves) :])[1][-1]
    assert_near(results["gradient 1 for leaves"][-1], expected)
    assert all(value.isfinite().all() for value in results.values())


def by_height(forest):
    """A reference for forests that are too large to take one node at a time."""
    levels = sort_by_height(forest, "cpu")
    return lambda leaves, **parameters: run_by_height(SimpleNamespace(**parameters), leaves, levels)


@every_network
def test_the_model_batched_by_height_is_the_same_network(name):
    forest = SHAPES["tangled"]()
    arguments = network_arguments(name, forest, 5)
    assert_matches_formula(by_height(forest), node_by_node(name, forest), arguments)


@every_network
@pytest.mark.parametrize(
    ("sizes", "dim"),
    [
        pytest.param([1 + 7 * tree % 11 for tree in range(300)], 6, marks=pytest.mark.kernels),
        ([1 + 7 * tree % 40 for tree in range(27)], 30),
        ([3000, 2, 1], 9),
        ([2] * 70_000, 1),
    ],
    ids=["many trees", "a batch", "one bushy tree", "70,000 trees"],
)
def test_forests_that_fill_the_device(device, name, sizes, dim):
    forest = Forest.parse(random_lines(sizes))
    arguments = network_arguments(name, forest, dim, device, torch.float32)
    assert_matches_formula(as_function(name, forest, dim, device), by_height(forest), arguments)


@pytest.mark.kernels
@every_network
def test_each_input_differentiated_alone(device, name):
    forest = random_forest(4, 1, 2)
    names = network_arguments(name, forest, 6).keys()
    for wanted in names:
        check_network(name, forest, 6, device, torch.float32, constant=names - {wanted})


@pytest.mark.parametrize("position", [0, 1], ids=["hidden", "cell"])
def test_each_lstm_output_differentiated_alone(device, position):
    def one_output(function):
        return lambda **arguments: function(**arguments)[position]

    forest = random_forest(4, 1, 2)
    pair = as_function("TreeLSTM", forest, 6, device), node_by_node("TreeLSTM", forest)
    assert_matches_formula(*map(one_output, pair), network_arguments("TreeLSTM", forest, 6, device))


@every_network
def test_third_order(device, name):
    check_network(name, random_forest(4, 1, 2), 3, device, order=3)


@every_network
@pytest.mark.parametrize("layout", [strided, transposed, misaligned])
def test_any_strides(device, name, layout):
    forest = random_forest(4, 1, 2)
    assert_matches_formula(
        as_function(name, forest, 8, device),
        node_by_node(name, forest),
        map_tensors(layout, network_arguments(name, forest, 8, device, torch.float32)),
        probe=lambda like, seed: layout(random_probe(like, seed)),
    )


@every_network
def test_a_nan_reaches_its_ancestors_only(device, name):
    forest = random_forest(5, 6, 4)
    arguments = network_arguments(name, forest, 5, device, torch.float32)
    arguments["leaves"][7, 1] = torch.nan
    function = as_function(name, forest, 5, device)
    assert_matches_formula(function, node_by_node(name, forest), arguments, order=0)


@pytest.mark.cuda
@every_network
@pytest.mark.parametrize("dim", [30, 64])
def test_portable_gpu_kernels(name, dim):
    with portable_kernels():
        check_network(name, random_forest(4, 1, 3), dim, "cuda", torch.float32)
