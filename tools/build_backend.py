"""setuptools' build backend, made to build against the PyTorch that the user already has.

pip builds in an isolated environment. Asking for torch there would download the newest release,
and the library would then not load beside the user's own.
"""

import importlib.util
import site
import sys
import sysconfig
from typing import Any

from setuptools.build_meta import (  # noqa: F401 (the hooks that need no change)
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)


def user_package_folders() -> list[str]:
    """Where the interpreter that runs pip keeps packages; isolation only hides these."""
    folders = [sysconfig.get_path("platlib"), *site.getsitepackages()]
    if site.ENABLE_USER_SITE or sys.prefix == sys.base_prefix:
        folders.insert(0, site.getusersitepackages())
    return folders


def has_torch() -> bool:
    spec = importlib.util.find_spec("torch")
    return spec is not None and spec.origin is not None  # an empty folder has no origin


def expose_torch() -> bool:
    if has_torch():
        return True
    isolated = list(sys.path)
    for folder in user_package_folders():
        # This follows .pth files, and appends, so that the build's own setuptools still wins.
        site.addsitedir(folder)
        if has_torch():
            return True
    sys.path[:] = isolated
    return False


HAS_TORCH = expose_torch()


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [] if HAS_TORCH else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
