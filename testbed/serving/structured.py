"""Structured output: constraints on an answer. Grammars are the formats of xgrammar's structural tags, as JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from testbed.errors import InputError, choices_hint

GrammarFormat = dict[str, Any]
KINDS = ("json", "regex", "choice", "grammar", "json_object")
MAX_GRAMMAR_CHARACTERS = 256 << 10
_UNSUPPORTED_VLLM_FIELDS = ("disable_additional_properties", "whitespace_pattern", "structural_tag")
_EBNF_RULE = re.compile(r"^[ \t]*[\w.-]+\s*::=", re.MULTILINE)


@dataclass(frozen=True, init=False)
class StructuredOutputsParams:
    """One constraint on an answer, with vLLM's names. A bad one raises InputError, here or when it is compiled."""

    json: str | None
    """A JSON Schema, given as text, a mapping or a pydantic model."""
    regex: str | None
    choice: tuple[str, ...] | None
    grammar: str | None
    """In EBNF with a rule `root`, or in Lark's syntax with a rule `start`."""
    json_object: bool | None
    disable_any_whitespace: bool
    """JSON has no white space outside its strings."""

    def __init__(
        self,
        json: Any = None,
        regex: str | None = None,
        choice: Sequence[str] | None = None,
        grammar: str | None = None,
        json_object: bool | None = None,
        disable_any_whitespace: bool = False,
        **unsupported: object,
    ) -> None:
        _check_unsupported(unsupported)
        if not (isinstance(json_object, bool | None) and isinstance(disable_any_whitespace, bool)):
            raise InputError("In structured_outputs, json_object and disable_any_whitespace must be true or false.")
        given = dict(zip(KINDS, (json, regex, choice, grammar, json_object or None), strict=True))
        if sum(value is not None for value in given.values()) != 1:
            raise InputError(f"structured_outputs needs exactly one of {', '.join(KINDS)}.")
        for name in ("regex", "grammar"):
            if given[name] is not None and not (isinstance(given[name], str) and given[name]):
                raise InputError(f"In structured_outputs, {name} must be text that is not empty.")
        if choice is not None:
            given["choice"] = _checked_choices(choice)
        if disable_any_whitespace and json is None and not json_object:
            raise InputError("In structured_outputs, disable_any_whitespace needs json or json_object.")
        if json is not None:
            given["json"] = _schema_text(json)
        vars(self).update(given, disable_any_whitespace=disable_any_whitespace)

    @classmethod
    def of(cls, given: object) -> "StructuredOutputsParams":
        """Returns the constraint for an instance or a mapping of its fields. Raises `InputError`."""
        if isinstance(given, cls):
            return given
        if not (isinstance(given, Mapping) and all(isinstance(name, str) and name != "self" for name in given)):
            raise InputError(f"structured_outputs must be a mapping with one of {', '.join(KINDS)}.")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def format(self) -> GrammarFormat:
        """Returns the constraint as a grammar."""
        if self.regex:
            return regex_of(self.regex)
        if self.choice:
            return one_of(*map(literal, self.choice))
        if self.grammar:
            syntax = "ebnf" if _EBNF_RULE.search(self.grammar) else "lark"
            return {"type": "grammar", "grammar": self.grammar, "syntax": syntax}
        schema = json.loads(self.json) if self.json else {"type": "object"}
        return json_of(schema, self.disable_any_whitespace)


def _check_unsupported(arguments: Mapping[str, object]) -> None:
    """Refuses unknown fields, and those of vLLM's that we lack unless they ask for nothing."""
    for name, value in arguments.items():
        if name not in _UNSUPPORTED_VLLM_FIELDS:
            known = (field.name for field in fields(StructuredOutputsParams))
            raise InputError(f"structured_outputs has no field {name[:80]}. {choices_hint(name[:80], known)}")
        if value:
            raise InputError(f"structured_outputs does not support {name}. Leave it out.")


def _checked_choices(choices: object) -> tuple[str, ...]:
    if not (isinstance(choices, list | tuple) and choices and all(isinstance(text, str) for text in choices)):
        raise InputError("In structured_outputs, choice must be a list of one or more strings.")
    _check_length(",".join(choices))
    return tuple(choices)


def _schema_text(schema: Any) -> str:
    """Returns a schema that was given as text, a mapping or a pydantic model, as JSON text."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        if isinstance(schema, str):
            schema = json.loads(_check_length(schema))
        text = json.dumps(dict(schema) if isinstance(schema, Mapping) else schema, allow_nan=False)
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"In structured_outputs, the schema is not valid JSON: {error}.") from None
    if not isinstance(schema, Mapping | bool):
        raise InputError("In structured_outputs, the schema must be a JSON object.")
    return _check_length(text)


def _check_length(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise InputError(f"A schema or grammar can have {MAX_GRAMMAR_CHARACTERS:,} characters, not {len(text):,}.")
    return text


def grammar_text(grammar: GrammarFormat) -> str:
    """Returns the text that an engine compiles, which is also the key of its cache. Raises `InputError`."""
    try:
        return _check_length(json.dumps(grammar, separators=(",", ":")))
    except RecursionError:
        raise InputError("The schema is nested too deeply.") from None


def json_of(schema: Any, compact: bool = False) -> GrammarFormat:
    """Returns the grammar of a JSON Schema. xgrammar has no `compact`: the engine rewrites a format that has it."""
    return {"type": "json_schema", "json_schema": schema, "compact": compact}


def literal(text: str) -> GrammarFormat:
    return {"type": "const_string", "value": text}


def regex_of(pattern: str) -> GrammarFormat:
    return {"type": "regex", "pattern": pattern}


def one_of(*formats: GrammarFormat) -> GrammarFormat:
    return {"type": "or", "elements": list(formats)}


def sequence_of(*formats: GrammarFormat) -> GrammarFormat:
    return {"type": "sequence", "elements": list(formats)}


def tagged(begin: str, content: GrammarFormat, end: str) -> GrammarFormat:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
