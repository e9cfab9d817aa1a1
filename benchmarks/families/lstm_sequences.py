"""Cases for torchops.LSTM. A label's sizes are T, B and H, and the input has H features too.

No peer is compiled: torch.compile refuses nn.LSTM, and would unroll a loop over time. Cases are
grouped into operators so that the report's geometric means are the figures that matter.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchops
from benchmarks.case import BF16, F16, F32, GPU_SCALE, Case, Peer, Scale, gain, label, leaf
from benchmarks.results import FORWARD, SECOND_ORDER, WITH_BACKWARD, Target

Shape = tuple[int, ...]

SHAPES = [
    (256, 16, 128),
    (256, 64, 256),
    (512, 32, 512),
    (1024, 16, 768),
    (128, 128, 1024),
    (64, 1024, 256),
    (256, 1, 256),
]
UNROUND_SHAPES = [(100, *sizes) for sizes in itertools.product((1, 20, 200), (100, 200, 650, 1500))]
NARROW_SHAPES = [(200, 8, 16), (200, 64, 64), (32, 4000, 40)]
CPU_NARROW_SHAPES = [(56, 112, 6), (56, 112, 50)]
CPU_SHAPES = [(128, 16, 128), (64, 64, 256), (32, 32, 512), (35, 20, 200), (256, 1, 256)]
# A peer that loops on the host takes over a millisecond a step, so its sequences are kept short.
LONGEST_LOOP = 256
# Rounding adds up along time, and float32 is TF32 on both sides.
TOLERANCES = {F32: 1e-2, F16: 1e-2, BF16: 5e-2}
VARIANTS = {"2 layers": {"num_layers": 2}, "2 directions": {"bidirectional": True}}
MASKS = {"recurrent_dropout": 0.25, "zoneout": 0.1}
ADDITIONS = ("lengths", "resets", *MASKS)


class Twins(nn.Module):
    """Two LSTMs with the same parameters, which `other` has laid out as it likes."""

    def __init__(self, ours: nn.Module, other: nn.Module) -> None:
        super().__init__()
        for name, parameter in other.named_parameters():
            setattr(ours, name, parameter)
        self.ours, self.other = ours, other


def run_ours(twins: Twins, x: Tensor) -> Any:
    return twins.ours(x)


def run_other(twins: Twins, x: Tensor, *_: Any) -> Any:
    # cuDNN has a backward only in training mode, and a leaner forward outside it.
    twins.other.training = torch.is_grad_enabled()
    return twins.other(x)


def run_without(backend: Any, twins: Twins, x: Tensor) -> Any:
    enabled, backend.enabled = backend.enabled, False
    try:
        return twins.other(x)
    finally:
        backend.enabled = enabled


NN_LSTM = Peer("nn.LSTM", run_other, compiled=False, twice_differentiable=False)
WITHOUT_CUDNN = Peer("no cuDNN", partial(run_without, torch.backends.cudnn), compiled=False)
WITHOUT_ONEDNN = Peer(
    "no oneDNN", partial(run_without, torch.backends.mkldnn), compiled=False, cpu_only=True
)


def first_order(operator: str, shape: Shape, dtype: torch.dtype, variant: str = "") -> Case:
    _, batch, size = shape

    def inputs() -> tuple[Twins, Tensor]:
        settings = {"dtype": dtype, **VARIANTS.get(variant, {})}
        twins = Twins(torchops.LSTM(size, size, **settings), nn.LSTM(size, size, **settings))
        return twins, leaf(*shape, dtype=dtype)

    return Case(
        operator,
        label(shape, dtype, variant),
        inputs,
        run_ours,
        [NN_LSTM, WITHOUT_ONEDNN],
        gpu_targets=gain(3, FORWARD) if batch == 1 else (),
        cpu_targets=(),
        passes=(FORWARD, WITH_BACKWARD),
        tolerance=TOLERANCES[dtype],
    )


def second_order(shape: Shape) -> Case:
    return replace(
        first_order("LSTM second order", shape, F32),
        peers=[WITHOUT_CUDNN, WITHOUT_ONEDNN],
        gpu_targets=gain(30, SECOND_ORDER),
        cpu_targets=gain(3, SECOND_ORDER),
        passes=(SECOND_ORDER,),
        host_bound=True,
    )


def layer_norm_loop(lstm: nn.Module, x: Tensor) -> Any:
    """All that does not depend on the state is done before the loop."""
    gates, size = (4 * lstm.hidden_size,), (lstm.hidden_size,)
    bias = lstm.bias_ih_l0 + lstm.bias_hh_l0
    of_inputs = F.layer_norm(F.linear(x, lstm.weight_ih_l0), gates, lstm.gain_ih_l0, bias)
    hidden = cell = x.new_zeros(x.shape[1], *size)
    outputs = []
    for of_input in of_inputs:
        of_hidden = F.layer_norm(F.linear(hidden, lstm.weight_hh_l0), gates, lstm.gain_hh_l0)
        i, f, u, o = (of_input + of_hidden).chunk(4, 1)
        cell = torch.addcmul(f.sigmoid() * cell, i.sigmoid(), u.tanh())
        normalised = F.layer_norm(cell, size, lstm.gain_cell_l0, lstm.bias_cell_l0)
        hidden = o.sigmoid() * normalised.tanh()
        outputs.append(hidden)
    return torch.stack(outputs), (hidden[None], cell[None])


def layer_norm(shape: Shape, dtype: torch.dtype) -> Case:
    def inputs() -> tuple[nn.Module, Tensor]:
        lstm = torchops.LSTM(shape[2], shape[2], layer_norm=True, dtype=dtype)
        # At a gain of one, rounding errors grow along time until no two runs can be compared.
        nn.init.constant_(lstm.gain_hh_l0, 0.25)
        return lstm, leaf(*shape, dtype=dtype)

    return Case(
        "LSTM layer_norm",
        label(shape, dtype),
        inputs,
        lambda lstm, x: lstm(x),
        [Peer("loop", layer_norm_loop, compiled=False, twice_differentiable=False)],
        gpu_targets=gain(5, FORWARD, WITH_BACKWARD),
        cpu_targets=(),
        passes=(FORWARD, WITH_BACKWARD),
        tolerance=TOLERANCES[dtype],
    )


class Surcharge(Case):
    """An addition, whose peer is torchops.LSTM without it. It may cost 15% more time."""

    def targets(self, quantity: str, gpu: bool) -> list[Target]:
        return [Target("plain", round(1 / 1.15, 2))] if quantity in self.passes else []


def addition(name: str, shape: Shape, dtype: torch.dtype) -> Case:
    steps, batch, size = shape

    def inputs() -> tuple[Twins, Tensor, Tensor | None, Tensor | None]:
        make = partial(torchops.LSTM, size, size, dtype=dtype)
        twins = Twins(make(**{name: MASKS[name]} if name in MASKS else {}), make())
        lengths = torch.randint(steps // 2, steps + 1, (batch,)) if name == "lengths" else None
        resets = torch.rand(steps, batch) < 0.02 if name == "resets" else None
        return twins, leaf(*shape, dtype=dtype), lengths, resets

    return Surcharge(
        "LSTM additions",
        label(shape, dtype, name.removeprefix("recurrent_")),
        inputs,
        lambda twins, x, lengths, resets: twins.ours(x, lengths=lengths, resets=resets),
        [replace(NN_LSTM, name="plain")],
        passes=(FORWARD, WITH_BACKWARD),
        tolerance=math.inf,  # the two sides are not meant to agree
    )


def shortened(shape: Shape) -> Shape:
    return (min(shape[0], LONGEST_LOOP), *shape[1:])


def gpu_cases() -> Iterator[Case]:
    for dtype in F32, F16, BF16:
        operator = f"LSTM {str(dtype).removeprefix('torch.')}"
        yield from (first_order(operator, shape, dtype) for shape in SHAPES)
    for dtype, shape in itertools.product((F32, F16, BF16), UNROUND_SHAPES):
        yield first_order("LSTM unround sizes", shape, dtype)
    for dtype, shape in itertools.product((F32, F16), NARROW_SHAPES):
        yield first_order("LSTM few units", shape, dtype)
    for variant, dtype, shape in itertools.product(VARIANTS, (F32, F16, BF16), SHAPES[:3]):
        yield first_order(f"LSTM {variant}", shape, dtype, variant)
    for name, (shape, dtype) in itertools.product(
        ADDITIONS, zip(SHAPES, (F16, F32, BF16), strict=False)
    ):
        yield addition(name, shape, dtype)
    for shape, dtype in zip(SHAPES, (F32, F16, BF16), strict=False):
        yield layer_norm(shortened(shape), dtype)
    yield layer_norm(SHAPES[4], BF16)
    yield from (second_order(shortened(shape)) for shape in SHAPES)


def cpu_cases(scale: Scale) -> Iterator[Case]:
    """Shrinking the GPU's shapes would leave every batch at two rows, so the CPU has its own."""

    def fitted(steps: int, batch: int, size: int) -> tuple[int, int, int]:
        batch, steps, size = scale.fit(batch, steps, size, each=2)
        return steps, batch, size

    shapes = [fitted(*shape) for shape in CPU_SHAPES]
    yield from (first_order("LSTM float32", shape, F32) for shape in shapes)
    yield from (first_order("LSTM few units", fitted(*shape), F32) for shape in CPU_NARROW_SHAPES)
    yield first_order("LSTM bfloat16", shapes[1], BF16)
    yield from (first_order(f"LSTM {variant}", shapes[0], F32, variant) for variant in VARIANTS)
    yield from (addition(name, shapes[0], F32) for name in ADDITIONS)
    yield layer_norm(shapes[0], F32)
    yield from map(second_order, shapes)


def cases(scale: Scale) -> Iterator[Case]:
    return gpu_cases() if scale == GPU_SCALE else cpu_cases(scale)
