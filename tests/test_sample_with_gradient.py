import itertools

import pytest
import torch
from formulas import gauss_newton as formulas
from support.accuracy import assert_matches_formula, assert_values
from support.tensors import DTYPES, case, channels_last, normal, place
from table.gauss_newton import points_between_pixels

import torchops

SIZES = [(1, 1), (1, 6), (5, 1), (2, 2), (3, 4), (19, 30)]


def check(arguments, **options):
    assert_matches_formula(
        torchops.sample_with_gradient, formulas.sample_with_gradient, arguments, **options
    )


def sweep():
    shapes = itertools.product((1, 2, 3, 4, 8, 17, 32, 130, 512), ("planar", "channels_last"))
    for number, (channels, layout) in enumerate(shapes):
        for turn, dtype in enumerate(DTYPES):
            size = (7, 9) if turn % 2 else SIZES[(number + turn) % len(SIZES)]
            yield case(channels, size, layout, dtype, kernels=turn == number // 2 % 4)


@pytest.mark.parametrize(("channels", "size", "layout", "dtype"), list(sweep()))
def test_shapes(device, channels, size, layout, dtype):
    features = normal(2, channels, *size)
    arguments = {
        "features": channels_last(features) if layout == "channels_last" else features,
        "points": points_between_pixels(2, 21 + 1500 // (channels + 3), *size, margin=1),
    }
    check(place(arguments, device, dtype, float32=["points"]))


@pytest.mark.kernels
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_pixel_centres_including_the_border(device, size):
    height, width = size
    centres = torch.cartesian_prod(torch.arange(width), torch.arange(height)).double()
    arguments = {"features": normal(1, 3, height, width), "points": centres[None]}
    # The derivative for the points jumps at a pixel centre, so it has no one right value.
    check(place(arguments, device, torch.float32), constant=["points"])


@pytest.mark.kernels
def test_invalid_points_give_zeros(device):
    outside = [-1e-3, 4.001, -1e30, 1e30, 2.0**31, 2.0**32, torch.nan, torch.inf, -torch.inf]
    points = [[1.5, 2.5]] + [[x, 1.5] for x in outside] + [[1.5, y] for y in outside]
    arguments = {"features": normal(1, 3, 5, 5), "points": torch.tensor([points])}
    arguments = place(arguments, device, torch.float32)
    values, gradient, valid = torchops.sample_with_gradient(**arguments)
    assert valid.tolist() == [[True] + [False] * (len(points) - 1)]
    assert not values[:, 1:].any()
    assert not gradient[:, 1:].any()
    check(arguments)


def test_invalid_points_give_zeros_on_features_of_nan(device):
    features = torch.full((1, 2, 3, 3), torch.nan, device=device)
    points = torch.tensor([[[-1.0, 0.0]]], device=device)
    values, gradient, _ = torchops.sample_with_gradient(features, points)
    assert not values.any()
    assert not gradient.any()


def test_no_points(device):
    check(place({"features": normal(2, 3, 4, 5), "points": normal(2, 0, 2)}, device))


def test_known_answer_on_a_ramp(device):
    ramp = 2 * torch.arange(5.0) + 30 * torch.arange(4.0)[:, None]
    points = torch.tensor([[[1.5, 2.25], [0.0, 0.0], [4.0, 3.0]]], device=device)
    values, gradient, valid = torchops.sample_with_gradient(ramp[None, None].to(device), points)
    assert_values(values, [[[70.5], [0], [98]]])
    assert_values(gradient, [[[[2, 30]]] * 3])
    assert valid.all()
