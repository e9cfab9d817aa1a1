import torch
import torch.nn.functional as F

from formulas.precision import widen


def _plus(tensor, term):
    """Adds an optional term in `tensor`'s type, as a plain 16-bit model would."""
    return tensor if term is None else tensor + term.to(tensor.dtype)


def _next_cell(cell, i, u, f, forget_bias):
    return (f + forget_bias).sigmoid() * cell + i.sigmoid() * u.tanh()


def lstm_gates4(cell, i, u, f, o, forget_bias=1.0):
    next_cell = _next_cell(cell, i, u, f, forget_bias)
    return next_cell, o.sigmoid() * next_cell.tanh()


def lstm_gates(cell, gates, bias=None, forget_bias=1.0):
    return lstm_gates4(cell, *split4(_plus(gates, bias)), forget_bias)


def split4(x):
    return x.tensor_split(4, -1)


def concat4(x0, x1, x2, x3):
    return torch.cat([x0, x1, x2, x3], -1)


def _centred_and_variance(x):
    centred = widen(x) - widen(x).mean(-1, keepdim=True)
    return centred, centred.square().mean(-1, keepdim=True)


def sparse_relu_margin(x, alpha):
    centred, variance = _centred_and_variance(x)
    # The square root has no derivative at zero.
    deviation = variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)
    return centred - alpha * deviation


def sparse_relu(x, alpha=1.0):
    return sparse_relu_margin(x, alpha).relu().to(x.dtype)


def _layer_norm(x, gain, eps):
    """Written out, because the third derivative of PyTorch's own leaves terms out."""
    centred, variance = _centred_and_variance(x)
    return (centred * (variance + eps).rsqrt() * gain).to(x.dtype)


def layer_norm_lstm_gates(
    cell,
    input_products,
    hidden_products,
    gain_ih,
    gain_hh,
    bias,
    gain_cell,
    bias_cell,
    forget_bias=0.0,
    eps=1e-5,
):
    gates = _layer_norm(input_products, gain_ih, eps) + _layer_norm(hidden_products, gain_hh, eps)
    i, f, u, o = split4(_plus(gates, bias))
    next_cell = _next_cell(cell, i, u, f, forget_bias)
    return next_cell, o.sigmoid() * _plus(_layer_norm(next_cell, gain_cell, eps), bias_cell).tanh()


def conv_lstm_gates(cell, gates, bias=None, peephole=None, forget_bias=0.0):
    gates = _plus(gates, None if bias is None else bias[:, None, None])
    i, f, u, o = gates.tensor_split(4, 1)

    def peek(gate, row, state):
        return gate if peephole is None else _plus(gate, peephole[row, :, None, None] * state)

    next_cell = _next_cell(cell, peek(i, 0, cell), u, peek(f, 1, cell), forget_bias)
    return next_cell, peek(o, 2, next_cell).sigmoid() * next_cell.tanh()


def layer_norm_lstm_cell(input, state, weight_ih, weight_hh, bias=None, bias_cell=None, **rest):
    hidden, cell = state
    products = F.linear(input, weight_ih), F.linear(hidden, weight_hh)
    return layer_norm_lstm_gates(cell, *products, bias=bias, bias_cell=bias_cell, **rest)[::-1]


def conv_lstm_cell(input, state, weight, weight_peephole=None, **rest):
    hidden, cell = state
    gates = F.conv2d(torch.cat([input, hidden], 1), weight, padding="same")
    return conv_lstm_gates(cell, gates, peephole=weight_peephole, **rest)[::-1]
