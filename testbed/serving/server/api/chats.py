"""Reads a chat: its messages, its tools, and what they make of the prompt."""

import json
import re
import reprlib
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from testbed.config.settings import Settings
from testbed.json_types import Json
from testbed.serving.chat_templates import chat_text, developer_as_system
from testbed.serving.reasoning import END_THINK, THINK
from testbed.serving.server.api.bodies import refuse_leftovers, take, take_all
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.limits import MAX_MESSAGES
from testbed.serving.tools import END_TOOL_CALL, STYLES, TOOL_CALL, Toolbox, with_calls_in_content, with_tools_as_text

MAX_TOOLS = 128


class Chat(Struct):
    """The fields of a request that make up a chat's prompt."""

    messages: Annotated[list[Json], Meta(max_length=MAX_MESSAGES)]
    add_generation_prompt: bool = True
    # The template has put them in.
    add_special_tokens: bool = False
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: Json = {}


class _ToolOptions(Struct):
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


class _ToolCall(_Tool):
    id: str = ""
    # OpenAI's client leaves this, and `parsed_arguments`, in a message that it has put together from a stream.
    index: int = 0


class _CalledFunction(_Named):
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
    """Renders chats for one model, and reads their tools. Every method raises `ApiError` or `InputError`."""

    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer = tokenizer
        self._allows_auto_choice = settings.enable_auto_tool_choice
        self._style = STYLES[settings.tool_call_parser or "hermes"]
        self.reasoning_parser = settings.reasoning_parser
        # These show which variables the template reads.
        self._template_words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        # Then text without special tokens would have lost the tags.
        self.tags_are_special = bool(special & {THINK, END_THINK, TOOL_CALL, END_TOOL_CALL})

    def text(self, chat: Chat) -> str:
        """Returns a chat's prompt. What the template cannot render of tools is written into the messages."""
        for name, value in chat.chat_template_kwargs.items():
            if name != "enable_thinking" or name not in self._template_words or not isinstance(value, bool):
                hint = "It takes only enable_thinking, as true or false, for a chat template that reads it."
                raise ApiError(400, f"chat_template_kwargs cannot set {name[:80]}. {hint}", "chat_template_kwargs")
        parsed_messages = [_parse_message(message) for message in chat.messages]
        messages = [dict(message) for message in developer_as_system(parsed_messages, self._tokenizer)]
        tools = _parse_tools(chat.tools)
        if messages and "tools" not in self._template_words:
            messages = with_tools_as_text(messages, tools, self._style)
            tools = []
        elif "tool_calls" not in self._template_words:
            messages = [with_calls_in_content(message, self._style) for message in messages]
        options = dict(chat.chat_template_kwargs)
        if tools:
            options["tools"] = tools
        return chat_text(messages, self._tokenizer, chat.add_generation_prompt, **options)

    def take_toolbox(self, body: Json, chat: Chat) -> Toolbox | None:
        """Removes the fields on tool use from a body. Returns the tools, or None if none may be called."""
        options = take(body, _ToolOptions)
        choice = options.tool_choice
        functions = {tool["function"]["name"]: tool["function"] for tool in _parse_tools(chat.tools)}
        if len(functions) < len(chat.tools):
            raise ApiError(400, "Two of the tools have one name.", "tools")
        if choice == "none" or (not functions and choice in (None, "auto")):
            return None
        if not functions:
            raise ApiError(400, "tool_choice needs tools.", "tool_choice")
        if isinstance(choice, dict):
            name = _parse_function(choice, _Named, "tool_choice").name
            if name not in functions:
                raise ApiError(400, f"tool_choice names {name}, which is not among the tools.", "tool_choice")
            return Toolbox({name: functions[name]}, self._style, "named", parallel=False)
        if choice != "required" and not self._allows_auto_choice:
            hint = "Start the server with --enable-auto-tool-choice and --tool-call-parser, or set tool_choice."
            raise ApiError(400, f"This server does not let the model choose among tools. {hint}", "tool_choice")
        return Toolbox(functions, self._style, choice or "auto", options.parallel_tool_calls)


def _parse_function(given: Json, struct: type[_Named], field: str, outer: type[_Tool] = _Tool) -> Any:
    """Returns the `function` of a tool, a call or a choice as a struct. Errors name `field`."""
    try:
        return take_all(take_all(given, outer).function, struct)
    except ApiError as error:
        raise ApiError(400, f"{field}: {error}", field) from None


def _parse_tools(given: list[Json]) -> list[Json]:
    for tool in given:
        if _parse_function(tool, _Function, "tools").parameters.get("type", "object") != "object":
            raise ApiError(400, "tools: the parameters of a function must be of the type object.", "tools")
    return [{"type": "function"} | tool for tool in given]


def _parse_tool_call(given: Json) -> Json:
    """Returns a call with its arguments as an object, which is how chat templates take them."""
    called = _parse_function(given, _CalledFunction, "tool_calls", _ToolCall)
    arguments: object = called.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(400, f"tool_calls: the arguments of {called.name} are not a JSON object.", "tool_calls")
    return {"id": given.get("id") or "", "type": "function", "function": {"name": called.name, "arguments": arguments}}


def _parse_message(given: Json) -> Json:
    """Checks a message, and returns it with its content as text and without its empty fields."""
    message = take_all(given, _Message)
    content = message.content
    reasoning = message.reasoning or message.reasoning_content
    if content is None and not (message.tool_calls or reasoning):
        raise ApiError(400, "A message needs content.", "content")
    if isinstance(content, list):
        content = "\n".join(map(_text_of_part, content))
    optional_fields = {
        "name": message.name,
        "tool_calls": [_parse_tool_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
    }
    filled_fields = {name: value for name, value in optional_fields.items() if value}
    return {"role": message.role, "content": content or "", **filled_fields}


def _text_of_part(part: Json) -> str:
    text = part.get("text")
    if part.get("type") != "text" or not isinstance(text, str):
        part_type = reprlib.repr(part.get("type"))
        raise ApiError(400, f"Content of type {part_type} is not supported, only text.", "messages")
    refuse_leftovers({name: value for name, value in part.items() if name not in ("type", "text")})
    return text
