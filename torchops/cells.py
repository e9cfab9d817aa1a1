"""LSTM cells. All have PyTorch's gate order (i, f, u, o), and return `(hidden, cell)`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchops._library import ops
from torchops.gates import conv_lstm_gates, layer_norm_lstm_gates

_State = tuple[Tensor, Tensor]
_lstm_cell = ops._lstm_cell.default


class _Cell(nn.Module, ABC):
    """Supplies the zero state, and the batch dimension of an input without one."""

    _rank = 2

    def _add_parameters(self, shapes: dict[str, tuple[int, ...] | None], **options: Any) -> None:
        for name, shape in shapes.items():
            tensor = None if shape is None else nn.Parameter(torch.empty(shape, **options))
            self.register_parameter(name, tensor)
        self.reset_parameters()

    @abstractmethod
    def reset_parameters(self) -> None: ...

    @abstractmethod
    def _zero_state(self, input: Tensor) -> Tensor: ...

    @abstractmethod
    def _step(self, input: Tensor, hidden: Tensor, cell: Tensor) -> _State:
        """Returns `(next_cell, next_hidden)`, as the gate operators do."""

    def forward(self, input: Tensor, hx: _State | None = None) -> _State:
        rank = input.dim()
        if rank == self._rank - 1:
            state = None if hx is None else (hx[0][None], hx[1][None])
            hidden, cell = self.forward(input[None], state)
            return hidden[0], cell[0]
        if rank != self._rank:
            raise ValueError(
                f"{type(self).__name__}: expected input of {self._rank} dimensions, or one fewer "
                f"without a batch, but got {list(input.shape)}"
            )
        if hx is None:
            zeros = self._zero_state(input)
            hx = (zeros, zeros)
        cell, hidden = self._step(input, hx[0], hx[1])
        return hidden, cell


class _DenseCell(_Cell):
    weight_ih: Tensor
    weight_hh: Tensor

    def __init__(self, input_size: int, hidden_size: int, forget_bias: float) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.forget_bias = forget_bias

    def _weight_shapes(self) -> dict[str, tuple[int, ...] | None]:
        gates = 4 * self.hidden_size
        return {"weight_ih": (gates, self.input_size), "weight_hh": (gates, self.hidden_size)}

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.hidden_size, 1))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def _zero_state(self, input: Tensor) -> Tensor:
        return input.new_zeros(input.shape[0], self.hidden_size)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, forget_bias={self.forget_bias}"


class LSTMCell(_DenseCell):
    """`nn.LSTMCell` with fused gates. `forget_bias` is a constant added to the forget gate."""

    bias_ih: Tensor | None
    bias_hh: Tensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        forget_bias: float = 0.0,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias)
        self.bias = bias
        shape = (4 * hidden_size,) if bias else None
        shapes = self._weight_shapes() | {"bias_ih": shape, "bias_hh": shape}
        self._add_parameters(shapes, device=device, dtype=dtype)

    def _step(self, input: Tensor, hidden: Tensor, cell: Tensor) -> _State:
        parameters = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        result: _State = _lstm_cell(input, hidden, cell, *parameters, self.forget_bias)
        return result


class LayerNormLSTMCell(_DenseCell):
    """The cell of Ba et al. (2016), with layer norms on both products and on the cell's output.

    The gains start at one and the biases at zero. `bias=False` leaves out both biases.
    """

    bias: Tensor | None
    gain_ih: Tensor
    gain_hh: Tensor
    gain_cell: Tensor
    bias_cell: Tensor | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        forget_bias: float = 0.0,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, forget_bias)
        self.eps = eps
        gates, cell = (4 * hidden_size,), (hidden_size,)
        shapes = self._weight_shapes() | {"bias": gates if bias else None}
        shapes |= {"gain_ih": gates, "gain_hh": gates, "gain_cell": cell}
        shapes |= {"bias_cell": cell if bias else None}
        self._add_parameters(shapes, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, parameter in self.named_parameters():
            if not name.startswith("weight"):
                nn.init.constant_(parameter, 1 if name.startswith("gain") else 0)

    def _step(self, input: Tensor, hidden: Tensor, cell: Tensor) -> _State:
        of_input = functional.linear(input, self.weight_ih)
        of_hidden = functional.linear(hidden, self.weight_hh)
        parameters = (self.gain_ih, self.gain_hh, self.bias, self.gain_cell, self.bias_cell)
        return layer_norm_lstm_gates(
            cell, of_input, of_hidden, *parameters, self.forget_bias, self.eps
        )


class ConvLSTMCell(_Cell):
    """The cell of Shi et al. (2015), for images `[B, C, h, w]` in either memory format.

    One convolution with "same" padding takes the input and the hidden state together. With
    `peephole`, the gates i, f and o also see the cell, through a weight per channel.
    """

    _rank = 4
    weight: Tensor
    bias: Tensor | None
    weight_peephole: Tensor | None

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        kernel_size: int | tuple[int, int],
        bias: bool = True,
        peephole: bool = False,
        forget_bias: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        kernel = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * 2
        if len(kernel) != 2 or any(side < 1 or side % 2 == 0 for side in kernel):
            raise ValueError(
                f"ConvLSTMCell: expected a kernel_size of one or two odd numbers, which keep the "
                f"image's size, but got {kernel_size}"
            )
        self.in_channels = in_channels
        self.hidden_channels = hidden_channels
        self.kernel_size = kernel
        self.padding = tuple(side // 2 for side in kernel)
        self.forget_bias = forget_bias
        shapes: dict[str, tuple[int, ...] | None] = {
            "weight": (4 * hidden_channels, in_channels + hidden_channels, *kernel),
            "bias": (4 * hidden_channels,) if bias else None,
            "weight_peephole": (3, hidden_channels) if peephole else None,
        }
        self._add_parameters(shapes, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(math.prod(self.weight.shape[1:]), 1))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def _zero_state(self, input: Tensor) -> Tensor:
        batch, channels, *plane = input.shape
        # An image of one channel fits either format, and then the weight's decides.
        model = input if channels > 1 else self.weight
        if model.stride(1) == 1:
            return input.new_zeros(batch, *plane, self.hidden_channels).movedim(-1, 1)
        return input.new_zeros(batch, self.hidden_channels, *plane)

    def _step(self, input: Tensor, hidden: Tensor, cell: Tensor) -> _State:
        batch, channels, *plane = input.shape
        expected = (batch, self.hidden_channels, *plane)
        if channels != self.in_channels or hidden.shape != expected:
            raise ValueError(
                f"ConvLSTMCell: expected input of {self.in_channels} channels and a state of shape "
                f"{list(expected)}, but got {list(input.shape)} and {list(hidden.shape)}"
            )
        both = torch.cat((input, hidden), 1)
        gates = functional.conv2d(both, self.weight, None, 1, self.padding)
        return conv_lstm_gates(cell, gates, self.bias, self.weight_peephole, self.forget_bias)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.hidden_channels}, kernel_size={self.kernel_size}, "
            f"peephole={self.weight_peephole is not None}, forget_bias={self.forget_bias}"
        )
