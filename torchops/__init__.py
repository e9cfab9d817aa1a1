"""Fused operators with derivatives of any order, which work under torch.compile."""

from torchops.alignment import AlignmentResult, DenseAlignment
from torchops.gauss_newton import (
    EquationConstruction,
    equation_construction,
    sample_with_gradient,
    se3_exp,
    solve_damped,
    warp,
)

__all__ = [
    "AlignmentResult",
    "DenseAlignment",
    "EquationConstruction",
    "equation_construction",
    "sample_with_gradient",
    "se3_exp",
    "solve_damped",
    "warp",
]
