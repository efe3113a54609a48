"""Reads a chat: its messages, its tools, and what they make of the prompt."""

import json
import re
import reprlib
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from testbed.config.settings import Settings
from testbed.serving.chat_templates import chat_text, developer_as_system
from testbed.serving.reasoning import END_THINK, THINK
from testbed.serving.server.api.bodies import Json, refuse_the_rest, take, take_all
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.limits import MAX_MESSAGES
from testbed.serving.tools import END_TOOL_CALL, STYLES, TOOL_CALL, Toolbox, with_calls_in_content, with_tools_as_text

MAX_TOOLS = 128


class Chat(Struct):
    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]
    add_generation_prompt: bool = True
    # The template has put them in.
    add_special_tokens: bool = False
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: Json = {}


class _ToolUse(Struct):
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool = True


class _Tool(Struct):
    function: Json
    type: Literal["function"] = "function"


class _Named(Struct):
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]


class _Function(_Named):
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class _Call(_Tool):
    id: str = ""
    # OpenAI's client leaves this, and `parsed_arguments`, in a message that it has put together from a stream.
    index: int = 0


class _Called(_Named):
    arguments: str | Json = ""
    parsed_arguments: Any = None


class _Message(Struct):
    role: str
    content: str | list[Json] | None = None
    name: str | None = None
    tool_calls: list[Json] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class ChatReader:
    """Every method raises `ApiError` or `InputError`."""

    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer, self._auto = tokenizer, settings.enable_auto_tool_choice
        self._style = STYLES[settings.tool_call_parser or "hermes"]
        self.reasoning_parser = settings.reasoning_parser
        self._template_words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        # Then text without special tokens would have lost the tags.
        self.tags_are_special = bool(special & {THINK, END_THINK, TOOL_CALL, END_TOOL_CALL})

    def text(self, chat: Chat) -> str:
        for name, value in chat.chat_template_kwargs.items():
            if name != "enable_thinking" or name not in self._template_words or not isinstance(value, bool):
                mend = "It takes only enable_thinking, as true or false, for a chat template that reads it."
                raise ApiError(400, f"chat_template_kwargs cannot set {name[:80]}. {mend}", "chat_template_kwargs")
        messages = list(map(dict, developer_as_system(list(map(_message, chat.messages)), self._tokenizer)))
        tools = _tools(chat.tools)
        if messages and "tools" not in self._template_words:
            messages, tools = with_tools_as_text(messages, tools, self._style), []
        elif "tool_calls" not in self._template_words:
            messages = [with_calls_in_content(message, self._style) for message in messages]
        options = chat.chat_template_kwargs | ({"tools": tools} if tools else {})
        return chat_text(messages, self._tokenizer, chat.add_generation_prompt, **options)

    def take_toolbox(self, body: Json, chat: Chat) -> Toolbox | None:
        """None if nothing may be called."""
        use = take(body, _ToolUse)
        choice, functions = use.tool_choice, {own["function"]["name"]: own["function"] for own in _tools(chat.tools)}
        if len(functions) < len(chat.tools):
            raise ApiError(400, "Two of the tools have one name.", "tools")
        if choice == "none" or (not functions and choice in (None, "auto")):
            return None
        if not functions:
            raise ApiError(400, "tool_choice needs tools.", "tool_choice")
        if isinstance(choice, dict):
            name = _function(choice, _Named, "tool_choice").name
            if name not in functions:
                raise ApiError(400, f"tool_choice names {name}, which is not among the tools.", "tool_choice")
            return Toolbox({name: functions[name]}, self._style, "named", parallel=False)
        if choice != "required" and not self._auto:
            mend = "Start the server with --enable-auto-tool-choice and --tool-call-parser, or set tool_choice."
            raise ApiError(400, f"This server does not let the model choose among tools. {mend}", "tool_choice")
        return Toolbox(functions, self._style, choice or "auto", use.parallel_tool_calls)


def _function(given: Json, shape: type[_Named], field: str, outer: type[_Tool] = _Tool) -> Any:
    try:
        return take_all(take_all(given, outer).function, shape)
    except ApiError as error:
        raise ApiError(400, f"{field}: {error}", field) from None


def _tools(given: list[Json]) -> list[Json]:
    for tool in given:
        if _function(tool, _Function, "tools").parameters.get("type", "object") != "object":
            raise ApiError(400, "tools: the parameters of a function must be of the type object.", "tools")
    return [{"type": "function"} | tool for tool in given]


def _call(given: Json) -> Json:
    """Chat templates take the arguments as an object."""
    called = _function(given, _Called, "tool_calls", _Call)
    try:
        arguments = json.loads(called.arguments or "{}") if isinstance(called.arguments, str) else called.arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(400, f"tool_calls: the arguments of {called.name} are not a JSON object.", "tool_calls")
    return {"id": given.get("id") or "", "type": "function", "function": {"name": called.name, "arguments": arguments}}


def _message(given: Json) -> Json:
    message = take_all(given, _Message)
    content, reasoning = message.content, message.reasoning or message.reasoning_content
    if content is None and not (message.tool_calls or reasoning):
        raise ApiError(400, "A message needs content.", "content")
    if isinstance(content, list):
        for part in content:
            if part.get("type") != "text" or not isinstance(part.get("text"), str):
                raise ApiError(
                    400, f"Content of type {reprlib.repr(part.get('type'))} is not supported, only text.", "messages"
                )
            refuse_the_rest({name: value for name, value in part.items() if name not in ("type", "text")})
        content = "\n".join(part["text"] for part in content)
    others = {"name": message.name, "tool_calls": list(map(_call, message.tool_calls))}
    others |= {"tool_call_id": message.tool_call_id, "reasoning": reasoning, "reasoning_content": reasoning}
    return {"role": message.role, "content": content or ""} | {name: own for name, own in others.items() if own}
