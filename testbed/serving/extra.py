"""The packages of the `serve` extra."""

from importlib.util import find_spec

from testbed.errors import MissingExtraError


def require(user: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MissingExtraError(
            f"{user} needs {', '.join(missing)}. Install the `serve` extra: pip install '.[serve]' in the checkout."
        )
