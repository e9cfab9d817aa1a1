"""tensor_compose and node_classify, beyond what the contract tests check."""

import math

import pytest
import torch
from formulas import trees as formulas
from support.accuracy import (
    assert_all_finite,
    assert_identical,
    assert_matches_formula,
    assert_near,
    assert_values,
)
from support.derivatives import derivatives
from support.process import run_in_own_process
from support.tensors import (
    DTYPES,
    case,
    half_dtypes,
    map_tensors,
    misaligned,
    padded_rows,
    place,
    strided,
    transposed,
)
from table.trees import classify_arguments, compose_arguments

import torchops

# Rows and width.
COMPOSE_SIZES = [(9, 7), (33, 30), (5, 64), (3, 65), (700, 1), (300, 16), (70, 33), (1031, 8)]
# Rows, width and classes.
CLASSIFY_SIZES = [
    (70, 30, 5),
    (9, 33, 2),
    (5, 300, 40),
    (3, 1, 1),
    (4099, 16, 3),
    (130, 128, 8),
    (65, 7, 9),
    (4, 1025, 300),
    (301, 54, 5),
    (129, 31, 8),
]


def sweep(sizes):
    """Each size with an option off and on. Two neighbouring sizes cover all four types."""
    return [
        case(*size, option, DTYPES[(number + 2 * option) % 4], kernels=number < 4)
        for number, size in enumerate(sizes)
        for option in (False, True)
    ]


@pytest.mark.parametrize(("rows", "dim", "with_tensor", "dtype"), sweep(COMPOSE_SIZES))
def test_compose(device, rows, dim, with_tensor, dtype):
    arguments = place(compose_arguments(rows, dim, with_tensor), device, dtype)
    assert_matches_formula(torchops.tensor_compose, formulas.tensor_compose, arguments)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("rows", "dim", "with_tensor", "dtype"),
    [
        case(130, 65, True, torch.float32),
        case(550, 40, True, torch.float64),
        case(300, 512, False, torch.float32),
        case(20, 129, True, torch.bfloat16),
        case(200, 67, True, torch.float16),
        case(200, 72, True, torch.bfloat16),
        case(14_000, 10, True, torch.float64),
    ],
)
def test_compose_of_one_large_product(rows, dim, with_tensor, dtype):
    arguments = place(compose_arguments(rows, dim, with_tensor), "cuda", dtype)
    assert_matches_formula(torchops.tensor_compose, formulas.tensor_compose, arguments)


@pytest.mark.cuda
@pytest.mark.kernels
@half_dtypes
@pytest.mark.parametrize(
    ("rows", "dim", "layout"),
    [
        (1, 1, torch.clone),
        (129, 8, strided),
        (31, 17, misaligned),
        (1000, 37, transposed),
        (40_000, 5, torch.clone),
        (33, 128, torch.clone),
    ],
)
def test_16_bit_compose_without_gradients_rounds_once(dtype, rows, dim, layout):
    arguments = place(compose_arguments(rows, dim), "cuda", dtype, ["bias"] * (dim % 2))
    arguments["left"][-1, 0] = torch.nan
    actual = torchops.tensor_compose(**map_tensors(layout, arguments))
    assert actual.dtype == dtype
    assert_near(actual, formulas.tensor_compose(**place(arguments, "cuda")))


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [(130, 65, True), (130, 30, True), (300, 512, False)], ids=str)
def test_compose_ignores_the_tf32_switch(monkeypatch, sizes):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    arguments = place(compose_arguments(*sizes), "cuda", torch.float32)
    assert_matches_formula(torchops.tensor_compose, formulas.tensor_compose, arguments)


@pytest.mark.parametrize("with_tensor", [False, True])
def test_compose_without_bias(device, with_tensor):
    arguments = place(compose_arguments(5, 6, with_tensor) | {"bias": None}, device)
    assert_matches_formula(torchops.tensor_compose, formulas.tensor_compose, arguments)


def test_compose_known_answer(device):
    left, right, weight = ([[0.5]], [[-1.0]], [[0.3, 0.1]])
    tensor, bias = [[[1.0, 2.0], [-0.5, 0.25]]], [0.1]
    arguments = (torch.tensor(x, device=device) for x in (left, right, tensor, weight, bias))
    quadratic, linear = 0.25 - 1 + 0.25 + 0.25, 0.15 - 0.1
    assert_values(torchops.tensor_compose(*arguments), [[math.tanh(quadratic + linear + 0.1)]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [3, 66])
def test_compose_with_transposed_slices(device, dim, dtype):
    arguments = place(compose_arguments(9, dim), device, dtype)
    arguments["tensor"] = arguments["tensor"].mT
    assert_matches_formula(torchops.tensor_compose, formulas.tensor_compose, arguments)


def test_an_antisymmetric_tensor_has_no_effect(device):
    arguments = place(compose_arguments(4, 5), device)
    actual = torchops.tensor_compose(**arguments | {"tensor": (t := arguments["tensor"]) - t.mT})
    assert_near(actual, torchops.tensor_compose(**arguments | {"tensor": None}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, torch.nan) for name in ("left", "right", "tensor", "weight", "bias")),
        *((name, -torch.inf) for name in ("tensor", "weight", "bias")),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_non_finite_value_reaches_only_its_own_row_or_column(device, name, value, dtype):
    arguments = compose_arguments(4, 5)
    arguments[name].view(-1)[2] = value
    actual = torchops.tensor_compose(**place(arguments, device, dtype))
    assert_near(actual, formulas.tensor_compose(**arguments))


@pytest.mark.parametrize(
    ("rows", "dim", "classes", "distributions", "dtype"), sweep(CLASSIFY_SIZES)
)
def test_classify(device, rows, dim, classes, distributions, dtype):
    arguments = place(classify_arguments(rows, dim, classes, distributions), device, dtype)
    assert_matches_formula(torchops.node_classify, formulas.node_classify, arguments)


@pytest.mark.parametrize("distributions", [False, True])
@pytest.mark.parametrize("rows", [15, 16, 17, 47, 4099])
def test_classify_around_whole_vectors_of_nodes(rows, distributions):
    arguments = place(classify_arguments(rows, 3, 5, distributions), "cpu", torch.float32)
    assert_matches_formula(torchops.node_classify, formulas.node_classify, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("sizes", [(1100, 7, 5), (3, 100, 70)], ids=str)
def test_classify_transposed_states(device, sizes, dtype):
    arguments = place(classify_arguments(*sizes), device, dtype)
    arguments["states"] = transposed(arguments["states"])
    assert_matches_formula(torchops.node_classify, formulas.node_classify, arguments)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_classify_many_states_with_gaps(dtype):
    arguments = place(classify_arguments(5000, 68), "cuda", dtype)
    arguments["states"] = padded_rows(arguments["states"])
    assert_matches_formula(torchops.node_classify, formulas.node_classify, arguments)


@pytest.mark.kernels
def test_classify_without_target_or_bias(device):
    def probabilities(function):
        return lambda states, weight: function(states, weight)[0]

    sample = place(classify_arguments(7, 9), device)
    arguments = {name: sample[name] for name in ("states", "weight")}
    assert torchops.node_classify(**arguments)[1] is None
    pair = map(probabilities, (torchops.node_classify, formulas.node_classify))
    assert_matches_formula(*pair, arguments)


def test_a_negative_target_is_ignored(device):
    arguments = classify_arguments(3, 4) | {"target": torch.tensor([-1, -100, -(2**40)])}
    results = derivatives(lambda **x: torchops.node_classify(**x)[1], place(arguments, device))
    for value in results.values():
        assert_identical(value, torch.zeros_like(value))


@pytest.mark.parametrize("target", [[1, 1], [[0.0, 1.0], [0.0, 1.0]]], ids=["index", "one-hot"])
def test_huge_logits_give_an_exact_loss(device, target):
    arguments = {"states": [[1e4], [-1e4]], "weight": [[1.0], [-1.0]], "target": target}
    arguments = {name: torch.tensor(value, device=device) for name, value in arguments.items()}
    results = derivatives(torchops.node_classify, arguments)
    assert_values(results["output 0"], [[1, 0], [0, 1]])
    assert_values(results["output 1"], [2e4, 0])
    assert_all_finite(results)


def classify_with_target(index, device):
    arguments = classify_arguments(2, 3) | {"target": torch.tensor([0, index])}
    return torchops.node_classify(**place(arguments, device))[1].tolist()


@pytest.mark.parametrize("index", [5, 2**32 + 1])
def test_a_target_past_the_classes_is_refused(index):
    with pytest.raises(IndexError, match=rf"node_classify.*target.*\b{index}\b"):
        classify_with_target(index, "cpu")


@pytest.mark.cuda
def test_a_target_past_the_classes_trips_an_assertion_on_the_gpu():
    assert "device-side assert" in run_in_own_process(classify_with_target, 5, "cuda").stderr
