"""Loads the compiled library, which registers `torch.ops.torchops`."""

import importlib
import json
from pathlib import Path

import torch

REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir <the source of torchops>"


def check_build(record: dict[str, str | None], torch_version: str, cuda: str | None) -> None:
    """Refuses a PyTorch that the library would meet with undefined symbols."""
    built_torch, built_cuda = str(record["torch"]), record["cuda"]
    same_minor = built_torch.split(".")[:2] == torch_version.split(".")[:2]
    same_cuda = built_cuda is None or built_cuda.split(".")[0] == str(cuda).split(".")[0]
    if not (same_minor and same_cuda):
        raise ImportError(
            f"torchops was built for PyTorch {built_torch} (CUDA {built_cuda}), but this is "
            f"PyTorch {torch_version} (CUDA {cuda}). Build it again with:\n  {REINSTALL}"
        )


def read_build() -> dict[str, str | None]:
    path = Path(__file__).with_name("_build.json")
    if not path.exists():
        raise ImportError(
            f"torchops in {path.parent} is not compiled. Run `pip install -e .` in that checkout, "
            "or leave its folder to use an installed copy."
        )
    record: dict[str, str | None] = json.loads(path.read_text())
    return record


def shorten_calls(name: str) -> None:
    """Reading a call's arguments in PyTorch's general way takes longer than a small kernel."""
    packet = getattr(ops, name)
    overloads = {each: getattr(packet, each) for each in packet.overloads()}
    suffixes = ["" if each == "default" else each for each in overloads]
    for overload, suffix in zip(overloads.values(), suffixes, strict=True):
        overload._op = library.direct_call(name, [suffix], overload._op)
    packet._op = library.direct_call(name, suffixes, packet._op)
    if hasattr(torch.jit, "script"):  # TorchScript knows an operator by this function
        torch.jit._builtins._register_builtin(packet._op, f"torchops::{name}")


BUILD = read_build()
check_build(BUILD, str(torch.__version__), torch.version.cuda)
library = importlib.import_module("torchops._C")

ops = torch.ops.torchops
for operator in library.operator_names():
    shorten_calls(operator)
