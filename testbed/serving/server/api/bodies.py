"""Takes a request's body apart, field by field, so that what is left over can be refused."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from testbed.serving.server.api.errors import ApiError

# Fields that we lack, with the values that ask for nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "tools": ([],),
    "annotations": ([],),
    "tool_choice": ("none",),
    "continue_final_message": (False,),
    "include_reasoning": (True,),
    "guided_decoding_backend": ("auto", "xgrammar"),
}
Json = dict[str, Any]
Shape = TypeVar("Shape", bound=Struct)


def take(body: Json, shape: type[Shape]) -> Shape:
    """Removes a shape's fields from a body."""
    given = {name: value for name in shape.__struct_fields__ if (value := body.pop(name, None)) is not None}
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        param = next(
            (name for name in shape.__struct_fields__ if f"`$.{name}" in str(error) or f"`{name}`" in str(error)), None
        )
        raise ApiError(400, f"{param}: {str(error).partition(' - at ')[0]}.", param) from None


def take_all(body: Json, shape: type[Shape]) -> Shape:
    """For an object that has one shape. It is left as it was."""
    taken = take(rest := dict(body), shape)
    refuse_the_rest(rest)
    return taken


def refuse_the_rest(body: Json) -> None:
    for name, value in body.items():
        if value is not None and value not in _IDLE.get(name, ()):
            why = "A client cannot supply or change a chat template." if "chat_template" in name else "Leave it out."
            raise ApiError(400, f"The field {name[:80]} is not supported. {why}", name[:80])
