"""Running the kernels that other hardware would run."""

from contextlib import contextmanager

import torchops


@contextmanager
def portable_kernels():
    """GPU kernels take the paths and the shared-memory limit of compute capability 8.x."""
    torchops._C.force_portable_kernels(True)
    try:
        yield
    finally:
        torchops._C.force_portable_kernels(False)
