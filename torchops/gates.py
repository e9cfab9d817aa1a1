"""The element-wise part of an LSTM step, for people who write their own loop."""

from torch import Tensor

from torchops._library import ops

_Pair = tuple[Tensor, Tensor]


def lstm_gates(
    cell: Tensor, gates: Tensor, bias: Tensor | None = None, forget_bias: float = 1.0
) -> _Pair:
    """Returns `(next_cell, next_hidden)`, for gates in the order input, update, forget, output.

        next_cell   = sigmoid(f + forget_bias) · cell + sigmoid(i) · tanh(u)
        next_hidden = sigmoid(o) · tanh(next_cell)

    `cell` is `[..., K]` and `gates` is `[..., 4K]`. `bias`, `[4K]`, is added to `gates`, and may be
    float32 beside 16-bit inputs. `nn.LSTM` has another order (i, f, u, o) and no forget bias.
    """
    result: _Pair = ops.lstm_gates.default(cell, gates, bias, forget_bias)
    return result


def lstm_gates4(
    cell: Tensor, i: Tensor, u: Tensor, f: Tensor, o: Tensor, forget_bias: float = 1.0
) -> _Pair:
    """`lstm_gates`, with each gate in its own tensor of `cell`'s shape."""
    result: _Pair = ops.lstm_gates4.default(cell, i, u, f, o, forget_bias)
    return result


def layer_norm_lstm_gates(
    cell: Tensor,
    input_products: Tensor,
    hidden_products: Tensor,
    gain_ih: Tensor,
    gain_hh: Tensor,
    bias: Tensor | None,
    gain_cell: Tensor,
    bias_cell: Tensor | None,
    forget_bias: float = 0.0,
    eps: float = 1e-5,
) -> _Pair:
    """The step of `LayerNormLSTMCell` after its two matrix products: `(next_cell, next_hidden)`.

    The products are `[..., 4K]`, in PyTorch's order (i, f, u, o). Each is normalised and scaled by
    its gain, `[4K]`; the next cell is normalised before its tanh, with `gain_cell`, `[K]`.
    """
    parameters = (gain_ih, gain_hh, bias, gain_cell, bias_cell)
    result: _Pair = ops.layer_norm_lstm_gates.default(
        cell, input_products, hidden_products, *parameters, forget_bias, eps
    )
    return result


def conv_lstm_gates(
    cell: Tensor,
    gates: Tensor,
    bias: Tensor | None = None,
    peephole: Tensor | None = None,
    forget_bias: float = 0.0,
) -> _Pair:
    """The step of `ConvLSTMCell` after its convolution: `(next_cell, next_hidden)`.

    `cell` is `[B, H, h, w]` and `gates` is `[B, 4H, h, w]`, in PyTorch's order (i, f, u, o).
    `peephole`, `[3, H]`, lets i and f see the cell, and o the next cell.
    """
    result: _Pair = ops.conv_lstm_gates.default(cell, gates, bias, peephole, forget_bias)
    return result


def split4(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Copies the quarters of the last dimension into four contiguous tensors."""
    result: tuple[Tensor, Tensor, Tensor, Tensor] = ops.split4.default(x)
    return result


def concat4(x0: Tensor, x1: Tensor, x2: Tensor, x3: Tensor) -> Tensor:
    """Joins four tensors of one shape along the last dimension: the inverse of `split4`."""
    result: Tensor = ops.concat4.default(x0, x1, x2, x3)
    return result


def sparse_relu(x: Tensor, alpha: Tensor | float = 1.0) -> Tensor:
    """`max(x − mean − alpha · std, 0)` along the last dimension, with the population's std.

    `alpha` is a number, or a 0-dimensional tensor, which may change without recompiling or be
    learned.
    """
    overload = ops.sparse_relu.default if isinstance(alpha, Tensor) else ops.sparse_relu.number
    result: Tensor = overload(x, alpha)
    return result
