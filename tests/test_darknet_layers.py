"""The layers that combine two images, and those that move the cells of one."""

import itertools

import pytest
import torch
from formulas import darknet as formulas
from support.accuracy import assert_identical, assert_near, assert_values
from support.layers import (
    COMMON_ACTIVATIONS,
    KERNEL_MAPS,
    LAYOUTS,
    MAPS,
    both_layouts,
    check,
    check_forward_mode,
    check_laid_out,
    map_sweep,
    sweep,
)
from support.tensors import DTYPES, channels_last, large, normal, place
from table import darknet as table

import torchops

F64, F32, F16, BF16 = DTYPES
# The shapes of x and of source.
SHORTCUTS = [
    ((2, 8, 13, 13), (2, 8, 13, 13)),
    ((2, 16, 4, 4), (2, 8, 4, 4)),
    ((2, 3, 5, 7), (2, 7, 5, 7)),
    ((2, 16, 3, 4), (2, 8, 6, 8)),
    ((1, 5, 9, 6), (1, 6, 3, 2)),
    ((1, 255, 13, 13), (1, 1, 13, 13)),
    ((2, 3, 19, 19), (2, 3, 38, 38)),
    ((2, 8, 26, 26), (2, 24, 13, 13)),
    ((3, 1, 4, 5), (3, 3, 7, 7)),
    ((1, 4, 7, 7), (1, 4, 4, 5)),
    ((2, 2, 3, 3), (2, 2, 7, 7)),
    ((2, 2, 7, 7), (2, 2, 3, 3)),
    ((4, 9, 1, 1), (4, 8, 2, 2)),
]
# The shape of the smaller map, and the stride.
BLOCKS = [
    ((2, 8, 4, 8), 2),
    ((2, 3, 13, 13), 2),
    ((3, 2, 2, 3), 3),
    ((1, 1, 1, 1), 2),
    ((2, 5, 3, 4), 1),
    ((2, 4, 5, 7), 3),
    ((1, 3, 19, 19), 2),
    ((1, 255, 3, 2), 2),
    ((2, 16, 5, 6), 4),
    ((1, 1, 38, 38), 2),
    ((1, 64, 13, 13), 2),
]
block_cases = pytest.mark.parametrize(
    ("shape", "stride", "layout", "dtype"), list(sweep(BLOCKS, 3))
)


def counting(*shape, device):
    return torch.arange(float(torch.Size(shape).numel()), device=device).view(shape)


def enlarged(shape, stride):
    return (*shape[:2], shape[2] * stride, shape[3] * stride)


def reorg_input(name, reverse, shape, stride):
    """A shape that the operator accepts, made from that of the smaller map."""
    deepened = (name == "reorg") + reverse * (2 if name == "reorg3d" else 0)
    shape = (shape[0], shape[1] * stride ** (2 * deepened), *shape[2:])
    return shape if reverse else enlarged(shape, stride)


def assert_layout_kept(results, layout):
    images = results["output 0"], results["gradient 1 for x"]
    # An image of one channel or one cell is in both layouts, and has none to pass on.
    if all(image.shape[1] > 1 and image[0, 0].numel() > 1 for image in images):
        for image in images:
            assert LAYOUTS[layout](image).data_ptr() == image.data_ptr()


@pytest.mark.parametrize(
    ("shape", "source", "activation", "layout", "dtype"),
    list(sweep([(*p, a) for p, a in zip(SHORTCUTS, itertools.cycle(COMMON_ACTIVATIONS))], 5)),
)
def test_shortcut_shapes(device, shape, source, activation, layout, dtype):
    arguments = {"x": normal(*shape), "source": normal(*source), "activation": activation}
    assert_layout_kept(check_laid_out("shortcut", arguments, device, layout, dtype), layout)


@pytest.mark.parametrize("source", [(2, 3, 6, 6), (2, 2, 6, 6), (2, 4, 2, 2), (2, 3, 13, 13)])
def test_shortcut_in_forward_mode(device, source):
    arguments = {"x": normal(2, 3, 6, 6), "source": normal(*source), "activation": "mish"}
    check_forward_mode(torchops.shortcut, formulas.shortcut, place(arguments, device))


def test_shortcut_known_answers(device):
    small, big = counting(1, 1, 1, 2, device=device) + 100, counting(1, 2, 2, 4, device=device)
    assert_values(torchops.shortcut(small, big), [[[[100, 103]]]])
    expected = [[[100, 1, 103, 3], [4, 5, 6, 7]], [[8, 9, 10, 11], [12, 13, 14, 15]]]
    assert_values(torchops.shortcut(big, small), [expected])


def test_shortcut_activates_the_cells_outside_the_overlap_too(device):
    x = -torch.ones(1, 2, 1, 1, device=device)
    assert_values(torchops.shortcut(x, x[:, :1], "leaky").flatten(), [-0.2, -0.1])


@pytest.mark.parametrize("per_cell", [False, True], ids=["channels", "cells"])
@pytest.mark.parametrize(("shape", "activation", "layout", "dtype"), map_sweep())
def test_scale_channels_shapes(device, per_cell, shape, activation, layout, dtype):
    arguments = table.gated_arguments(per_cell, *shape) | {"activation": activation}
    check_laid_out("scale_channels", arguments, device, layout, dtype)


def test_the_gradient_of_a_gate_per_cell_is_not_averaged(device):
    x = counting(1, 2, 2, 2, device=device)
    gate = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
    torchops.scale_channels(x, gate).sum().backward()
    assert_values(gate.grad.flatten(), [4, 6, 8, 10])


@pytest.mark.parametrize(("name", "other"), [("shortcut", "source"), ("sam", "gate")])
def test_two_images_in_different_layouts(device, name, other):
    arguments = place(table.operands("x", other, activation="mish")(2, 8, 3, 5), device, F32)
    for key in "x", other:
        check(name, arguments | {key: channels_last(arguments[key])})


@pytest.mark.parametrize("sign", [1, -1])
@block_cases
def test_upsample_shapes(device, sign, shape, stride, layout, dtype):
    x = normal(*(shape if sign > 0 else enlarged(shape, stride)))
    arguments = {"x": x, "stride": sign * stride, "scale": 1.0 if shape[0] == 1 else -0.75}
    assert_layout_kept(check_laid_out("upsample", arguments, device, layout, dtype), layout)


def test_upsample_known_answers(device):
    x = counting(1, 1, 2, 4, device=device)
    assert_values(torchops.upsample(x[:, :, 1:, :2], 2), [[[[4, 4, 5, 5], [4, 4, 5, 5]]]])
    assert_values(torchops.upsample(x, -2, scale=0.5), [[[[5, 9]]]])


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
@pytest.mark.parametrize("name", ["reorg", "reorg3d"])
@block_cases
def test_reorg_shapes(device, name, reverse, shape, stride, layout, dtype):
    x = normal(*reorg_input(name, reverse, shape, stride))
    arguments = {"x": x, "stride": stride, "reverse": reverse}
    results = check_laid_out(name, arguments, device, layout, dtype)
    assert_identical(results["output 0"], getattr(formulas, name)(x.to(dtype), stride, reverse))
    assert_layout_kept(results, layout)


def test_reorg_known_answers(device):
    x = counting(1, 4, 2, 2, device=device)
    for actual, expected in [
        (torchops.reorg(x, 2), [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15]),
        (torchops.reorg3d(x, 2), [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15]),
    ]:
        assert_values(actual, [[[[value]] for value in expected]])


@pytest.mark.parametrize(("there", "back"), [("reorg3d", "reorg"), ("reorg", "reorg3d")])
def test_each_reverse_undoes_the_other_operator(device, there, back):
    x = counting(2, 8, 4, 6, device=device)
    assert_identical(getattr(torchops, back)(getattr(torchops, there)(x, 2), 2, reverse=True), x)


@pytest.mark.parametrize(("name", "channels"), [("reorg", 6), ("reorg3d", 8)])
def test_a_reverse_reorg_refuses_channels_that_do_not_divide(device, name, channels):
    with pytest.raises((ValueError, RuntimeError), match=rf"{name}\b.*\b{channels}\b"):
        getattr(torchops, name)(torch.ones(1, channels, 2, 2, device=device), 2, reverse=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("upsample", {"stride": -2, "scale": 0.5}),
        ("reorg", {"stride": 2, "reverse": True}),
        ("reorg3d", {"stride": 2, "reverse": True}),
    ],
)
def test_the_other_direction_in_forward_mode_and_on_the_meta_device(device, name, settings):
    function, arguments = getattr(torchops, name), {"x": normal(2, 16, 4, 6), **settings}
    check_forward_mode(function, getattr(formulas, name), place(arguments, device))
    for lay_out in LAYOUTS.values():
        real, meta = (function(lay_out(arguments["x"].to(d)), **settings) for d in (device, "meta"))
        assert (meta.shape, meta.stride()) == (real.shape, real.stride())


@pytest.mark.parametrize(
    ("shape", "layout", "dtype"), list(sweep([(shape,) for shape in MAPS], len(KERNEL_MAPS)))
)
def test_flatten_and_unflatten_shapes(device, shape, layout, dtype):
    x = normal(*shape)
    flat = check_laid_out("flatten", {"x": x}, device, layout, dtype)["output 0"]
    back = check_laid_out("unflatten", {"x": flat, "shape": shape}, device, layout, dtype)
    assert flat.is_contiguous()
    assert back["output 0"].is_contiguous()
    assert_identical(back["output 0"], x.to(dtype))


def test_flatten_and_unflatten_pass_their_gradient_on_without_a_copy(device):
    x = counting(2, 3, 4, 5, device=device).requires_grad_()
    flat = torchops.flatten(x)
    for source, result in (x, flat), (flat, torchops.unflatten(flat, (4, 5))):
        (gradient,) = torch.autograd.grad(result, source, result.detach())
        assert gradient.data_ptr() == result.data_ptr()
        assert_identical(gradient, source)


def test_unflatten_refuses_a_shape_whose_area_overflows():
    with pytest.raises(ValueError, match="that fits x"):
        torchops.unflatten(torch.ones(1, 4, 2), (4, 2**62 + 1))


def test_flatten_known_answer_and_the_forms_of_shape(device):
    x = counting(1, 2, 1, 3, device=device)
    flat = torchops.flatten(x)
    assert_values(flat, [[[0, 3], [1, 4], [2, 5]]])
    for shape in (1, 3), [2, 1, 3], x.shape:
        assert_identical(torchops.unflatten(flat, shape), x)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("Shortcut", "shortcut"),
        ("ScaleChannels", "scale_channels"),
        ("SAM", "sam"),
        ("Upsample", "upsample"),
        ("Reorg", "reorg"),
        ("Reorg3d", "reorg3d"),
        ("Softmax", "softmax"),
    ],
)
def test_modules_pass_their_settings_on(module, name):
    (entry,) = (entry for entry in table.MODULES if entry.name == module)
    layer, inputs = entry.build("cpu")
    assert_near(layer(*inputs), getattr(formulas, name)(*inputs, **entry.settings))


def test_upsample_module_doubles_by_default():
    x = normal(1, 2, 3, 4)
    assert_identical(torchops.Upsample()(x), formulas.upsample(x, 2))


@large
@both_layouts
@pytest.mark.parametrize(
    ("name", "settings"), [("upsample", (-2,)), ("reorg3d", (2,)), ("flatten", ())]
)
def test_more_than_2_to_the_31_elements_in_one_image(roomy_gpu, name, settings, layout):
    x = LAYOUTS[layout](torch.randn(1, 8, 2**18 + 2, 1024, device=roomy_gpu, dtype=BF16))
    expected = getattr(formulas, name)(x[:, :, -2:].double(), *settings)
    rows = expected.shape[-2]
    assert_near(getattr(torchops, name)(x, *settings)[..., -rows:, :], expected)
