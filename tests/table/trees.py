import torch
from formulas import trees as formulas
from support.tensors import normal, uniform

import torchops
from table.entry import NOT_AN_IMAGE, Module, Operator


def composition_parameters(dim, with_tensor=True):
    """Small enough that tanh does not saturate, and that errors fade along a chain."""
    parameters = {"weight": normal(dim, 2 * dim) / (4 * dim) ** 0.5, "bias": normal(dim) / 4}
    if with_tensor:
        parameters["tensor"] = normal(dim, 2 * dim, 2 * dim) / (4 * dim)
    return parameters


def compose_arguments(rows, dim, with_tensor=True):
    children = {"left": normal(rows, dim), "right": normal(rows, dim), "tensor": None}
    return children | composition_parameters(dim, with_tensor)


def classify_arguments(rows, dim, classes=5, distributions=False):
    """Indices include the ignored -1. Distributions do not sum to one, so that the sum matters."""
    if distributions:
        target = uniform(rows, classes, low=0, high=1)
    else:
        target = (3 * torch.arange(rows) + 1) % (classes + 1) - 1
    weight = normal(classes, dim) / dim**0.5
    return {
        "states": normal(rows, dim),
        "weight": weight,
        "bias": normal(classes),
        "target": target,
    }


WRONG_CHILDREN_AND_WEIGHT = (
    ("left", normal()),
    ("right", normal(2, 4)),
    ("right", normal(3, 3)),
    ("weight", normal(3, 3)),
    ("weight", normal(4, 6)),
    ("bias", normal(4)),
)
WRONG_CLASSIFIER = (("states", normal()), ("weight", normal(5, 4)), ("bias", normal(6)))
LINEAR_LAYER = {"only_asked_gradients": "the gradients of its linear layer are ATen's"}

OPERATORS = [
    Operator(
        "tensor_compose",
        formulas.tensor_compose,
        compose_arguments,
        refuses=(
            *WRONG_CHILDREN_AND_WEIGHT,
            ("tensor", normal(3, 6, 5)),
            ("tensor", normal(2, 6, 6)),
            ("tensor", normal(3, 36)),
        ),
        float32=("bias",),
        exempt=NOT_AN_IMAGE
        | {"non_finite": "the order of the sum decides whether tanh is given infinity or NaN"},
    ),
    Operator(
        "node_classify",
        formulas.node_classify,
        classify_arguments,
        refuses=(
            *WRONG_CLASSIFIER,
            ("target", torch.zeros(3, dtype=torch.int64)),
            ("target", torch.zeros(2, 5, dtype=torch.int64)),
        ),
        variant="indices",
        float32=("bias",),
        exempt=NOT_AN_IMAGE | LINEAR_LAYER,
    ),
    Operator(
        "tensor_compose",
        formulas.tensor_compose,
        lambda rows, dim: compose_arguments(rows, dim, with_tensor=False),
        refuses=WRONG_CHILDREN_AND_WEIGHT,
        variant="no_tensor",
        float32=("bias",),
        exempt=NOT_AN_IMAGE,
    ),
    Operator(
        "node_classify",
        formulas.node_classify,
        lambda rows, dim: classify_arguments(rows, dim, distributions=True),
        refuses=(*WRONG_CLASSIFIER, ("target", normal(2, 4)), ("target", normal(3, 5))),
        variant="distributions",
        float32=("bias",),
        exempt=NOT_AN_IMAGE | LINEAR_LAYER,
    ),
]


def leaves_and_forest():
    return [normal(6, 3), torchops.Forest.from_children([[0, 1], [6, 2], [4, 5]], 6)]


MODULES = [
    Module("RNTN", {"dim": 3}, leaves_and_forest),
    Module("RecursiveNN", {"dim": 3}, leaves_and_forest),
    Module("TreeLSTM", {"input_size": 3, "hidden_size": 5}, leaves_and_forest),
]
