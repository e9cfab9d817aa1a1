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
from torchops.pooling import (
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_pool_grad_grad,
)

__all__ = [
    "AlignmentResult",
    "DenseAlignment",
    "EquationConstruction",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "equation_construction",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_pool_grad_grad",
    "sample_with_gradient",
    "se3_exp",
    "solve_damped",
    "warp",
]
