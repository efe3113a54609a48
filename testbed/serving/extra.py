"""Checks that the packages of an optional extra are installed."""

from importlib.util import find_spec

from testbed.errors import MissingExtraError


def require(feature: str, *modules: str, extra: str = "serve") -> None:
    """Checks that a feature's modules can be imported. Raises `MissingExtraError`, which says what to install."""
    missing = [name for name in modules if find_spec(name) is None]
    if missing:
        raise MissingExtraError(
            f"{feature} needs {', '.join(missing)}. Install the `{extra}` extra: "
            f"pip install '.[{extra}]' in the checkout."
        )
