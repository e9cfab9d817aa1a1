"""Running code that may trip a device assertion, which leaves CUDA unusable in its process."""

import subprocess
import sys
from pathlib import Path


def run_in_own_process(function, *arguments):
    """Calls a module-level function of a test file with literal arguments."""
    script = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r});"
        f"from {function.__module__} import {function.__name__} as function;"
        f"function(*{arguments!r})"
    )
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, check=False)
