"""Takes a request's body apart, field by field, so that what is left over can be refused."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from testbed.json_types import Json
from testbed.serving.server.api.errors import ApiError

# Fields that we lack, with the values that ask for nothing.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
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
Fields = TypeVar("Fields", bound=Struct)


def take(body: Json, struct: type[Fields]) -> Fields:
    """Removes a struct's fields from a body, and returns them as that struct. Raises `ApiError`."""
    given = {}
    for name in struct.__struct_fields__:
        value = body.pop(name, None)
        if value is not None:
            given[name] = value
    try:
        return msgspec.convert(given, struct)
    except msgspec.ValidationError as error:
        message = str(error)
        names = struct.__struct_fields__
        param = next((name for name in names if f"`$.{name}" in message or f"`{name}`" in message), None)
        problem, _, _ = message.partition(" - at ")
        raise ApiError(400, f"{param}: {problem}.", param) from None


def take_all(body: Json, struct: type[Fields]) -> Fields:
    """Returns an object as a struct, and refuses any other field. The object is left as it was."""
    rest = dict(body)
    taken = take(rest, struct)
    refuse_leftovers(rest)
    return taken


def refuse_leftovers(body: Json) -> None:
    """Refuses any field that is still in a body and asks for something. Raises `ApiError`."""
    for name, value in body.items():
        if value is not None and value not in _NO_OP_VALUES.get(name, ()):
            hint = "A client cannot supply or change a chat template." if "chat_template" in name else "Leave it out."
            raise ApiError(400, f"The field {name[:80]} is not supported. {hint}", name[:80])
