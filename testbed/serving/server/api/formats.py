"""Reads the three ways in which clients ask for structured output."""

from typing import Any, Literal

from msgspec import Struct

from testbed.errors import InputError
from testbed.serving.server.api.bodies import Json, take, take_all
from testbed.serving.server.api.errors import ApiError
from testbed.serving.structured import KINDS, GrammarFormat, StructuredOutputsParams


class _Fields(Struct):
    response_format: Json | None = None
    structured_outputs: Json | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None


class _NamedSchema(Struct):
    schema: Json
    # These label it. A schema is always kept to, strict or not.
    name: str = ""
    description: str = ""
    strict: bool = True


def take_format(body: Json) -> tuple[str, GrammarFormat] | None:
    """The field that asks for a shape, and that shape. Raises `ApiError`."""
    fields = take(body, _Fields)
    asked: dict[str, Any] = {name: {kind: body.pop(name)} for kind in KINDS if (name := f"guided_{kind}") in body}
    if fields.structured_outputs is not None:
        asked["structured_outputs"] = fields.structured_outputs
    if fields.response_format is not None and (wanted := _wanted(fields.response_format)):
        asked["response_format"] = wanted
    if not asked:
        return None
    field, *others = asked
    if others:
        raise ApiError(400, f"{field} and {others[0]} each give the answer a shape. Leave one out.", field)
    try:
        return field, StructuredOutputsParams.of(asked[field]).format()
    except InputError as error:
        raise ApiError(400, str(error).replace("structured_outputs", field), field) from None


def _wanted(given: Json) -> Json | None:
    try:
        asked = take_all(given, _ResponseFormat)
        if (asked.type == "json_schema") != (asked.json_schema is not None):
            raise ApiError(400, "json_schema goes with the type json_schema, and with no other.")
        if asked.json_schema is not None:
            return {"json": take_all(asked.json_schema, _NamedSchema).schema}
    except ApiError as error:
        raise ApiError(400, f"response_format: {error}", "response_format") from None
    return {"json_object": True} if asked.type == "json_object" else None
