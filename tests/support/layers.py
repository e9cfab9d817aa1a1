"""Sweeping Darknet's layer operators over shapes, layouts, types and activations."""

import itertools

import pytest
import torch
from formulas import darknet as formulas
from table.darknet import PER_CHANNEL

import torchops
from support.accuracy import assert_matches_formula, assert_near
from support.derivatives import random_probe
from support.tensors import (
    DTYPES,
    as_tuple,
    case,
    channels_last,
    is_floating,
    map_tensors,
    place,
    tensors_in,
)

LAYOUTS = {"planar": torch.Tensor.contiguous, "last": channels_last}
# The few that `kernels` selects: whole vectors, odd planes, and planes shorter than a vector.
KERNEL_MAPS = [(2, 16, 8, 8), (3, 3, 13, 13), (5, 12, 2, 3), (1, 255, 5, 5)]
MAPS = [
    *KERNEL_MAPS,
    (1, 1, 1, 2),
    (9, 8, 1, 1),
    (2, 1, 19, 19),
    (1, 3, 76, 76),
    (2, 255, 1, 7),
    (2, 64, 13, 13),
    (3, 40, 19, 19),
    (2, 1032, 3, 3),
    (70, 6, 5, 2),
]
# What detectors use, and so what may have kernels of its own.
COMMON_ACTIVATIONS = ("mish", "leaky", "linear", "swish", "logistic")

both_layouts = pytest.mark.parametrize("layout", LAYOUTS)


def sweep(rows, kernel_rows):
    """Each row in both layouts and two types. Two neighbouring rows cover all four types."""
    for (number, row), (side, layout) in itertools.product(enumerate(rows), enumerate(LAYOUTS)):
        for turn in (0, 1):
            dtype = DTYPES[(number + side + 2 * turn) % 4]
            kernels = number < kernel_rows and turn == 0
            yield case(*row, layout, dtype, kernels=kernels)


def map_sweep():
    """(shape, activation, layout, dtype)"""
    return list(sweep(zip(MAPS, itertools.cycle(COMMON_ACTIVATIONS)), len(KERNEL_MAPS)))


def _clear_of_kinks(name, arguments):
    """Where rounding cannot move the activation's input across a whole number."""
    linear = place(arguments, "cpu") | {"activation": "linear"}
    linear.pop("residual", None)
    before = linear["a"] if name == "activate_multiply" else getattr(formulas, name)(**linear)
    return (before - before.round()).abs() > 0.05


def check(name, arguments, **options):
    """Compares with the formula, leaving out the derivatives that are one-sided."""
    pair = [getattr(torchops, name), getattr(formulas, name)]
    options["constant"] = ("running_mean", "running_var", "mask")
    if arguments.get("activation") in formulas.KINKED_ACTIVATIONS:
        assert_matches_formula(*pair, arguments, **options | {"order": 0})
        clear = _clear_of_kinks(name, arguments)

        def masked(function):
            return lambda **inputs: (output := function(**inputs)) * clear.to(output.device)

        pair = map(masked, pair)
    return assert_matches_formula(*pair, arguments, **options)


def check_laid_out(name, arguments, device, layout, dtype):
    """Per-channel vectors are float32 beside bfloat16, and of the input's type otherwise."""
    lay_out, float32 = LAYOUTS[layout], PER_CHANNEL if dtype == torch.bfloat16 else ()
    arguments = map_tensors(lay_out, place(arguments, device, dtype, float32))
    return check(name, arguments, probe=lambda like, seed: lay_out(random_probe(like, seed)))


def check_forward_mode(function, formula, arguments):
    """Forward mode runs ATen compositions, which are other code than the kernels."""
    primals = {name: value for name, value in tensors_in(arguments).items() if is_floating(value)}
    tangents = {name: random_probe(value, 0) for name, value in primals.items()}

    def pushed(function):
        def call(inputs):
            return as_tuple(function(**arguments | inputs))

        return itertools.chain(*torch.func.jvp(call, (primals,), (tangents,)))

    for actual, expected in zip(pushed(function), pushed(formula), strict=True):
        assert_near(actual, expected)
