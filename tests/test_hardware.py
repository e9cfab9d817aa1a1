"""The kernels that other GPUs and CPUs would run agree with the formulas too."""

import itertools

import pytest
import torch
from support.accuracy import assert_matches_formula
from support.hardware import check_under_instruction_set, older_instruction_sets, portable_kernels
from support.tensors import DTYPES, normal, padded_rows, place
from support.trees import NETWORKS, check_network, random_forest
from table import FAMILIES, OPERATORS, darknet, gauss_newton, lstm, trees

import torchops

ENTRIES = {operator.name: operator for operator in OPERATORS}
# Sizes at which a kernel wants more shared memory than the smallest supported GPU has.
HUNGRY = {
    "solve_damped": lambda: gauss_newton.solve_sample(2, 134),
    "equation_construction": lambda: (
        gauss_newton.equation_sample(2, 70) | {"jacobian": normal(2, 70, 2, 262)}
    ),
    "sparse_relu": lambda: lstm.sparse_relu_arguments((2,), 32_768),
    "layer_norm_lstm_gates": lambda: lstm.layer_norm_arguments((2,), 4096),
    "tensor_compose": lambda: trees.compose_arguments(9, 64),
    "batch_norm_act": lambda: darknet.batch_norm_arguments(6, 2, 76, 76),
    "softmax": lambda: {"x": 4 * normal(2, 32_768), "dim": 1},
}


def check(operator, arguments):
    assert_matches_formula(
        operator.function, operator.formula, arguments, constant=operator.constant
    )


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_portable_gpu_kernels(family):
    with portable_kernels():
        for operator in FAMILIES[family].OPERATORS:
            check(operator, operator.arguments("cuda", torch.bfloat16, batch=3, size=16))


@pytest.mark.cuda
@pytest.mark.parametrize("name", HUNGRY)
def test_portable_gpu_kernels_with_little_shared_memory(name):
    with portable_kernels():
        check(ENTRIES[name], place(HUNGRY[name](), "cuda", torch.float32))


def check_every_family():
    for family in FAMILIES.values():
        for operator in family.OPERATORS[:2]:
            for dtype in torch.float32, torch.float16, torch.bfloat16:
                check(operator, operator.arguments("cpu", dtype, size=37))
    for dtype, width in itertools.product(DTYPES, (3, 7, 15, 24, 700)):
        x, scale = padded_rows(normal(2, 9, 11, width).to(dtype)), normal(9).to(dtype)
        check(ENTRIES["scale_add"], {"x": x, "alpha": 2.0, "beta": 1.0})
        check(ENTRIES["channel_affine"], {"x": x, "scale": scale, "activation": "swish"})
        assert torch.equal(torchops.max_pool2d(x, 3, 2), torch.max_pool2d(x, 3, 2))
    frames = place(gauss_newton.frames_sample(2, 37, 5, 4), "cpu", torch.float32)
    check(ENTRIES["alignment_equations"], frames)
    check(ENTRIES["lstm_layer"], ENTRIES["lstm_layer"].arguments("cpu", torch.float32, size=37))
    for name in NETWORKS:
        check_network(name, random_forest(4, 1, 3), 19, "cpu", torch.float32)


@older_instruction_sets
def test_older_cpu_instruction_sets(capability):
    check_under_instruction_set(capability, check_every_family)
