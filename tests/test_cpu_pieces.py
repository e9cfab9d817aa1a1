"""The CPU's loops end in a piece that overlaps the one before. These sizes put that seam, and the
cuts between runs and tasks, in every place."""

import random

import pytest
import torch
from formulas import darknet as darknet_formulas
from formulas import gauss_newton as gauss_newton_formulas
from formulas import lstm as lstm_formulas
from support.accuracy import assert_identical, assert_matches_formula
from support.derivatives import derivatives
from support.hardware import check_under_instruction_set, older_instruction_sets
from support.layers import LAYOUTS, check_laid_out
from support.procedures import assert_same_effect
from support.tensors import (
    DTYPES,
    HALF_DTYPES,
    every_dtype,
    map_tensors,
    normal,
    padded_rows,
    place,
    strided,
    turned,
)
from table import darknet, lstm, trees

import torchops

CPU = torch.device("cpu")
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 47)


def check_planes(draw, dtype):
    # Runs and tasks end a little before, at and after the edge of a plane.
    area = draw.choice([16, 31, 32, 128, 1024, 2048, 4096, 32768]) + draw.randint(0, 17)
    shape = draw.randint(1, 3), max(draw.choice([600, 9000, 40_000]) // area, 2), 1, area
    activation = {"activation": draw.choice(["linear", "leaky", "swish", "gelu"])}
    for name, arguments in [
        ("batch_norm_act", darknet.batch_norm_arguments(*shape, training=draw.random() < 0.5)),
        ("channel_affine", darknet.affine_arguments(*shape)),
        ("scale_channels", darknet.gated_arguments(False, *shape)),
    ]:
        check_laid_out(name, arguments | activation, CPU, "planar", dtype)


def check_pixel_gates(draw, dtype):
    shape = 2, draw.choice([16, 17, 63, 290, 4100]), 3, 7
    check_laid_out("scale_channels", darknet.gated_arguments(True, *shape), CPU, "last", dtype)


def check_planes_of_gates(draw, dtype):
    arguments = place(lstm.conv_arguments(2, 5, 1, draw.randint(103, 900)), CPU, dtype)
    assert_matches_formula(torchops.conv_lstm_gates, lstm_formulas.conv_lstm_gates, arguments)


def check_constant_gradients(draw, dtype):
    """The gradient of a sum is one value, expanded."""
    shape = 2, draw.choice([1, 3, 40]), draw.choice([1, 9]), draw.choice([*WIDTHS, 1000])
    lay_out = draw.choice([*LAYOUTS.values(), padded_rows])
    for name, arguments in [
        ("sam", {"x": normal(*shape), "gate": normal(*shape), "activation": "swish"}),
        ("l2_error", {"prediction": normal(*shape), "truth": normal(*shape)}),
        ("channel_affine", darknet.affine_arguments(*shape) | {"activation": "linear"}),
        ("scale_channels", darknet.gated_arguments(False, *shape)),
    ]:
        assert_matches_formula(
            getattr(torchops, name),
            getattr(darknet_formulas, name),
            map_tensors(lay_out, place(arguments, CPU, dtype)),
            probe=lambda like, seed: like.new_tensor(0.5 + seed % 3 / 4).expand_as(like),
        )


def check_blocks(draw, dtype):
    for layout in LAYOUTS:
        stride, channels, width = draw.randint(1, 6), draw.choice(WIDTHS), draw.choice(WIDTHS)
        if draw.random() < 0.3:
            channels, width = (300, 2) if layout == "last" else (2, 300)
        coarse, fine = (
            normal(2, channels, 3, width),
            normal(2, channels, 3 * stride, width * stride),
        )
        scale = draw.choice([1.0, -0.75])
        for name, arguments in [
            ("upsample", {"x": coarse, "stride": stride, "scale": scale}),
            ("upsample", {"x": fine, "stride": -stride, "scale": scale}),
            ("reorg3d", {"x": fine, "stride": stride}),
        ]:
            check_laid_out(name, arguments, CPU, layout, dtype)


def check_softmaxes(draw, dtype):
    columns = draw.choice([*WIDTHS, 257, 271, 272, 273])
    x = 2 * normal(2, draw.choice([*WIDTHS, 49, 60, 600]), 1, columns)
    for layout in LAYOUTS:
        check_laid_out("softmax", {"x": x, "dim": 1}, CPU, layout, dtype)


def check_rows(draw, dtype):
    width = draw.choice([*WIDTHS[2:], 1023, 1025, 1041])
    for name, arguments in [
        ("sparse_relu", lstm.sparse_relu_arguments((3,), width)),
        ("layer_norm_lstm_gates", lstm.layer_norm_arguments((3,), width)),
    ]:
        pair = getattr(torchops, name), getattr(lstm_formulas, name)
        assert_matches_formula(*pair, place(arguments, CPU, dtype))


def warp_arguments(channels, points=7):
    return {
        "input": normal(2, 9, channels),
        "index": torch.randint(9, (2, points, 4)),
        "weight": normal(2, points, 4),
    }


def check_warp(draw, dtype):
    arguments = place(warp_arguments(draw.choice(WIDTHS)), CPU, dtype)
    assert_matches_formula(torchops.warp, gauss_newton_formulas.warp, arguments)


def check_transposition(draw, dtype):
    for _ in range(8):
        x = normal(2, draw.choice(WIDTHS), 1, draw.choice([*WIDTHS, 1000])).to(dtype)
        assert_identical(torchops.flatten(x), darknet_formulas.flatten(x))
        x = turned(normal(2, 3, 2 * draw.randint(1, 10), 4 * draw.randint(1, 5)).to(dtype))
        assert_identical(torchops.flatten(x), darknet_formulas.flatten(x))
        assert_identical(torchops.reorg3d(x, 2), darknet_formulas.reorg3d(x, 2))
        x = turned(normal(draw.randint(4, 300), 4 * draw.randint(1, 5)).to(dtype))
        assert_identical(torchops.split4(x), x.chunk(4, -1))


def check_lines(draw, dtype):
    for _ in range(8):
        kernel, stride = draw.randint(2, 4), draw.randint(1, 3)
        window = kernel, stride, draw.randint(0, kernel // 2)
        x = normal(1, draw.choice([1, 2, 5, 900]), draw.randint(28, 70)).to(dtype)
        x[x > 2] = torch.nan
        expected = torch.max_pool1d_with_indices(x, *window)[0]
        assert_identical(torchops.max_pool1d(x, *window), expected)


def check_lists(draw, dtype):
    lengths = [*draw.sample(WIDTHS, 3), 2048 + draw.choice(WIDTHS)]
    arguments = darknet.adam_arguments(*((length,) for length in lengths))
    for name in ("params", "grads", "exp_avgs", "exp_avg_sqs"):
        arguments[name] = [tensor.to(dtype) for tensor in arguments[name]]
    arguments["zero_grad"] = draw.random() < 0.5
    assert_same_effect(torchops.adam_update_, darknet_formulas.adam_update_, arguments)
    for length in lengths:
        x = normal(length).to(dtype)
        assert not torchops.has_nonfinite([x])
        x[draw.choice([0, -1, length // 2])] = draw.choice([torch.nan, -torch.inf])
        assert torchops.has_nonfinite([x])


CHECKS = (
    check_planes,
    check_pixel_gates,
    check_planes_of_gates,
    check_constant_gradients,
    check_blocks,
    check_softmaxes,
    check_rows,
    check_warp,
    check_transposition,
    check_lines,
    check_lists,
)


@every_dtype
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_seams(check, dtype):
    draw = random.Random(f"{check.__name__} {dtype}")
    for _ in range(5):
        check(draw, dtype)


def check_rounding():
    """Every 16-bit value, scaled to lie on and beside the ties between two others."""
    for dtype in HALF_DTYPES:
        values = torch.arange(-(2**15), 2**15).short().view(dtype)
        for channels, scale in [(16, 1.5), (8, 1.25), (4, 1.75), (2, 1.5)]:
            x = values.view(1, 1, -1, channels).permute(0, 3, 1, 2)
            assert_identical(torchops.upsample(x, 1, scale), (x.float() * scale).to(dtype))


def test_pieces_of_every_size_round_as_pytorch_does():
    check_rounding()


def check_every_seam():
    check_rounding()
    for check in CHECKS:
        for dtype in DTYPES:
            check(random.Random(f"{check.__name__} {dtype} older"), dtype)


@older_instruction_sets
def test_seams_on_older_instruction_sets(capability):
    check_under_instruction_set(capability, check_every_seam)


@every_dtype
@pytest.mark.parametrize("layout", [turned, padded_rows])
def test_large_planes_that_need_a_copy(layout, dtype):
    arguments = place(darknet.affine_arguments(2, 3, 37, 61), CPU, dtype)
    arguments |= {"x": layout(arguments["x"]), "activation": "swish"}
    assert_matches_formula(torchops.channel_affine, darknet_formulas.channel_affine, arguments)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (torchops.batch_norm_act, lambda: darknet.batch_norm_arguments(4, 9, 95, 97)),
        (torchops.warp, lambda: warp_arguments(2, points=9001)),
        (torchops.warp, lambda: warp_arguments(3, points=9001)),
        (torchops.node_classify, lambda: trees.classify_arguments(2001, 1) | {"bias": None}),
    ],
    ids=["planes", "two channels", "three channels", "nodes"],
)
def test_results_ignore_the_number_of_threads(function, arguments):
    arguments = place(arguments(), CPU, torch.float32)
    threads, found = torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            found.append(derivatives(function, arguments, order=2))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*found)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_softmax_takes_gradients_whose_sum_would_overflow(dim):
    x = torch.zeros(512, 1024, requires_grad=True)
    (slope,) = torch.autograd.grad(torchops.softmax(x, dim), x, torch.full_like(x, 2.0**126))
    assert_identical(slope, torch.zeros_like(x))


@every_dtype
@pytest.mark.parametrize("layout", [*LAYOUTS.values(), strided], ids=[*LAYOUTS, "strided"])
def test_the_gradient_through_a_frozen_scale_ignores_the_input(layout, dtype):
    x = layout(torch.full((2, 5, 13, 11), torch.nan, dtype=dtype)).requires_grad_()
    scale, gradient = normal(5).to(dtype), normal(*x.shape).to(dtype)
    gate = scale.view(1, 5, 1, 1).repeat(2, 1, 1, 1)
    for y in torchops.channel_affine(x, scale), torchops.scale_channels(x, gate):
        assert_identical(torch.autograd.grad(y, x, gradient)[0], gradient * gate)


def test_an_infinite_term_in_the_overlap_is_added_once():
    x = torch.ones(1, 4, 1, 131, requires_grad=True)
    bias = torch.zeros(4, requires_grad=True)
    gradient = torch.ones_like(x)
    gradient[0, 1, 0, 125] = torch.inf
    (sums,) = torch.autograd.grad(torchops.channel_affine(x, None, bias), bias, gradient)
    assert sums.tolist() == [131, torch.inf, 131, 131]
