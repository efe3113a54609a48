"""How to start one of our modules in another Python."""

import os
import sys


def python_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def python_environment() -> dict[str, str]:
    """In it, imports find what they do here."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
