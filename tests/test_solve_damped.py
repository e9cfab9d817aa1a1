import itertools

import pytest
import torch
from formulas import gauss_newton as formulas
from support.accuracy import assert_matches_formula, assert_near, assert_values
from support.derivatives import derivatives
from support.tensors import DTYPES, case, map_tensors, normal, place, uniform
from table.gauss_newton import solvable_matrices, solve_sample

import torchops

SIZES = (1, 2, 3, 6, 7, 8, 9, 16, 17, 32, 33, 38, 64, 134, 192, 193)
DAMPINGS = ("number", "scalar", "problem", "parameter")


def sweep():
    for (number, size), turn in itertools.product(enumerate(SIZES), range(4)):
        sides = [(), (1,), (3,), (), (11,)][(number + turn) % 5]
        small = turn == number % 4 and size in (1, 6, 9, 33, 134, 192)
        yield case(size, sides, DAMPINGS[(number + turn) % 4], DTYPES[turn], kernels=small)


@pytest.mark.kernels
@pytest.mark.parametrize("size", [5, 33, 63, 64])
def test_many_problems_whose_pivots_are_small(device, size):
    left, right = solvable_matrices(100, size) / 1000, normal(100, size)
    step, ok = torchops.solve_damped(left.to(device), right.to(device), 0.0)
    assert ok.all()
    assert_near(step, torch.linalg.solve((left + left.mT) / 2, right))


@pytest.mark.parametrize(("size", "sides", "damping", "dtype"), list(sweep()))
def test_shapes(device, size, sides, damping, dtype):
    batch = 2 + 200 // size**2
    dampings = [0.25, uniform(), uniform(batch), uniform(batch, size)]
    arguments = {
        "left": solvable_matrices(batch, size),
        "right": normal(batch, size, *sides),
        "damping": dampings[DAMPINGS.index(damping)],
    }
    arguments = place(arguments, device, dtype, float32=["damping"])
    assert_matches_formula(torchops.solve_damped, formulas.solve_damped, arguments)


def test_known_answer(device):
    left = torch.tensor([[[2.0, 0.0], [0.0, 4.0]], [[1.0, 1.0], [1.0, 1.0]]], device=device)
    step, ok = torchops.solve_damped(left, torch.tensor([[2.0, 4.0]] * 2, device=device))
    assert_values(step, [[1, 1], [0, 0]])
    assert ok.tolist() == [True, False]


def test_damping_has_a_floor_under_a_vanishing_diagonal(device):
    arguments = {
        "left": torch.tensor([[0.0, 1e-8, 2.0]]).diag_embed(),
        "right": normal(1, 3) * 1e-6,
        "damping": uniform(1),
    }
    assert_matches_formula(torchops.solve_damped, formulas.solve_damped, place(arguments, device))


FAULTS = {
    "zero": ("left", lambda left: left.zero_()),
    "singular": ("left", lambda left: left.fill_(1)),
    "negative": ("left", lambda left: left[-1, -1].fill_(-5)),
    "nan_above_the_diagonal": ("left", lambda left: left[0, -1].fill_(torch.nan)),
    "infinite_diagonal": ("left", lambda left: left[-1, -1].fill_(torch.inf)),
    "nan_right": ("right", lambda right: right[-1, -1].fill_(torch.nan)),
    "infinite_right": ("right", lambda right: right[0, 0].fill_(torch.inf)),
    "nan_damping": ("damping", lambda damping: damping[-1].fill_(torch.nan)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("size", [case(6, kernels=True), 38, 193])
def test_a_bad_problem_gets_zeros_and_leaves_the_others_untouched(device, fault, size):
    def run(arguments):
        return derivatives(
            torchops.solve_damped, place(arguments, device), probe=lambda x, seed: x.cos()
        )

    arguments = solve_sample(3, size)
    arguments["damping"][1] = 0
    name, spoil = FAULTS[fault]
    spoil(arguments[name][1])
    without = run(map_tensors(lambda tensor: tensor[::2], arguments))
    assert without["output 1"].all()
    for name, value in run(arguments).items():
        assert not value[1].any(), name
        assert_near(value[::2], without[name], name)


def test_rank_deficient_float32_systems_are_refused(device):
    # Small whole numbers keep the products exact, so the rank is truly five.
    root = torch.randint(-4, 5, (200, 6, 5)).float()
    left = (root @ root.mT).to(device)
    step, ok = torchops.solve_damped(left, torch.ones(200, 6, device=device))
    assert not ok.any()
    assert not step.any()
    assert torchops.solve_damped(left, torch.ones(200, 6, device=device), 1e-3)[1].all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_pivot_threshold_follows_the_type_and_not_the_scale(device, dtype):
    eps = torch.finfo(dtype).eps
    left = torch.tensor([[[1, 1], [1, 1 + pivot]] for pivot in (eps, 8 * eps)], dtype=dtype)
    for scale in (2.0**-40, 1.0, 2.0**40):
        _, ok = torchops.solve_damped((left * scale).to(device), left[:, 0].to(device))
        assert ok.tolist() == [False, True]
