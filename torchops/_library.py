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


BUILD = read_build()
check_build(BUILD, str(torch.__version__), torch.version.cuda)
importlib.import_module("torchops._C")

ops = torch.ops.torchops
