"""Renders a conversation through a model's chat template, and makes sure that no message is lost on the way."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from testbed.errors import InputError

Message = Mapping[str, Any]
Conversation = Sequence[Message]
# Stands for a message's content. Digits pass through a template's filters unchanged.
_MARKER = "73914{:07}62058"
_MARKERS = re.compile(r"73914(\d{7})62058")


def chat_text(messages: Conversation, tokenizer: Any, add_generation_prompt: bool, **options: Any) -> str:
    """Returns the prompt. `options` go to the template. Raises `InputError`."""
    from jinja2 import TemplateError

    def render(conversation: Conversation) -> str:
        return str(
            tokenizer.apply_chat_template(
                list(conversation), tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        )

    if not tokenizer.chat_template:
        raise InputError("This model has no chat template. Give it a plain prompt, or use an instruction-tuned model.")
    if not messages or not all(map(_is_text_message, messages)):
        raise InputError('A conversation is a list of {"role": text, "content": text}. Only text is supported.')
    messages = developer_as_system([_with_parts_joined(message) for message in messages], tokenizer)
    try:
        dropped = _dropped_indices(messages, render(_with_markers(messages)))
        if not dropped:
            return render(messages)
        # Many templates read only the first system or developer message.
        merged = _with_one_system_message(_without_developer(messages))
        if not _dropped_indices(merged, render(_with_markers(merged))):
            return render(merged)
        # A few read content only as a list of parts.
        dropped_all = len(dropped) == len(_required_indices(messages))
        if dropped_all and not _dropped_indices(merged, render(_as_parts(_with_markers(merged)))):
            return render(_as_parts(merged))
    # A template may also trip over a tool's schema, with an error of Python's.
    except (TemplateError, TypeError, RecursionError) as error:
        raise InputError(f"The model's chat template refused this conversation: {error}") from error
    role = messages[dropped[0]]["role"][:40]
    raise InputError(f"The model's chat template would drop a message with the role {role!r}. Give it another role.")


def developer_as_system(messages: Conversation, tokenizer: Any) -> Conversation:
    """Merges `developer` messages into the system message unless the template names that role, as vLLM does."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    if re.search(r"""\\?["']developer\\?["']""", str(tokenizer.chat_template)):
        return messages
    return _with_one_system_message(_without_developer(messages))


def _without_developer(messages: Conversation) -> Conversation:
    return [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]


def _is_text_message(message: object) -> bool:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(
            isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
            for part in content
        )
    return isinstance(content, str)


def _with_parts_joined(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    return {**message, "content": "\n".join(part["text"] for part in message["content"])}


def _as_parts(messages: Conversation) -> Conversation:
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _with_one_system_message(messages: Conversation) -> Conversation:
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    contents = [message["content"] for message in messages if message["role"] == "system" and message["content"]]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(contents)}, *others]


def _required_indices(messages: Conversation) -> set[int]:
    """Returns the messages that must show. Templates rightly leave out the text that comes with a tool call."""
    return {index for index, message in enumerate(messages) if message["content"] and not message.get("tool_calls")}


def _with_markers(messages: Conversation) -> Conversation:
    """Replaces each required message's content with a marker that holds its index."""
    marked = list(messages)
    for index in _required_indices(messages):
        marked[index] = {**messages[index], "content": _MARKER.format(index)}
    return marked


def _dropped_indices(messages: Conversation, marked_text: str) -> list[int]:
    """Returns the indices of the messages whose markers are missing."""
    return sorted(_required_indices(messages) - set(map(int, _MARKERS.findall(marked_text))))
