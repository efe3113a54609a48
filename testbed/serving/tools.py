"""How a model is offered tools, and the grammar of its calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from testbed.serving.structured import GrammarFormat, json_of, literal, one_of, regex_of, sequence_of, tagged

Json = dict[str, Any]
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class CallStyle:
    """A call is a JSON object with a name and arguments. With no tags around it, only an answer's start can be one."""

    opener: str
    closer: str
    arguments_key: str
    separator: str

    def around_arguments(self, name: str) -> tuple[str, str]:
        gap = "\n" if self.opener else ""
        return f'{self.opener}{gap}{{"name": {json.dumps(name)}, "{self.arguments_key}": ', f"}}{gap}{self.closer}"

    def written(self, name: str, arguments: str) -> str:
        return arguments.join(self.around_arguments(name))


STYLES = {
    "hermes": CallStyle(TOOL_CALL, END_TOOL_CALL, "arguments", "\n"),
    "llama3_json": CallStyle("", "", "parameters", "; "),
}


@dataclass(frozen=True)
class Toolbox:
    # OpenAI's definitions of the functions that may be called, by name.
    functions: Mapping[str, Json]
    style: CallStyle
    # "auto", "required" or "named".
    choice: str
    parallel: bool

    def format(self, otherwise: GrammarFormat | None) -> GrammarFormat | None:
        """`otherwise` is the shape of an answer that calls nothing. None leaves the model free."""
        if self.choice == "auto" and not otherwise and not any(own.get("strict") for own in self.functions.values()):
            return None
        tags = list(map(self._tag, self.functions))
        call = calls = one_of(*tags)
        if self.parallel:
            calls = sequence_of(call, {"type": "star", "content": sequence_of(literal(self.style.separator), call)})
        if self.choice != "auto":
            return calls
        if otherwise or not self.style.opener:
            return one_of(calls, otherwise or regex_of(r"[ \n]*[^{\s][\s\S]*"))
        triggers = [self.style.opener]
        return {"type": "triggered_tags", "triggers": triggers, "tags": tags, "stop_after_first": not self.parallel}

    def _tag(self, name: str) -> GrammarFormat:
        function, schema = self.functions[name], dict[str, Any](type="object")
        if self.choice != "auto" or function.get("strict"):
            schema |= function.get("parameters") or _NO_PARAMETERS
        begin, end = self.style.around_arguments(name)
        return tagged(begin, json_of(schema), end)


def with_calls_in_content(message: Json, style: CallStyle) -> Json:
    """Writes a message's tool calls into its text, for a chat template that does not read them."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if not calls:
        return message
    written = style.separator.join(style.written(call["name"], json.dumps(call["arguments"])) for call in calls)
    return message | {"content": f"{message['content']}\n{written}".lstrip("\n")}


def with_tools_as_text(messages: Sequence[Json], tools: Sequence[Json], style: CallStyle) -> list[Json]:
    """For a chat template that knows nothing of tools: the offer, the calls and their results as plain messages."""
    plain = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"The function returned: {message['content']}"}
        plain.append(with_calls_in_content(message, style))
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = f"You can call these functions:\n{listed}\nTo call one, write:\n{style.written('NAME', '{...}')}"
    if plain and plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{offer}"}, *plain[1:]]
    return [{"role": "system", "content": offer}, *plain]
