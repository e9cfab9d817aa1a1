"""Runs each call in the docs' table of Darknet routines against the routine's own formula.

The formulas work on one element at a time, as Darknet's kernels do, so they share nothing with the
tensor formulas of the other tests.
"""

import itertools
import math
import re
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.accuracy import assert_near
from support.tensors import as_tuple, normal, place, strided, uniform
from table.darknet import PARENTS, spoiled

import torchops

PAGE = Path(__file__).parents[1] / "docs" / "darknet.md"
ROW = re.compile(r"^\| (`.+?) \| `(.+)` \|$", re.MULTILINE)
TABLE = PAGE.read_text(encoding="utf-8-sig").partition("## Darknet's routines")[2]
CALLS = {routine.replace("`", ""): call for routine, call in ROW.findall(TABLE)}

IMAGE = BATCH, CHANNELS, HEIGHT, WIDTH = 2, 8, 4, 6
LENGTH, GROUPS, STRIDE, TEMPERATURE, ALPHA, BETA = len(PARENTS), 3, 2, 0.5, 0.75, -2.0
ADAM = SimpleNamespace(rate=0.1, B1=0.8, B2=0.9, eps=0.01, decay=0.05, batch=4)
NEED_NON_FINITE = ("constrain", "fix_nan_and_inf", "is_nan_or_inf")


def variables(routine):
    vectors = {name: normal(LENGTH) for name in "xyzdm"} | {n: uniform(LENGTH) for n in "sv"}
    vectors |= {name: (torch.arange(LENGTH) % 3).double() for name in ("mask", "truth")}
    if routine in NEED_NON_FINITE:
        vectors["x"] = spoiled(LENGTH)
    return (
        vectors
        | {name: uniform(CHANNELS) for name in ("scale", "bias", "mean", "variance")}
        | {"image": normal(*IMAGE), "other": normal(BATCH, 5, 2 * HEIGHT, 2 * WIDTH)}
        | {"gate": normal(BATCH, CHANNELS, 1, 1), "cells": normal(BATCH, HEIGHT * WIDTH, CHANNELS)}
        | {"height": HEIGHT, "width": WIDTH, "groups": GROUPS, "stride": STRIDE, "mask_value": 2}
        | {"temperature": TEMPERATURE, "alpha": ALPHA, "beta": BETA, "activation": "tanh"}
        | vars(ADAM)
    )


def tabulate(formula, *shape):
    """`formula(values, *index)` at every index."""
    indices = list(itertools.product(*map(range, shape)))

    def whole(v):
        return torch.tensor([formula(v, *i) for i in indices], dtype=torch.float64).view(shape)

    return whole


def each(formula):
    return tabulate(formula, LENGTH)


def each_cell(formula):
    return tabulate(lambda v, b, c, i, j: formula(v, v.image[b, c, i, j], c), *IMAGE)


def each_channel(formula):
    return tabulate(lambda v, c: formula(v.image[:, c].flatten().tolist()), CHANNELS)


def error_and_delta(*formulas):
    return lambda v: [each(lambda v, i, f=f: f(v.y[i] - v.x[i]))(v) for f in formulas]


def adam_update(v, i):
    d, t = v.d[i] - v.decay * v.batch * v.x[i], 3
    m, square = v.B1 * v.m[i] + (1 - v.B1) * d, v.B2 * v.v[i] + (1 - v.B2) * d * d
    return v.x[i] + v.rate * m / (1 - v.B1**t) / (math.sqrt(square / (1 - v.B2**t)) + v.eps)


def shortcut(v, b, c, i, j):
    return v.image[b, c, i, j] + (v.other[b, c, 2 * i, 2 * j] if c < v.other.shape[1] else 0)


def reorg_partners():
    """For each position in memory, the one that Darknet's kernel pairs it with."""
    few = CHANNELS // STRIDE**2
    for b, c, i, j in itertools.product(*map(range, IMAGE)):
        dy, dx = divmod(c // few, STRIDE)
        yield (
            ((b * few + c % few) * HEIGHT + i) * WIDTH * STRIDE**2 + (dy * WIDTH + j) * STRIDE + dx
        )


def reorg(v):
    return v.image.flatten()[list(reorg_partners())].view(BATCH, -1, HEIGHT // 2, WIDTH // 2)


def reorg_forward(v):
    sources = torch.tensor(list(reorg_partners())).argsort()
    return v.image.flatten()[sources].view(BATCH, -1, HEIGHT * 2, WIDTH * 2)


def softmax_within(group_of):
    def formula(v, i):
        members = (k for k in range(LENGTH) if group_of(k) == group_of(i))
        return 1 / sum(math.exp((v.x[k] - v.x[i]) / TEMPERATURE) for k in members)

    return each(formula)


FORMULAS = {
    "accumulate": tabulate(lambda v, i: sum(v.x[k] for k in range(i, LENGTH, GROUPS)), GROUPS),
    "activate_and_mult": each(lambda v, i: math.tanh(v.x[i]) * v.y[i]),
    "adam_update": each(adam_update),
    "add_3_arrays_activate": each(lambda v, i: math.tanh(v.x[i] + v.y[i] + v.z[i])),
    "add_bias": each_cell(lambda v, x, c: x + v.bias[c]),
    "axpy": each(lambda v, i: v.y[i] + ALPHA * v.x[i]),
    "const": each(lambda v, i: ALPHA),
    "constrain": each(lambda v, i: min(v.x[i], ALPHA) if v.x[i] > -ALPHA else -ALPHA),
    "copy": each(lambda v, i: v.x[i]),
    "fill": each(lambda v, i: ALPHA),
    "fix_nan_and_inf": each(lambda v, i: v.x[i] if math.isfinite(v.x[i]) else 1 / (i + 1)),
    "flatten": tabulate(
        lambda v, b, s, c: v.image[b, c, s // WIDTH, s % WIDTH], BATCH, HEIGHT * WIDTH, CHANNELS
    ),
    "flatten with forward=0": tabulate(lambda v, b, c, i, j: v.cells[b, i * WIDTH + j, c], *IMAGE),
    "input_shortcut": tabulate(shortcut, *IMAGE),
    "is_nan_or_inf": lambda v: torch.tensor(not all(map(math.isfinite, v.x))),
    "l2": error_and_delta(lambda r: r * r, lambda r: r),
    "mask": each(lambda v, i: v.mask_value if v.mask[i] == v.mask_value else v.x[i]),
    "mean": each_channel(statistics.mean),
    "mul": each(lambda v, i: v.y[i] * v.x[i]),
    "mult_add_into": each(lambda v, i: v.z[i] + v.x[i] * v.y[i]),
    "normalize": each_cell(lambda v, x, c: (x - v.mean[c]) / math.sqrt(v.variance[c] + 1e-5)),
    "normalize in 2019": each_cell(
        lambda v, x, c: (x - v.mean[c]) / (math.sqrt(v.variance[c]) + 1e-6)
    ),
    "pow": each(lambda v, i: math.pow(v.x[i], ALPHA) if v.x[i] >= 0 else math.nan),
    "reorg": reorg,
    "reorg with forward=1": reorg_forward,
    "sam": each(lambda v, i: v.x[i] * v.y[i]),
    "scal": each(lambda v, i: ALPHA * v.x[i]),
    "scal_add": each(lambda v, i: ALPHA * v.x[i] + BETA),
    "scale_bias": each_cell(lambda v, x, c: x * v.scale[c]),
    "scale_channels": tabulate(lambda v, b, c, i, j: v.image[b, c, i, j] * v.gate[b, c], *IMAGE),
    "shortcut": tabulate(shortcut, *IMAGE),
    "smooth_l1": error_and_delta(
        lambda r: r * r if abs(r) < 1 else 2 * abs(r) - 1,
        lambda r: r if abs(r) < 1 else math.copysign(1, r),
    ),
    "softmax": softmax_within(lambda i: i * GROUPS // LENGTH),
    "softmax_tree": softmax_within(lambda i: PARENTS[i]),
    "softmax_x_ent": lambda v: [
        each(lambda v, i: -math.log(v.s[i]) if v.truth[i] else 0)(v),
        each(lambda v, i: v.truth[i] - v.s[i])(v),
    ],
    "sum_of_mults": each(lambda v, i: v.x[i] * v.y[i] + v.z[i] * v.s[i]),
    "supp": each(lambda v, i: 0 if v.x[i] ** 2 < ALPHA**2 else v.x[i]),
    "upsample": tabulate(
        lambda v, b, c, i, j: ALPHA * v.image[b, c, i // STRIDE, j // STRIDE],
        *(BATCH, CHANNELS, HEIGHT * STRIDE, WIDTH * STRIDE),
    ),
    "variance": each_channel(statistics.variance),
    "weighted_sum": each(lambda v, i: v.s[i] * v.x[i] + (1 - v.s[i]) * v.y[i]),
}


def test_the_table_lists_every_routine():
    assert CALLS.keys() == FORMULAS.keys()


@pytest.mark.parametrize("routine", FORMULAS)
def test_call_on_views(device, routine):
    values = variables(routine)
    expected = FORMULAS[routine](SimpleNamespace(**values))
    names = {n: strided(x) if torch.is_tensor(x) else x for n, x in place(values, device).items()}
    names |= {"t": torch.tensor(3.0, device=device), "tree": torchops.WordTree(PARENTS)}
    result = eval(CALLS[routine], vars(torchops) | {"torch": torch}, names)
    actual = names["x"] if result is None else result
    for pair in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert_near(*pair)
