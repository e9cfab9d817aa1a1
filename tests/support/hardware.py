"""Running the kernels that other hardware would run."""

import importlib
from contextlib import contextmanager

import pytest
import torch

import torchops
from support.process import run_in_own_process

INSTRUCTION_SETS = {"default": "baseline", "avx2": "AVX2"}
older_instruction_sets = pytest.mark.parametrize("capability", INSTRUCTION_SETS)


@contextmanager
def portable_kernels():
    """GPU kernels take the paths and the shared-memory limit of compute capability 8.x."""
    torchops._C.force_portable_kernels(True)
    try:
        yield
    finally:
        torchops._C.force_portable_kernels(False)


def _run_as(instruction_set, module, name):
    assert torchops._C.instruction_set() == instruction_set
    torch.manual_seed(0)
    getattr(importlib.import_module(module), name)()


def check_under_instruction_set(capability, check):
    """Calls a module-level function in a process whose CPU kernels use that instruction set."""
    if capability == "avx2" and torchops._C.instruction_set() == "baseline":
        pytest.skip("needs a CPU with AVX2")
    names = INSTRUCTION_SETS[capability], check.__module__, check.__name__
    result = run_in_own_process(_run_as, *names, ATEN_CPU_CAPABILITY=capability)
    assert result.returncode == 0, result.stderr
