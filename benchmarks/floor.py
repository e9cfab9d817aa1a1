"""The floor: plain ATen calls that move as many bytes as a pass must."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Case
from benchmarks.meters import Meter
from benchmarks.passes import Call, differentiable, tensors_in
from benchmarks.results import BACKWARD, FORWARD, GRAD_GRAD, SECOND_ORDER, WITH_BACKWARD

_STAGES = {WITH_BACKWARD: (FORWARD, BACKWARD), SECOND_ORDER: (FORWARD, BACKWARD, GRAD_GRAD)}
# Traffic this lopsided may be matched by a read or a fill; anything else only by a copy.
_DOMINANCE = 3
_ONLY_READING = 20
# Below this many bytes, ATen's sums are bound by their own latency.
_LEAST_FOR_SUMS = 2**24
_ROW = 4096


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def traffic(case: Case, inputs: Sequence[Any]) -> dict[str, tuple[int, int]]:
    """The bytes that the forward and each backward must read and write."""
    outputs = case.driver(case.ours)(*inputs)
    read = _size(tensors_in(inputs)) if case.read_bytes is None else case.read_bytes
    reread = 0 if case.linear else read
    leaves, roots = _size(differentiable(inputs)), _size(differentiable(outputs))
    second_gradients = roots if case.linear else roots + leaves
    return {
        FORWARD: (read, _size(tensors_in(outputs))),
        BACKWARD: (reread + roots, leaves),
        GRAD_GRAD: (leaves if case.linear else read + roots + leaves, second_gradients),
    }


class Floor:
    """Times the floor of each pass of one case."""

    def __init__(self, case: Case, inputs: Sequence[Any], meter: Meter) -> None:
        self._meter = meter
        self._traffic = traffic(case, inputs)
        # The stages share a buffer, as a backward shares the forward's inputs and so its cache.
        longest = max(sum(pair) for pair in self._traffic.values())
        self._buffer = torch.rand(longest // 4 + 1, device=meter.device)
        self._fastest: dict[tuple[int, int], tuple[float, Call]] = {}

    def time(self, name: str) -> float:
        stages = [self._stage(*self._traffic[stage]) for stage in _STAGES.get(name, (name,))]
        if len(stages) == 1:
            return stages[0][0]
        return self._meter.time(lambda: [call() for _, call in stages])

    def _stage(self, read: int, written: int) -> tuple[float, Call]:
        if (read, written) not in self._fastest:
            timed = [(self._meter.time(call), call) for call in self._candidates(read, written)]
            self._fastest[read, written] = min(timed, key=lambda pair: pair[0])
        return self._fastest[read, written]

    def _candidates(self, read: int, written: int) -> list[Call]:
        # Whole vectors only: ATen's kernels slow down on a misaligned half.
        half = max((read + written) // 8 // 64 * 64, 1)
        whole = self._buffer[: 2 * half]
        source, target = whole.chunk(2)
        calls: list[Call] = [partial(target.copy_, source), partial(torch.neg, source, out=target)]
        if read >= max(_ONLY_READING * written, _LEAST_FOR_SUMS):
            calls.clear()  # a copy would leave much of its writing in the cache, still undone
        if read >= _DOMINANCE * written:
            calls.append(whole.sum)
            if len(whole) >= 64 * _ROW:  # row sums need no second stage across blocks
                calls.append(partial(whole[: len(whole) // _ROW * _ROW].view(-1, _ROW).sum, 1))
        if written >= _DOMINANCE * read:
            calls.append(partial(whole.fill_, 0.3))
        return calls
