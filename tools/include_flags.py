"""Prints the flags with which clang-tidy finds the headers that the build uses."""

import os
import subprocess
import sysconfig

from compilers import cpp_compiler
from torch.utils.cpp_extension import include_paths

# By itself, Clang may take the standard library of an older GCC.
libgcc = subprocess.check_output([*cpp_compiler(), "-print-libgcc-file-name"], text=True).strip()
print(f"--gcc-install-dir={os.path.dirname(libgcc)}")
print(*(f"-isystem{path}" for path in [*include_paths(), sysconfig.get_path("include")]))
