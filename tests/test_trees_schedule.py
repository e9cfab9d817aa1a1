"""A hand-made schedule cannot make a kernel hang, crash or leave its tensors."""

import faulthandler
import random

import torch
from support.accuracy import assert_identical
from support.procedures import all_tensors
from support.process import run_in_own_process
from support.recording import record_calls
from support.trees import NETWORKS, as_function, network_arguments, random_forest

REFUSALS = (ValueError, TypeError, IndexError, RuntimeError)
SECONDS_BEFORE_A_HANG = 240
FINISHED = "finished"


def corrupted(schedule):
    if schedule.is_floating_point():
        return
    generator, limits = random.Random(0), torch.iinfo(schedule.dtype)
    values = schedule.flatten().tolist()
    wrong = [0, 1, -1, len(values), 70_000, limits.max, limits.min]

    def like(numbers):
        return schedule.new_tensor(numbers).view_as(schedule)

    # Small changes come first: they pass the simplest checks, and make cycles and overlaps.
    for at, value in enumerate(values):
        for other in generator.choice(values), value + 1, generator.choice(wrong):
            yield like([*values[:at], min(other, limits.max), *values[at + 1 :]])
    for _ in range(10):
        yield like(generator.sample(values, len(values)))
    for value in wrong:
        yield torch.full_like(schedule, value)
    for length in 0, 1, len(values) // 2, len(values) - 1:
        yield schedule.flatten()[:length].clone()
    yield random_forest(40, 9).schedule.to(schedule.device)
    yield random_forest(2).schedule.to(schedule.device)
    yield schedule.long()


def recorded(name, dim, device):
    forest = random_forest(4, 1, 3)
    arguments = network_arguments(name, forest, dim, device, torch.float32)
    return record_calls(as_function(name, forest, dim, device), arguments)


def replay_corrupted(device):
    """Ends early only at a device assertion, after which a process cannot use its GPU."""
    faulthandler.dump_traceback_later(SECONDS_BEFORE_A_HANG, exit=True)
    widths = [(name, 5) for name in NETWORKS] + [("RecursiveNN", 130), ("TreeLSTM", 130)]
    backend, replays = torch.get_device_module(device), 0
    for call in [call for name, dim in widths for call in recorded(name, dim, device)]:
        for args, kwargs in call.with_one_tensor_changed(corrupted):
            replays += 1
            try:
                call.operator(*args, **kwargs)
            except REFUSALS as refusal:
                if "INTERNAL ASSERT" in str(refusal):
                    raise
            backend.synchronize()
        assert_identical(all_tensors(call.operator(*call.args, **call.kwargs)), call.outputs)
    assert replays > 100
    print(FINISHED)


def test_corrupted_schedules_raise_or_return(device):
    """In a process of its own, so that a crash or a hang fails only this test."""
    result = run_in_own_process(replay_corrupted, device.type)
    asserted = device.type == "cuda" and "device-side assert" in result.stderr
    assert asserted or (result.returncode, result.stdout.strip()) == (0, FINISHED), result.stderr
