"""Builds the extension against the installed PyTorch.

TORCHOPS_CPU_ONLY=1 leaves out the CUDA kernels; TORCH_CUDA_ARCH_LIST chooses their GPUs.
"""

import json
import os
import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup

ROOT = Path(__file__).parent.resolve()
COMPILERS = runpy.run_path(str(ROOT / "tools" / "compilers.py"))
OLDEST_TORCH = "2.11"
# Code for x.0 also runs on x.1 and up, and the last entry's PTX on later GPUs.
DEFAULT_ARCHITECTURES = ["8.0", "9.0", "10.0", "12.0"]


def torch_minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def use_cuda() -> bool:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    if os.environ.get("TORCHOPS_CPU_ONLY", "0") != "0" or torch.version.cuda is None:
        return False
    if CUDA_HOME is None or not (Path(CUDA_HOME) / "bin" / "nvcc").exists():
        sys.exit(
            f"torchops: PyTorch {torch.__version__} has CUDA {torch.version.cuda}, but nvcc was "
            "not found. Install that CUDA Toolkit and put nvcc on the PATH or set CUDA_HOME; "
            "or set TORCHOPS_CPU_ONLY=1 to build without the GPU kernels."
        )
    return True


def choose_architectures() -> None:
    """PyTorch builds for the visible GPUs, and fails if there is none."""
    import torch

    if os.environ.get("TORCH_CUDA_ARCH_LIST") or torch.cuda.is_available():
        return
    toolkit = tuple(int(part) for part in str(torch.version.cuda).split(".")[:2])
    known = DEFAULT_ARCHITECTURES if toolkit >= (12, 8) else DEFAULT_ARCHITECTURES[:2]
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(known) + "+PTX"


def files(*patterns: str) -> list[str]:
    found = (path for pattern in patterns for path in (ROOT / "csrc").rglob(pattern))
    return sorted(str(path.relative_to(ROOT)) for path in found)


def extension(cuda: bool) -> Extension:
    from torch.utils.cpp_extension import CppExtension, CUDAExtension

    # Without OpenMP at::parallel_for is serial. The -fno- flags let loops with selects and square
    # roots vectorise, and change no result.
    openmp = [] if sys.platform == "darwin" else ["-fopenmp"]
    host = [
        "-std=c++23",
        "-O3",
        "-g0",
        "-fno-trapping-math",
        "-fno-math-errno",
        "-ffp-contract=fast",
    ]
    # Python's own flags let integers wrap, which turns loops over rows into gathers and scatters.
    host += ["-fno-wrapv", "-fstrict-overflow"]
    host += ["-fvisibility=hidden", "-Wno-psabi", *openmp]
    link = ["-s"] if sys.platform == "linux" else []
    if os.environ.get("TORCHOPS_SANITIZE") == "1":
        link = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        host += [*link, "-O1", "-g1", "-fno-inline"]  # inlined, the checks are very slow to compile
    # nvcc stops at C++20, and so do the headers that it reads.
    device = ["-std=c++20", "-O3", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"]
    device += ["--diag-suppress=128"]  # code after an `if constexpr` that returns
    return (CUDAExtension if cuda else CppExtension)(
        "torchops._C",
        files("*.cpp", "*.cu") if cuda else files("*.cpp"),
        depends=files("*.h", "*.cuh"),
        include_dirs=[str(ROOT / "csrc")],
        define_macros=[("TORCHOPS_WITH_CUDA", None)] if cuda else [],
        libraries=["cublas"] if cuda else [],
        extra_compile_args={"cxx": host, "nvcc": device},
        extra_link_args=link,
    )


def build_arguments() -> dict[str, object]:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME, BuildExtension

    if torch.__version__ < OLDEST_TORCH:
        sys.exit(f"torchops needs PyTorch {OLDEST_TORCH} or newer, but found {torch.__version__}.")
    cuda = use_cuda()
    if cuda:
        choose_architectures()
    record = {"torch": str(torch.__version__), "cuda": torch.version.cuda if cuda else None}

    class BuildAndRecord(BuildExtension):
        """Writes the versions beside the library, where they can be read without loading it."""

        def run(self) -> None:
            COMPILERS["check_cpp_compiler"]()
            if cuda:
                nvcc = str(Path(str(CUDA_HOME)) / "bin" / "nvcc")
                flags = COMPILERS["host_compiler_flags"](nvcc)
                self.extensions[0].extra_compile_args["nvcc"] += flags
                # PyTorch would hold the C++ compiler to nvcc's limits, though nvcc has its own.
                os.environ["TORCH_DONT_CHECK_COMPILER_ABI"] = "1"
            if (
                self.editable_mode
            ):  # pip's folder is temporary, and would make every build a full one
                self.build_temp = str(ROOT / "build" / "editable")
            # Objects from another PyTorch must not be reused.
            self.build_temp += f"-torch{torch.__version__}"
            os.environ.setdefault("MAX_JOBS", str(os.cpu_count() or 1))
            self.force = True  # ninja knows what is out of date
            super().run()
            library = Path(self.get_ext_fullpath("torchops._C"))
            library.with_name("_build.json").write_text(json.dumps(record))

    return {
        "ext_modules": [extension(cuda)],
        "cmdclass": {"build_ext": BuildAndRecord},
        # The library works with the minor release that it was built against, and no other.
        "install_requires": [f"torch=={torch_minor(torch.__version__)}.*"],
    }


setup(**build_arguments())
