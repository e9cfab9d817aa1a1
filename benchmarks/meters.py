"""Clocks and memory gauges for a CPU and for a GPU. Times are in microseconds."""

import gc
import platform
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, repeat
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.passes import Call

_PROFILED_CALLS = 5


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection would spoil a timing, and what it frees can invalidate a graph capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def saved_bytes(forward: Call) -> int:
    """The memory that autograd holds on to for the backward pass, inputs included."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(storage.nbytes() for storage in storages.values())


class Meter:
    """Measures on the CPU, spending about `budget` microseconds on each figure."""

    device = "cpu"
    gpu = False

    def __init__(self, budget: float) -> None:
        self.budget = budget

    def hardware(self) -> str:
        listing = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", listing.read_text() if listing.exists() else "")
        threads = torch.get_num_threads()
        name = model[1] if model else platform.machine()
        name += f", {torch.backends.cpu.get_cpu_capability()}"
        return f"{name}, {threads} thread{'s' if threads > 1 else ''}"

    def synchronize(self) -> None:
        """Waits for work that is under way, of which a CPU has none."""

    def release(self) -> None:
        """Gives back cached memory, of which a CPU has none."""

    def is_usable(self) -> bool:
        """Whether this process can go on measuring after an error."""
        return True

    def time(self, call: Call) -> float:
        """The figure that is compared with the floor."""
        return self.wall_time(call)

    def wall_time(self, call: Call) -> float:
        """The time per call of calls made back to back: the median of a few batches."""

        def batch(count: int) -> float:
            self.synchronize()
            start = time.perf_counter()
            for _ in repeat(None, count):
                call()
            self.synchronize()
            return (time.perf_counter() - start) * 1e6 / count

        call()
        with _collector_paused():
            affordable = int(self.budget / batch(1))
            batches = min(max(affordable, 3), 7)
            return statistics.median(batch(max(affordable // batches, 1)) for _ in range(batches))

    def peak_bytes(self, call: Call) -> int:
        """The most that one call allocates at a time, its results included."""
        with torch.autograd.profiler.profile(profile_memory=True) as recording:
            call()
        assert recording.kineto_results is not None
        changes = sorted(
            (event.start_ns(), event.nbytes())
            for event in recording.kineto_results.events()
            if event.name() == "[memory]"
        )
        return max(accumulate((size for _, size in changes), initial=0))

    def kernels(self, call: Call) -> list[tuple[str, float, float]]:
        """For each operator of a call: its name, how often it runs, and its total time."""
        return [
            (event.key, event.count / _PROFILED_CALLS, event.self_cpu_time_total / _PROFILED_CALLS)
            for event in self._profile(call, ProfilerActivity.CPU).key_averages()
        ]

    def _profile(self, call: Call, activity: ProfilerActivity) -> profile:
        call()
        self.synchronize()
        with profile(activities=[activity], acc_events=True) as recording:
            for _ in range(_PROFILED_CALLS):
                call()
            self.synchronize()
        return recording


class GpuMeter(Meter):
    """Measures on the current GPU. Make it before any tensor that it is to see."""

    device = "cuda"
    gpu = True
    _FEWEST_REPLAYS, _MOST_REPLAYS = 5, 31
    # No operator fills int16, so the flush can be told apart in a profile.
    _FLUSH_KERNEL = "FillFunctor<short>"

    def __init__(self, budget: float) -> None:
        super().__init__(budget)
        # The default stream cannot be captured, and autograd returns to the stream on which each
        # leaf and node was made. So the whole process lives on one side stream.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self._properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        # Several times any L2 cache, and slow enough to fill that the host stays ahead.
        self._flush_buffer = torch.empty(2**27, dtype=torch.int16, device=self.device)
        self._events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in range(self._MOST_REPLAYS)
        ]
        # PyTorch's allocator and generator do not recover from a capture that did not end.
        self._unfinished_capture: torch.cuda.CUDAGraph | None = None

    def hardware(self) -> str:
        return str(self._properties.name)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        # Freeing is slow, but the pools of old graphs pile up and a capture cannot reclaim them.
        if torch.cuda.memory_reserved() > self._properties.total_memory / 4:
            torch.cuda.empty_cache()

    def is_usable(self) -> bool:
        try:
            self.synchronize()
        except RuntimeError:
            return False
        return self._unfinished_capture is None

    def time(self, call: Call) -> float:
        """The median time of the call replayed as a graph, each time after flushing L2."""
        call()
        with _collector_paused():
            graph = self._capture(call)
            estimate = self._replay(graph, 2)[-1]  # the first replay uploads the graph
            affordable = int(self.budget / max(estimate, 1))
            count = min(max(affordable, self._FEWEST_REPLAYS), self._MOST_REPLAYS)
            return statistics.median(self._replay(graph, count))

    def _capture(self, call: Call) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would empty the allocator's cache each time, which outlasts the timing.
        self.synchronize()
        self.release()
        graph = self._unfinished_capture = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
            self._unfinished_capture = None
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
        for start, end in self._events[:count]:
            self._flush_buffer.fill_(1)
            start.record(self._stream)
            graph.replay()
            end.record(self._stream)
        self.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in self._events[:count]]

    def peak_bytes(self, call: Call) -> int:
        call()  # cuBLAS takes its workspace on first use
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)

    def kernels(self, call: Call) -> list[tuple[str, float, float]]:
        recording = self._profile(
            lambda: (self._flush_buffer.fill_(1), call()), ProfilerActivity.CUDA
        )
        return [
            (event.key, event.count / _PROFILED_CALLS, event.device_time_total / _PROFILED_CALLS)
            for event in recording.key_averages()
            if event.device_type == DeviceType.CUDA and self._FLUSH_KERNEL not in event.key
        ]
