"""Checks the C++ compiler, and finds one that nvcc accepts for the host code of .cu files."""

import os
import re
import shlex
import subprocess
import sys

OLDEST_GCC = 16
# An older one lays out the kernels' arguments otherwise than the C++ compiler does.
OLDEST_HOST_GCC = 12
HOST_GCCS = [f"g++-{version}" for version in reversed(range(OLDEST_HOST_GCC, OLDEST_GCC))]


def cpp_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))  # as PyTorch chooses it


def _objection(command: list[str], oldest_gcc: int) -> str:
    """Why the compiler will not do, or nothing. The command must print the predefined macros."""
    try:
        result = subprocess.run([*command, "-E", os.devnull], capture_output=True, text=True)
    except OSError as error:
        return f"It cannot be run: {error.strerror}."
    if result.returncode != 0:
        return f"It said: {result.stderr.strip()}"
    gcc = re.search(r"#define __GNUC__ (\d+)", result.stdout)
    if gcc and int(gcc[1]) < oldest_gcc and "#define __clang__ " not in result.stdout:
        return f"It is GCC {gcc[1]}."
    return ""


def check_cpp_compiler() -> None:
    compiler = cpp_compiler()
    command = [*compiler, "-std=c++23", "-dM", "-x", "c++"]
    if objection := _objection(command, OLDEST_GCC):
        sys.exit(
            f"torchops needs GCC {OLDEST_GCC} or newer in place of {shlex.join(compiler)}. "
            f"Name it in CXX, as in CXX=g++-{OLDEST_GCC}. {objection}"
        )


def host_compiler_flags(nvcc: str) -> list[str]:
    """Keeps the choice that PyTorch or nvcc would make, if it will do."""
    usual = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    objections = []
    for flags in (usual, *(["-ccbin", name] for name in HOST_GCCS)):
        command = [nvcc, *flags, "-std=c++20", "-Xcompiler=-dM", "-x", "cu"]
        objections.append(_objection(command, OLDEST_HOST_GCC))
        if not objections[-1]:
            return flags
    sys.exit(
        f"torchops: nvcc needs a host compiler that it accepts, from GCC {OLDEST_HOST_GCC} on. "
        "Install one and name it in CC, or set TORCHOPS_CPU_ONLY=1 to build without the GPU "
        f"kernels. The usual one will not do. {objections[0]}"
    )
