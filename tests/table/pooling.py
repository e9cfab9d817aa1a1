from functools import partial

import torch
from formulas import pooling as formulas
from support.tensors import normal

from table.entry import NOT_AN_IMAGE, Module, Operator

WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
BAD_SETTINGS = (
    ("stride", 0),
    ("stride", -1),
    ("stride", (1, 1, 1, 1)),
    ("kernel_size", 0),
    ("kernel_size", 50),
    ("kernel_size", (2, 2, 2, 2)),
    ("padding", -1),
    ("padding", 3),
    ("dilation", 0),
    ("ties", "last"),
)


def pool_sample(dims, ties, batch, size):
    plane = [(size + 4,), (size + 2, 2 * size + 2), (3, size + 2, 4)][dims - 1]
    return {"input": normal(batch, 2, *plane), **WINDOW, "ties": ties}


def grad_grad_sample(ties, batch, size):
    sample = pool_sample(2, ties, batch, size)
    output = torch.nn.functional.max_pool2d(sample["input"], **WINDOW)
    return sample | {"output": output, "grad_grad_input": normal(*sample["input"].shape)}


def pool_entry(dims, ties):
    wrong_ranks = [("input", normal(*[4] * rank)) for rank in (dims, dims + 3)]
    return Operator(
        f"max_pool{dims}d",
        partial(formulas.max_pool, dims),
        partial(pool_sample, dims, ties),
        refuses=(*BAD_SETTINGS, *wrong_ranks),
        variant=ties,
        exempt=NOT_AN_IMAGE if dims == 1 else {},
    )


def grad_grad_entry(ties):
    return Operator(
        "max_pool_grad_grad",
        formulas.max_pool_grad_grad,
        partial(grad_grad_sample, ties),
        refuses=(
            *BAD_SETTINGS,
            ("input", normal(4, 4)),
            ("output", normal(2, 2, 3, 5)),
            ("grad_grad_input", normal(2, 2, 5, 7)),
        ),
        variant=ties,
        # These two only select cells, and must stay consistent with each other.
        constant=("input", "output"),
    )


OPERATORS = [
    pool_entry(1, "first"),
    pool_entry(2, "first"),
    pool_entry(2, "all"),
    pool_entry(3, "first"),
    grad_grad_entry("first"),
    grad_grad_entry("all"),
]

MODULES = [
    Module("MaxPool1d", WINDOW, lambda: [normal(2, 3, 7)]),
    Module("MaxPool2d", WINDOW | {"return_indices": True}, lambda: [normal(2, 3, 7, 6)]),
    Module("MaxPool3d", WINDOW | {"ties": "all"}, lambda: [normal(2, 3, 4, 5, 6)]),
]
