"""The errors that testbed raises on purpose."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave is wrong. The message names the flag, or the file and line, and what to do."""


class MissingExtraError(InputError, ImportError):
    """A part of testbed was asked for whose packages are not installed."""


class PolicyError(RuntimeError):
    """A policy broke its contract, so the run cannot be trusted."""


class EngineError(RuntimeError):
    """A process of the real engine has failed or been lost, and its requests with it."""


class WorkerError(RuntimeError):
    """The processes that run a study's jobs keep being lost."""


def choices_hint(given: str, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the nearest known one, and then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(given, names, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{guess}Choose from: {', '.join(names)}."
