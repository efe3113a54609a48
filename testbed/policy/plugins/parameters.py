"""A policy's parameters are those of its constructor."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from testbed.policy.context import Search

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any
    annotation: Any

    @property
    def search(self) -> Search | None:
        return next((note for note in get_args(self.annotation) if isinstance(note, Search)), None)

    @property
    def choices(self) -> tuple[Any, ...]:
        return get_args(self.annotation) if get_origin(self.annotation) is Literal else ()

    def parse(self, value: Any) -> Any:
        """Raises `ValueError` unless the value, or its text, fits the annotation."""
        if self.default is None and value in (None, "none", "None"):
            return None
        if self.annotation is Any and isinstance(value, str):
            import yaml

            return yaml.safe_load(value) if value.replace(".", "").lstrip("-").isalnum() else value
        try:
            return TypeAdapter(self.annotation).validate_python(value)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].replace("Input should", "it should")) from None
        except PydanticUserError:
            return value


def parameters_of(policy: type[Any]) -> dict[str, Parameter]:
    """They include `context`. One with no annotation takes the type of its default, and a whole number any number."""
    try:
        hints = get_type_hints(policy.__init__, include_extras=True)
    except (NameError, TypeError):
        hints = {}
    guesses: dict[type, Any] = {int: int | float, float: float, bool: bool, str: str}
    return {
        own.name: Parameter(own.name, own.default, hints.get(own.name, guesses.get(type(own.default), Any)))
        for own in list(inspect.signature(policy.__init__).parameters.values())[1:]
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)
    }
