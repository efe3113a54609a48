"""How a model is offered tools, and the grammar of its calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from testbed.json_types import Json
from testbed.serving.structured import GrammarFormat, json_of, literal, one_of, regex_of, sequence_of, tagged

TOOL_CALL = "<tool_call>"
END_TOOL_CALL = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
# Text that does not begin as a JSON object does.
_NOT_AN_OBJECT = r"[ \n]*[^{\s][\s\S]*"
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class CallStyle:
    """How a model writes a tool call: a JSON object with a name and arguments, perhaps between tags.

    Without tags, only an answer's start can be a call.
    """

    opener: str
    closer: str
    arguments_key: str
    separator: str

    def around_arguments(self, name: str) -> tuple[str, str]:
        """Returns the text of a call before its arguments, and the text after them."""
        gap = "\n" if self.opener else ""
        return f'{self.opener}{gap}{{"name": {json.dumps(name)}, "{self.arguments_key}": ', f"}}{gap}{self.closer}"

    def render(self, name: str, arguments: str) -> str:
        before, after = self.around_arguments(name)
        return before + arguments + after


STYLES = {
    "hermes": CallStyle(TOOL_CALL, END_TOOL_CALL, "arguments", "\n"),
    "llama3_json": CallStyle("", "", "parameters", "; "),
}


@dataclass(frozen=True)
class Toolbox:
    """The tools that one request offers, and how the model may use them."""

    # OpenAI's definitions of the functions that may be called, by name.
    functions: Mapping[str, Json]
    style: CallStyle
    # "auto", "required" or "named".
    choice: str
    parallel: bool

    def format(self, content_format: GrammarFormat | None) -> GrammarFormat | None:
        """Returns the grammar of the answer, or None to leave the model free.

        `content_format` is the grammar of an answer that calls nothing, if it has one.
        """
        has_strict_function = any(function.get("strict") for function in self.functions.values())
        if self.choice == "auto" and not content_format and not has_strict_function:
            return None
        tags = [self._call_format(name) for name in self.functions]
        calls = one_of(*tags)
        if self.parallel:
            further_call = sequence_of(literal(self.style.separator), calls)
            calls = sequence_of(calls, {"type": "star", "content": further_call})
        if self.choice != "auto":
            return calls
        if content_format or not self.style.opener:
            return one_of(calls, content_format or regex_of(_NOT_AN_OBJECT))
        triggers = [self.style.opener]
        return {"type": "triggered_tags", "triggers": triggers, "tags": tags, "stop_after_first": not self.parallel}

    def _call_format(self, name: str) -> GrammarFormat:
        function = self.functions[name]
        schema: Json = {"type": "object"}
        if self.choice != "auto" or function.get("strict"):
            schema |= function.get("parameters") or _NO_PARAMETERS
        begin, end = self.style.around_arguments(name)
        return tagged(begin, json_of(schema), end)


def with_calls_in_content(message: Json, style: CallStyle) -> Json:
    """Writes a message's tool calls into its text, for a chat template that does not read them."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return message
    written = style.separator.join(style.render(call["name"], json.dumps(call["arguments"])) for call in calls)
    return message | {"content": f"{message['content']}\n{written}".lstrip("\n")}


def with_tools_as_text(messages: Sequence[Json], tools: Sequence[Json], style: CallStyle) -> list[Json]:
    """Writes the tools, the calls and their results as plain messages, for a chat template that knows no tools."""
    plain = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"The function returned: {message['content']}"}
        plain.append(with_calls_in_content(message, style))
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = f"You can call these functions:\n{listed}\nTo call one, write:\n{style.render('NAME', '{...}')}"
    if plain and plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{offer}"}, *plain[1:]]
    return [{"role": "system", "content": offer}, *plain]
