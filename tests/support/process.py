"""Running code that needs a fresh process: to set one up, or to trip a device assertion."""

import os
import subprocess
import sys
from pathlib import Path


def run_in_own_process(function, *arguments, **environment):
    """Calls a module-level function of a test file with literal arguments and variables."""
    script = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r});"
        f"from {function.__module__} import {function.__name__} as function;"
        f"function(*{arguments!r})"
    )
    command = [sys.executable, "-c", script]
    env = os.environ | environment
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)
