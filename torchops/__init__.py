"""Fused operators with derivatives of any order, which work under torch.compile."""

from torchops.alignment import AlignmentResult, DenseAlignment
from torchops.cells import ConvLSTMCell, LayerNormLSTMCell, LSTMCell
from torchops.gates import (
    concat4,
    conv_lstm_gates,
    layer_norm_lstm_gates,
    lstm_gates,
    lstm_gates4,
    sparse_relu,
    split4,
)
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
    "ConvLSTMCell",
    "DenseAlignment",
    "EquationConstruction",
    "LSTMCell",
    "LayerNormLSTMCell",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "concat4",
    "conv_lstm_gates",
    "equation_construction",
    "layer_norm_lstm_gates",
    "lstm_gates",
    "lstm_gates4",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_pool_grad_grad",
    "sample_with_gradient",
    "se3_exp",
    "solve_damped",
    "sparse_relu",
    "split4",
    "warp",
]
