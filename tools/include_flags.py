"""Prints the compiler flags that find PyTorch's and Python's headers, for clang-tidy."""

import sysconfig

from torch.utils.cpp_extension import include_paths

print(*(f"-isystem{path}" for path in [*include_paths(), sysconfig.get_path("include")]))
