"""Reads the three ways in which clients ask for structured output."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from testbed.errors import InputError
from testbed.json_types import Json
from testbed.serving.server.api.bodies import take, take_all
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


class RequestedFormat(NamedTuple):
    """A grammar, and the field of the request that asked for it."""

    field: str
    grammar: GrammarFormat


def take_format(body: Json) -> RequestedFormat | None:
    """Removes the fields for structured output from a body, and returns what they ask for. Raises `ApiError`."""
    fields = take(body, _Fields)
    # By field, in the form of `structured_outputs`.
    constraints: dict[str, Any] = {}
    for kind in KINDS:
        name = f"guided_{kind}"
        if name in body:
            constraints[name] = {kind: body.pop(name)}
    if fields.structured_outputs is not None:
        constraints["structured_outputs"] = fields.structured_outputs
    if fields.response_format is not None:
        constraint = _read_response_format(fields.response_format)
        if constraint:
            constraints["response_format"] = constraint
    if not constraints:
        return None
    field, *others = constraints
    if others:
        raise ApiError(400, f"{field} and {others[0]} each give the answer a shape. Leave one out.", field)
    try:
        return RequestedFormat(field, StructuredOutputsParams.of(constraints[field]).format())
    except InputError as error:
        raise ApiError(400, str(error).replace("structured_outputs", field), field) from None


def _read_response_format(given: Json) -> Json | None:
    """Returns a `response_format` in the form of `structured_outputs`, or None for plain text."""
    try:
        response_format = take_all(given, _ResponseFormat)
        if (response_format.type == "json_schema") != (response_format.json_schema is not None):
            raise ApiError(400, "json_schema goes with the type json_schema, and with no other.")
        if response_format.json_schema is not None:
            return {"json": take_all(response_format.json_schema, _NamedSchema).schema}
    except ApiError as error:
        raise ApiError(400, f"response_format: {error}", "response_format") from None
    if response_format.type == "json_object":
        return {"json_object": True}
    return None
