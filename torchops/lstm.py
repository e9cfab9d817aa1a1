"""An LSTM over whole sequences, in PyTorch's gate order (i, f, u, o)."""

import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchops._library import ops

_State = tuple[Tensor, Tensor]
_Lengths = Tensor | Sequence[int]
_lstm_stack = ops._lstm_stack.default

# What `repr` leaves out while it has this value.
_DEFAULTS = {
    "proj_size": 0,
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0,
    "bidirectional": False,
    "layer_norm": False,
    "recurrent_dropout": 0,
    "zoneout": 0,
    "eps": 1e-5,
}


def lstm_layer(
    input: Tensor,
    hidden: Tensor | None,
    cell: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    weight_hr: Tensor | None = None,
    gain_ih: Tensor | None = None,
    gain_hh: Tensor | None = None,
    gain_cell: Tensor | None = None,
    bias_cell: Tensor | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    recurrent_mask: Tensor | None = None,
    zoneout_mask: Tensor | None = None,
    batch_sizes: Sequence[int] = (),
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """One layer of `LSTM`, in D = 1 or 2 directions: `(output, last_hidden, last_cell)`.

    Args:
        input: `[T, B, I]`, or the `[N, I]` data of a `PackedSequence`, with its `batch_sizes`.
            The output has D·P features in place of I, where P is H unless there is a projection.
        hidden, cell: `[D, B, P]` and `[D, B, H]`. `None` stands for zeros.
        weight_ih, weight_hh, bias: `[D, 4H, I]`, `[D, 4H, P]` and `[D, 4H]`.
        weight_hr: `[D, P, H]`, the projection.
        gain_ih, gain_hh, gain_cell: `[D, 4H]`, `[D, 4H]` and `[D, H]`. Together they select the
            cell of `LayerNormLSTMCell`, which also takes `bias_cell`, `[D, H]`, and `eps`.
        lengths: `[B]` integers from 0 to T, on the input's device or the CPU. Past its length, a
            row outputs zeros and keeps its state.
        resets: `[T, B]` flags that zero a row's state before a step. For one direction only.
        recurrent_mask: `[D, B, P]`, multiplies the hidden state where it meets `weight_hh`.
        zoneout_mask: of the output's shape; the share of the previous hidden state that is kept.
            Neither mask is differentiated.
    """
    result: tuple[Tensor, Tensor, Tensor] = ops.lstm_layer.default(
        *(input, hidden, cell, weight_ih, weight_hh, bias, weight_hr),
        *(gain_ih, gain_hh, gain_cell, bias_cell),
        *(lengths, resets, recurrent_mask, zoneout_mask, batch_sizes, eps),
    )
    return result


def _check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"LSTM: expected {name} of type {kind.__name__}, but got {value!r}")


def _probability(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"LSTM: expected {name} to be a number from 0 to 1, but got {value!r}")
    return float(value)


def _reordered(state: _State, rows: Tensor | None) -> _State:
    if rows is None:
        return state
    return state[0].index_select(1, rows), state[1].index_select(1, rows)


class LSTM(nn.Module):
    """`nn.LSTM`, with its arguments, `state_dict` and results, and derivatives of any order.

    Args:
        layer_norm: uses the cell of `LayerNormLSTMCell`, with `eps`. Each layer and direction gains
            the parameters `gain_ih`, `gain_hh`, `gain_cell` and, with `bias`, `bias_cell`.
        recurrent_dropout: in training, drops this share of the hidden units where they enter the
            next step, with one mask for a whole sequence.
        zoneout: the probability that a hidden unit keeps its value at a step. In evaluation, each
            unit keeps that share of its value.
    """

    # torch.compile refuses every subclass of nn.LSTM, so this is not one.
    mode = "LSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = _probability("dropout", dropout)
        self.bidirectional = bidirectional
        self.proj_size = proj_size
        self.layer_norm = layer_norm
        self.recurrent_dropout = _probability("recurrent_dropout", recurrent_dropout)
        self.zoneout = _probability("zoneout", zoneout)
        self.eps = eps
        self._check_settings()

        # For each layer, and each kind of parameter, its name in every direction.
        self._names: list[dict[str, list[str]]] = []
        for layer in range(num_layers):
            shapes = self._parameter_shapes(layer)
            suffixes = [f"_l{layer}", f"_l{layer}_reverse"][: self._directions]
            self._names.append({kind: [kind + suffix for suffix in suffixes] for kind in shapes})
            for suffix in suffixes:
                for kind, shape in shapes.items():
                    tensor = torch.empty(shape, device=device, dtype=dtype)
                    self.register_parameter(kind + suffix, nn.Parameter(tensor))
        self.reset_parameters()

    def _check_settings(self) -> None:
        for name in "bias", "batch_first", "layer_norm":
            _check_type(name, getattr(self, name), bool)
        for name in "input_size", "hidden_size":
            _check_type(name, getattr(self, name), int)
        for name in "input_size", "hidden_size", "num_layers":
            if (value := getattr(self, name)) <= 0:
                raise ValueError(f"LSTM: expected a positive {name}, but got {value}")
        if not 0 <= self.proj_size < self.hidden_size:
            raise ValueError(
                f"LSTM: expected a proj_size below hidden_size, {self.hidden_size}, or 0 for no "
                f"projection, but got {self.proj_size}"
            )
        if self.dropout and self.num_layers == 1:
            warnings.warn(
                f"LSTM: dropout={self.dropout} acts between layers, so it does nothing with "
                "num_layers=1. recurrent_dropout acts between steps.",
                stacklevel=3,
            )

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def _state_size(self) -> int:
        return self.proj_size or self.hidden_size

    def _parameter_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        gates, cell = (4 * self.hidden_size,), (self.hidden_size,)
        features = self._directions * self._state_size if layer else self.input_size
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (*gates, features),
            "weight_hh": (*gates, self._state_size),
        }
        if self.bias:
            shapes |= {"bias_ih": gates, "bias_hh": gates}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, *cell)
        if self.layer_norm:
            shapes |= {"gain_ih": gates, "gain_hh": gates, "gain_cell": cell}
            if self.bias:
                shapes["bias_cell"] = cell
        return shapes

    def reset_parameters(self) -> None:
        """Draws what `nn.LSTM` draws. A layer norm's gains start at one, and its bias at zero."""
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if "gain_" in name:
                nn.init.ones_(parameter)
            elif "bias_cell" in name:
                nn.init.zeros_(parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Does nothing: unlike cuDNN, the kernels do not need the parameters in one buffer."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        return [
            [getattr(self, names[direction]) for names in layer.values()]
            for layer in self._names
            for direction in range(self._directions)
        ]

    @overload
    def forward(
        self,
        input: Tensor,
        hx: _State | None = None,
        *,
        lengths: _Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, _State]: ...

    @overload
    def forward(
        self, input: PackedSequence, hx: _State | None = None
    ) -> tuple[PackedSequence, _State]: ...

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: _State | None = None,
        *,
        lengths: _Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, _State]:
        """Returns `(output, (hidden, cell))`, as `nn.LSTM` does.

        Args:
            lengths: the number of real steps in each row of a padded input. The output after them
                is zero, and the state returned is that of the last one.
            resets: flags, of the input's shape without its features, that zero a row's state
                before a step. For one direction only.
        """
        if isinstance(input, PackedSequence):
            if lengths is not None or resets is not None:
                raise ValueError("LSTM: lengths and resets need padded input, not a PackedSequence")
            if torch.compiler.is_compiling():
                # A graph would hold the batch sizes as constants, and so serve only one batch.
                return torch.compiler.disable(self._run_packed)(input, hx)  # type: ignore[no-any-return]
            return self._run_packed(input, hx)

        if not isinstance(input, Tensor):
            raise TypeError(
                f"LSTM: expected a tensor or a PackedSequence, but got {type(input).__name__}"
            )
        if input.dim() not in (2, 3):
            raise ValueError(
                f"LSTM: expected input of 3 dimensions, or 2 without a batch, but got "
                f"{list(input.shape)}"
            )
        if resets is not None:
            self._check_resets(resets, input)
        if lengths is not None and not isinstance(lengths, Tensor):
            # PyTorch takes an empty list for floats.
            lengths = torch.tensor(
                lengths, dtype=None if input.numel() else torch.int64, device="cpu"
            )
        if input.dim() == 2:
            return self._run_unbatched(input, hx, lengths, resets)

        if self.batch_first:
            input = input.transpose(0, 1)
            resets = None if resets is None else resets.t()
        self._check_state(hx, input.shape[1])
        output, state = self._run_layers(input, hx, lengths, resets)
        return output.transpose(0, 1) if self.batch_first else output, state

    def _run_unbatched(
        self, input: Tensor, hx: _State | None, lengths: Tensor | None, resets: Tensor | None
    ) -> tuple[Tensor, _State]:
        self._check_state(hx)
        output, (hidden, cell) = self._run_layers(
            input.unsqueeze(1),
            None if hx is None else (hx[0].unsqueeze(1), hx[1].unsqueeze(1)),
            None if lengths is None else torch.atleast_1d(lengths),
            None if resets is None else resets.unsqueeze(1),
        )
        return output.squeeze(1), (hidden.squeeze(1), cell.squeeze(1))

    def _run_packed(
        self, input: PackedSequence, hx: _State | None
    ) -> tuple[PackedSequence, _State]:
        data, sizes, sorted_rows, unsorted_rows = input
        if data.dim() != 2:
            raise RuntimeError(
                f"LSTM: expected packed input of 2 dimensions, but got {list(data.shape)}"
            )
        batch_sizes = sizes.tolist()
        self._check_state(hx, batch_sizes[0])
        hx = None if hx is None else _reordered(hx, sorted_rows)
        output, state = self._run_layers(data, hx, None, None, batch_sizes)
        packed = PackedSequence(output, sizes, sorted_rows, unsorted_rows)
        return packed, _reordered(state, unsorted_rows)

    def _run_layers(
        self,
        input: Tensor,
        hx: _State | None,
        lengths: Tensor | None,
        resets: Tensor | None,
        batch_sizes: Sequence[int] = (),
    ) -> tuple[Tensor, _State]:
        """Takes time-major or packed input, and a state that has been checked."""
        # Each is read on every call, because pruning, parametrizations and sharding replace them.
        parameters = [
            getattr(self, name)
            for layer in self._names
            for names in layer.values()
            for name in names
        ]
        self._check_input(input, parameters[0].dtype)
        output, hidden, cell = _lstm_stack(
            input,
            *(hx or (None, None)),
            parameters,
            *(bool(self.bidirectional), self.bias, self.proj_size > 0, self.layer_norm),
            *(lengths, resets, batch_sizes),
            *(self.dropout, self.recurrent_dropout, self.zoneout, self.training, self.eps),
        )
        return output, (hidden, cell)

    # These checks raise the types that nn.LSTM raises.

    def _check_input(self, input: Tensor, dtype: torch.dtype) -> None:
        if input.dtype != dtype and not torch.is_autocast_enabled(input.device.type):
            raise ValueError(
                f"LSTM: expected input of the parameters' dtype, {dtype}, but got {input.dtype}"
            )
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"LSTM: expected input with input_size = {self.input_size} features, but got "
                f"{input.shape[-1]}"
            )
        if input.shape[0] == 0:
            raise RuntimeError("LSTM: expected input of at least one step, but got none")

    def _check_state(self, hx: _State | None, *batch: int) -> None:
        if hx is None:
            return
        if isinstance(hx, Tensor) or len(hx) != 2:
            came = "one tensor" if isinstance(hx, Tensor) else f"a sequence of {len(hx)}"
            raise RuntimeError(f"LSTM: expected hx to be a pair (hidden, cell), but got {came}")
        rows = (self.num_layers * self._directions, *batch)
        parts = ("hidden", hx[0], self._state_size), ("cell", hx[1], self.hidden_size)
        for name, state, size in parts:
            if not isinstance(state, Tensor):
                raise TypeError(
                    f"LSTM: expected the {name} state in hx to be a tensor, but got "
                    f"{type(state).__name__}"
                )
            if state.shape != (*rows, size):
                raise RuntimeError(
                    f"LSTM: expected the {name} state in hx to have shape {[*rows, size]}, but got "
                    f"{list(state.shape)}"
                )

    def _check_resets(self, resets: Tensor, input: Tensor) -> None:
        if self.bidirectional:
            raise ValueError("LSTM: resets need one direction, but this LSTM is bidirectional")
        _check_type("resets", resets, Tensor)
        if resets.shape != input.shape[:-1]:
            raise ValueError(
                f"LSTM: expected resets of shape {list(input.shape[:-1])}, which is the input's "
                f"without its features, but got {list(resets.shape)}"
            )

    def extra_repr(self) -> str:
        changed = (name for name, default in _DEFAULTS.items() if getattr(self, name) != default)
        settings = (f"{name}={getattr(self, name)}" for name in changed)
        return ", ".join([str(self.input_size), str(self.hidden_size), *settings])
