import math

import pytest
import torch
from formulas import gauss_newton as formulas
from support.accuracy import assert_identical, assert_matches_formula, assert_values
from support.tensors import case, every_dtype, normal, place

import torchops


def twists_with_angle(angle, count=8):
    axes = torch.nn.functional.normalize(normal(count, 3), dim=1)
    return torch.cat([normal(count, 3), axes * angle], 1)


@every_dtype
@pytest.mark.parametrize("shape", [case(()), case((0,)), case((2, 3)), case((301,), kernels=True)])
def test_shapes(device, dtype, shape):
    arguments = place({"twist": normal(*shape, 6)}, device, dtype)
    assert_matches_formula(torchops.se3_exp, formulas.se3_exp, arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_three_derivatives_at_every_angle(device, dtype):
    """Densely enough to land beside any switch from a series to the closed form."""
    angles = [0.0, 1e-30, 1e-20, 1e-10, math.pi, 2 * math.pi]
    angles += torch.logspace(-6, 0.8, 70).tolist()
    twist = torch.cat([twists_with_angle(angle, 2) for angle in angles])
    arguments = place({"twist": twist}, device, dtype)
    assert_matches_formula(torchops.se3_exp, formulas.se3_exp, arguments, order=3)


def test_zero_gives_the_identity(device):
    assert_identical(torchops.se3_exp(torch.zeros(6, device=device)), torch.eye(4))


def test_known_answer_for_a_quarter_turn(device):
    twist = torch.tensor([math.pi / 2, 0, 5, 0, 0, math.pi / 2], device=device)
    expected = [[0, -1, 0, 1], [1, 0, 0, 1], [0, 0, 1, 5], [0, 0, 0, 1]]
    assert_values(torchops.se3_exp(twist), expected)


def test_a_huge_angle_still_gives_a_rotation(device):
    rotation = torchops.se3_exp(twists_with_angle(1e4).to(device))[:, :3, :3].cpu()
    torch.testing.assert_close(rotation @ rotation.mT, torch.eye(3).double().expand(8, 3, 3))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_entry_spoils_only_its_own_pose(device, value):
    twist = normal(7, 6)
    twist.diagonal().fill_(value)
    finite = torchops.se3_exp(twist.to(device)).isfinite().flatten(1).all(1)
    assert finite.tolist() == [False] * 6 + [True]
