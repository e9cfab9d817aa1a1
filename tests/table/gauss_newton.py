import torch
from formulas import gauss_newton as formulas
from support.tensors import normal, uniform

from table.entry import NOT_AN_IMAGE, Module, Operator


def equation_sample(batch, size):
    return {
        "jacobian": normal(batch, size, 2, 6),
        "gradient": normal(batch, size, 3, 2),
        "difference": normal(batch, size, 3),
        "weight": uniform(batch, size),
    }


def warp_sample(batch, size):
    return {
        "input": normal(batch, size + 2, 8),
        "index": torch.randint(size + 2, (batch, size, 4)),
        "weight": normal(batch, size, 4),
    }


def points_between_pixels(batch, count, height, width, margin=0):
    """Points clear of whole coordinates, where the derivative of a bilinear sample jumps."""
    corners = [
        torch.randint(-margin, max(length - 1, 1) + margin, (batch, count))
        for length in (width, height)
    ]
    has_extent = torch.tensor([width > 1, height > 1])
    return torch.stack(corners, -1) + uniform(batch, count, 2, low=0.2, high=0.8) * has_extent


def sampling_sample(batch, size):
    return {
        "features": normal(batch, 2, size + 1, 4),
        "points": points_between_pixels(batch, size, size + 1, 4),
    }


def solvable_matrices(batch, size):
    """Not symmetric, but with a symmetric part that is positive definite and well conditioned."""
    root, skew = normal(batch, size, size), normal(batch, size, size)
    return root @ root.mT / size + torch.eye(size) + (skew - skew.mT) / size


def solve_sample(batch, size):
    return {
        "left": solvable_matrices(batch, size),
        "right": normal(batch, size, 2),
        "damping": uniform(batch, size),
    }


OPERATORS = [
    Operator(
        "equation_construction",
        formulas.equation_construction,
        equation_sample,
        refuses=(
            ("jacobian", normal(2, 3, 2)),
            ("gradient", normal(2, 3, 3)),
            ("gradient", normal(2, 4, 3, 2)),
            ("gradient", normal(2, 3, 3, 1)),
            ("difference", normal(2, 3)),
            ("difference", normal(1, 3, 3)),
            ("difference", normal(2, 3, 4)),
            ("weight", normal(2)),
            ("weight", normal(2, 4)),
            ("weight", normal(2, 3, 2)),
        ),
        float32=("weight",),
        exempt=NOT_AN_IMAGE,
    ),
    Operator(
        "warp",
        formulas.warp,
        warp_sample,
        refuses=(
            ("input", normal(5)),
            ("index", torch.zeros(3, dtype=torch.int64)),
            ("index", torch.zeros(1, 3, 4, dtype=torch.int64)),
            ("weight", normal(2, 3, 3)),
        ),
        float32=("weight",),
        atomics=True,
        exempt=NOT_AN_IMAGE,
    ),
    Operator(
        "sample_with_gradient",
        formulas.sample_with_gradient,
        sampling_sample,
        refuses=(
            ("features", normal(2, 4, 4)),
            ("points", normal(2, 3, 3)),
            ("points", normal(1, 3, 2)),
            ("points", normal(3, 2)),
        ),
        float32=("points",),
        atomics=True,
        exempt=NOT_AN_IMAGE,
    ),
    Operator(
        "solve_damped",
        formulas.solve_damped,
        solve_sample,
        refuses=(
            ("left", normal(2, 3, 4)),
            ("left", normal(3)),
            ("right", normal(2, 4, 1)),
            ("right", normal(1, 3, 1)),
            ("damping", uniform(5)),
            ("damping", uniform(2, 4)),
        ),
        float32=("damping",),
        exempt=NOT_AN_IMAGE | {"non_finite": "such a problem gets a zero step and ok = False"},
    ),
    Operator(
        "se3_exp",
        formulas.se3_exp,
        lambda batch, size: {"twist": normal(batch, size, 6)},
        refuses=(("twist", normal(2, 5)), ("twist", normal())),
        exempt=NOT_AN_IMAGE | {"non_finite": "a series spreads NaN further than the closed form"},
    ),
]

MODULES = [Module("EquationConstruction", {}, lambda: equation_sample(2, 3).values())]
