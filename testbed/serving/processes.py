"""How to start one of our modules in another Python."""

import os
import sys


def python_command(module: str) -> list[str]:
    """Returns the command that runs a module, without the working directory on its import path."""
    return [sys.executable, "-P", "-m", module]


def python_environment() -> dict[str, str]:
    """Returns an environment in which imports find what they do in this process."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
