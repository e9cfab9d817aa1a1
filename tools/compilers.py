"""Checks the C++ compiler, and finds one that nvcc accepts for the host code of .cu files."""

import os
import shlex
import subprocess
import sys

OLDEST_GCC = 16
# No CUDA Toolkit that PyTorch is built with accepts a newer one than the first.
OLDER_GCCS = [f"g++-{version}" for version in range(15, 10, -1)]


def _preprocess(command: list[str], language: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [*command, "-E", "-x", language, os.devnull], capture_output=True, text=True
        )
    except OSError as error:
        sys.exit(f"torchops: cannot run the compiler {command[0]}: {error.strerror}.")


def check_cpp_compiler() -> None:
    compiler = os.environ.get("CXX", "c++")  # as PyTorch chooses it
    result = _preprocess([*shlex.split(compiler), "-std=c++23", "-dM"], "c++")
    macros = dict(line.split(" ", 2)[1:] for line in result.stdout.splitlines() if "__" in line)
    if "__clang__" not in macros and int(macros.get("__GNUC__", 0)) < OLDEST_GCC:
        found = f"is GCC {macros['__GNUC__']}" if "__GNUC__" in macros else "does not take C++23"
        sys.exit(
            f"torchops needs GCC {OLDEST_GCC} or newer, but {compiler} {found}. "
            f"Name another in CXX, as in CXX=g++-{OLDEST_GCC}."
        )


def host_compiler_flags(nvcc: str) -> list[str]:
    """Keeps the choice that PyTorch or nvcc would make, if nvcc accepts it."""
    usual = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    refusals = []
    for flags in (usual, *(["-ccbin", name] for name in OLDER_GCCS)):
        result = _preprocess([nvcc, *flags, "-std=c++20"], "cu")
        if result.returncode == 0:
            return flags
        refusals.append(result.stderr.strip())
    sys.exit(
        f"torchops: nvcc accepts neither its usual host compiler nor {' nor '.join(OLDER_GCCS)}. "
        "Install a GCC that this CUDA Toolkit supports and name it in CC, "
        f"or set TORCHOPS_CPU_ONLY=1 to build without the GPU kernels. nvcc said:\n{refusals[0]}"
    )
