"""Makes requests of conversations: ShareGPT's, or lists of OpenAI-style messages."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from testbed.config.spreads import MAX_TOKENS
from testbed.config.tables import plain
from testbed.workload.trace import Trace
from testbed.workload.traces.grid import CellError, Grid, is_blank, shown
from testbed.workload.traces.reading import Reading, counted
from testbed.workload.traces.text import TokenCounter
from testbed.workload.workload import Prefix, Workload

_SYSTEM, _ASKS, _ANSWERS = range(3)
_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), _SYSTEM),
    **dict.fromkeys(("human", "user", "tool", "function", "observation"), _ASKS),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"), _ANSWERS),
}


class _Message(NamedTuple):
    speaker: int
    text: str


def read_chats(reading: Reading, grid: Grid, column: int) -> Trace:
    """A request for each answer, whose prompt is all that came before. Raises `InputError` and `CellError`."""
    name = grid.names[column]
    chats = [_messages(name, row, value) for row, value in enumerate(grid.columns([column])[0])]
    lengths = iter(TokenCounter(reading).count([message.text for chat in chats for message in chat]).tolist())
    rows: list[tuple[int, int, int, int]] = []
    prefixes: list[Prefix] = []
    systems: dict[str, int] = {}
    session = 0
    for row, chat in enumerate(chats):
        tokens = [next(lengths) for _ in chat]
        if sum(tokens) > MAX_TOKENS:
            raise CellError(row, f"the conversation has over {MAX_TOKENS:,} tokens. Shorten it")
        shared: Prefix = ()
        if chat and chat[0].speaker == _SYSTEM and tokens[0]:
            shared = ((tokens[0], systems.setdefault(chat[0].text, len(systems))),)
        before = len(rows)
        for history, answer in _exchanges(chat, tokens):
            rows.append((history, answer, session, 0 if len(rows) > before else -1))
            # It runs to the answer's end, so that the next turn hits the answer too.
            prefixes.append((*shared, (history + answer, -1 - session)))
        session += len(rows) > before
        reading.check_count(len(rows))
    if not rows:
        raise reading.fault("it holds no requests: no conversation has a question and then an answer")
    if session < len(chats):
        reading.warnings.append(f"Left out {counted(len(chats) - session, 'conversation')} with no answered question.")
    inputs, outputs, sessions, pause_ns = np.array(rows, dtype=np.int64).T.copy()
    workload = Workload(np.zeros_like(inputs), inputs, outputs, prefixes=prefixes, session=sessions, pause_ns=pause_ns)
    return Trace(workload, "ShareGPT" if plain(name) == "conversations" else "Chat messages", timed=False)


def _exchanges(chat: list[_Message], tokens: list[int]) -> Iterator[tuple[int, int]]:
    """The tokens before each answer, and in it. Answers in a row are one, and one to no question is only history."""
    history, answer, asked = 0, 0, False
    for message, count in zip(chat, tokens, strict=True):
        if message.speaker == _ANSWERS and asked:
            answer += count
        elif count:
            if answer:
                yield history, answer
                history, answer, asked = history + answer, 0, False
            history += count
            asked |= message.speaker == _ASKS
    if answer:
        yield history, answer


def _messages(name: str, row: int, value: Any) -> list[_Message]:
    try:
        # A CSV file can hold the list only as JSON text.
        listed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        listed = None
    if not isinstance(listed, list):
        raise CellError(
            row, f"{name} is {'missing' if is_blank(value) else shown(value)}. It must be a list of messages"
        )
    messages = []
    for number, message in enumerate(listed, 1):
        try:
            messages.append(_message(message))
        except ValueError as error:
            raise CellError(row, f"message {number} {error}") from None
    return messages


def _message(message: Any) -> _Message:
    fields = {key.strip().lower(): value for key, value in message.items()} if isinstance(message, dict) else {}
    speaker = fields.get("from") or fields.get("role")
    keys = [key for key in ("value", "content", "text") if key in fields]
    if not isinstance(speaker, str) or not (keys or "tool_calls" in fields):
        raise ValueError('must be an object with "from" and "value", or with "role" and "content"')
    if (kind := _SPEAKERS.get(speaker.strip().lower())) is None:
        raise ValueError(f"is from {shown(speaker)}. It must be from one of {', '.join(_SPEAKERS)}")
    content = next((fields[key] for key in keys if fields[key] is not None), "")
    text = "".join(map(_text, content if isinstance(content, list) else [content]))
    # The model wrote its calls of tools, so they are part of the answer.
    calls = fields.get("tool_calls")
    return _Message(kind, text + json.dumps(calls, ensure_ascii=False, default=str) if calls else text)


def _text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if type(text) in (str, int, float):
        return str(text)
    kind = part.get("type", part) if isinstance(part, dict) else part
    raise ValueError(f"has a part that is not text: {shown(kind)}. Images and audio are not supported, so remove it")
