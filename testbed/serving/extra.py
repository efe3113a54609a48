"""The packages of an extra."""

from importlib.util import find_spec

from testbed.errors import MissingExtraError


def require(user: str, *modules: str, extra: str = "serve") -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise MissingExtraError(
            f"{user} needs {', '.join(missing)}. Install the `{extra}` extra: pip install '.[{extra}]' in the checkout."
        )
