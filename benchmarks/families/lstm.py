"""Cases for the LSTM gates, sparse_relu, and the cells in a Python loop."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchops
from benchmarks.case import (
    BF16,
    F16,
    F32,
    Case,
    Function,
    Peer,
    Scale,
    Targets,
    gain,
    label,
    leaf,
    near_floor,
    tiny,
)
from benchmarks.results import BACKWARD, FORWARD, SECOND_ORDER, WITH_BACKWARD

State = tuple[Tensor, Tensor]
STEPS = 16


def _next_cell(cell: Tensor, i: Tensor, u: Tensor, f: Tensor) -> Tensor:
    return torch.addcmul(f.sigmoid() * cell, i.sigmoid(), u.tanh())


def plain_gates4(cell: Tensor, i: Tensor, u: Tensor, f: Tensor, o: Tensor) -> State:
    cell = _next_cell(cell, i, u, f + 1)
    return cell, o.sigmoid() * cell.tanh()


def plain_gates(cell: Tensor, gates: Tensor, bias: Tensor | None) -> State:
    if bias is not None:
        gates = gates + bias.to(gates.dtype)
    return plain_gates4(cell, *gates.chunk(4, -1))


def gates(scale: Scale, rows: int, width: int, dtype: torch.dtype, bias: bool = False) -> Case:
    (rows,) = scale.fit(rows, each=5 * width)
    return Case(
        "lstm_gates",
        label((rows, width), dtype, bias=bias),
        lambda: (
            leaf(rows, width, dtype=dtype),
            leaf(rows, 4 * width, dtype=dtype),
            leaf(4 * width) if bias else None,
        ),
        torchops.lstm_gates,
        [Peer("plain", plain_gates)],
    )


def gates4(scale: Scale, rows: int, width: int, dtype: torch.dtype) -> Case:
    (rows,) = scale.fit(rows, each=5 * width)
    return Case(
        "lstm_gates4",
        label((rows, width), dtype),
        lambda: [leaf(rows, width, dtype=dtype) for _ in range(5)],
        torchops.lstm_gates4,
        [Peer("plain", plain_gates4)],
    )


def plain_split(x: Tensor) -> list[Tensor]:
    return [quarter.contiguous() for quarter in x.chunk(4, -1)]


def plain_concat(*quarters: Tensor) -> Tensor:
    return torch.cat(quarters, -1)


def quarters(scale: Scale, operator: str, rows: int, width: int, dtype: torch.dtype) -> Case:
    """split4 or concat4, of four quarters of `width` columns."""
    (rows,) = scale.fit(rows, each=4 * width)
    widths = [4 * width] if operator == "split4" else [width] * 4
    return Case(
        operator,
        label((rows, width), dtype),
        lambda: [leaf(rows, columns, dtype=dtype) for columns in widths],
        getattr(torchops, operator),
        [Peer("plain", plain_split if operator == "split4" else plain_concat)],
        near_floor(FORWARD, BACKWARD, WITH_BACKWARD, SECOND_ORDER),
        (),
        linear=True,
    )


def plain_sparse_relu(x: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(x, -1, correction=0, keepdim=True)
    return (x - (mean + deviation)).relu_()


def sparse_relu_by_sums(x: Tensor) -> Tensor:
    """Plain sums, which eager PyTorch runs faster than std_mean."""
    centred = x - x.mean(-1, keepdim=True)
    norm = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
    return torch.sub(centred, norm, alpha=x.shape[-1] ** -0.5).relu_()


def sparse_relu(scale: Scale, rows: int, width: int, dtype: torch.dtype) -> Case:
    (rows,) = scale.fit(rows, each=width)
    return Case(
        "sparse_relu",
        label((rows, width), dtype),
        lambda: (leaf(rows, width, dtype=dtype),),
        torchops.sparse_relu,
        [Peer("std_mean", plain_sparse_relu), Peer("sums", sparse_relu_by_sums, compiled=False)],
        # Rounding can put an element on either side of the threshold, and its gradient with it.
        tolerance=3e-2 if dtype == BF16 else 1e-2,
    )


def over_time(step: Function) -> Function:
    """The Python loop. Only its step is compiled, as for sequences whose length varies."""

    def run(cells: nn.ModuleDict, input: Tensor, state: State) -> State:
        for _ in range(STEPS):
            state = step(cells, input, state)
        return state

    return run


def our_step(cells: nn.ModuleDict, input: Tensor, state: State) -> State:
    return cells["ours"](input, state)


def native_step(cells: nn.ModuleDict, input: Tensor, state: State) -> State:
    return cells["native"](input, state)


def _update(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next cell and the output gate before its sigmoid, for PyTorch's order of gates."""
    i, f, u, o = gates.chunk(4, 1)
    return _next_cell(cell, i, u, f), o


def plain_step(cells: nn.ModuleDict, input: Tensor, state: State) -> State:
    own = cells["ours"]
    from_input = F.linear(input, own.weight_ih, own.bias_ih)
    cell, o = _update(from_input + F.linear(state[0], own.weight_hh, own.bias_hh), state[1])
    return o.sigmoid() * cell.tanh(), cell


def layer_norm_step(cells: nn.ModuleDict, input: Tensor, state: State) -> State:
    own = cells["ours"]

    def norm(x: Tensor, gain: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], gain, bias)

    from_input = norm(F.linear(input, own.weight_ih), own.gain_ih, own.bias)
    cell, o = _update(from_input + norm(F.linear(state[0], own.weight_hh), own.gain_hh), state[1])
    return o.sigmoid() * norm(cell, own.gain_cell, own.bias_cell).tanh(), cell


def conv_step(cells: nn.ModuleDict, input: Tensor, state: State) -> State:
    own, (hidden, cell) = cells["ours"], state
    gates = F.conv2d(torch.cat([input, hidden], 1), own.weight, own.bias, padding=1)
    i, f, u, o = gates.chunk(4, 1)
    if own.weight_peephole is None:
        cell = _next_cell(cell, i, u, f)
    else:
        to_i, to_f, to_o = own.weight_peephole[:, :, None, None]
        cell = _next_cell(cell, i.addcmul(to_i, cell), u, f.addcmul(to_f, cell))
        o = o.addcmul(to_o, cell)
    return o.sigmoid() * cell.tanh(), cell


def loop(
    operator: str,
    make_cells: Callable[[], dict[str, nn.Module]],
    peers: list[Peer],
    targets: Targets,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    cl: bool = False,
    note: str = "",
) -> Case:
    """`shape` is that of the state and of each step's input."""

    def inputs() -> tuple[nn.ModuleDict, Tensor, State]:
        cells = nn.ModuleDict(make_cells()).to(dtype)
        if cl:
            cells.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        input, hidden, cell = (leaf(*shape, dtype=dtype, channels_last=cl) for _ in range(3))
        return cells, input, (hidden, cell)

    return Case(
        operator,
        label((STEPS, *shape), dtype, note, cl=cl),
        inputs,
        our_step,
        peers,
        targets,
        (),
        (FORWARD, WITH_BACKWARD, SECOND_ORDER),
        host_bound=True,
        driver=over_time,
        tolerance=5e-3 if dtype == F32 else None,  # cuDNN's convolutions use TF32
    )


TWICE_PLAIN = gain(2, FORWARD, WITH_BACKWARD, over="eager")


def lstm_cell(scale: Scale, batch: int, width: int, dtype: torch.dtype) -> Case:
    _, batch, width = scale.fit(1, batch, width, each=16 * STEPS)

    def make_cells() -> dict[str, nn.Module]:
        ours, native = torchops.LSTMCell(width, width), nn.LSTMCell(width, width)
        native.load_state_dict(dict(ours.named_parameters()), assign=True)
        return {"ours": ours, "native": native}

    peers = [Peer("module", native_step, compiled=False), Peer("plain", plain_step, eager=False)]
    return loop("LSTMCell", make_cells, peers, (), (batch, width), dtype)


def layer_norm_cell(scale: Scale, batch: int, width: int, dtype: torch.dtype) -> Case:
    _, batch, width = scale.fit(1, batch, width, each=16 * STEPS)
    return loop(
        "LayerNormLSTMCell",
        lambda: {"ours": torchops.LayerNormLSTMCell(width, width)},
        [Peer("plain", layer_norm_step)],
        TWICE_PLAIN,
        (batch, width),
        dtype,
    )


def conv_cell(
    scale: Scale, shape: tuple[int, ...], dtype: torch.dtype, cl: bool, peephole: bool
) -> Case:
    shape = scale.fit(*shape, each=16 * STEPS)
    return loop(
        "ConvLSTMCell",
        lambda: {"ours": torchops.ConvLSTMCell(shape[1], shape[1], 3, peephole=peephole)},
        [Peer("plain", conv_step)],
        TWICE_PLAIN,
        shape,
        dtype,
        cl,
        "peephole" if peephole else "",
    )


def cases(scale: Scale) -> Iterator[Case]:
    yield gates(scale, 8192, 2048, BF16)
    yield gates(scale, 8192, 2048, BF16, bias=True)
    yield gates(scale, 8192, 2048, F32)
    yield gates(scale, 8192, 2047, F16, bias=True)
    yield gates(scale, 16384, 650, F32, bias=True)
    yield gates(scale, 300000, 30, BF16, bias=True)
    yield gates(scale, 64, 512, F32, bias=True)
    yield tiny(gates(scale, 2, 4, F32))
    yield gates4(scale, 8192, 2048, BF16)
    yield tiny(gates4(scale, 2, 4, F32))
    for operator in "split4", "concat4":
        yield quarters(scale, operator, 8192, 2048, BF16)
        yield quarters(scale, operator, 16384, 651, F32)
        yield tiny(quarters(scale, operator, 2, 4, F32))

    yield sparse_relu(scale, 8192, 8192, BF16)
    yield sparse_relu(scale, 8192, 8192, F32)
    yield sparse_relu(scale, 8192, 4099, F16)
    yield sparse_relu(scale, 65536, 768, BF16)
    yield sparse_relu(scale, 500000, 50, F32)
    yield sparse_relu(scale, 256, 131072, F32)
    yield tiny(sparse_relu(scale, 2, 8, F32))

    for cell in lstm_cell, layer_norm_cell:
        yield cell(scale, 64, 512, F32)
        yield cell(scale, 64, 512, BF16)
    yield lstm_cell(scale, 8, 128, F32)
    yield conv_cell(scale, (8, 32, 16, 16), F32, cl=False, peephole=False)
    yield conv_cell(scale, (8, 32, 16, 16), BF16, cl=True, peephole=True)
