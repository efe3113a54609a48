"""Makes requests of conversations: ShareGPT's, or lists of OpenAI-style messages."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.config.tables import plain_name
from testbed.workload.trace import Trace
from testbed.workload.traces.cells.token_counter import TokenCounter
from testbed.workload.traces.context import ReadContext, counted
from testbed.workload.traces.rows.attributes import with_terms
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.rows.outcomes import served_rows
from testbed.workload.traces.rows.sessions import arrivals
from testbed.workload.traces.sources.base import CellError, is_blank, shown
from testbed.workload.workload import Column, Prefix, Workload

_SYSTEM, _ASKS, _ANSWERS = range(3)
_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), _SYSTEM),
    **dict.fromkeys(("human", "user", "tool", "function", "observation"), _ASKS),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", "bot", "ai", "function_call"), _ANSWERS),
}
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TIME_KEYS = ("timestamp", "delay", "think_time")
_ROWS_SAMPLED = 100


class _Message(NamedTuple):
    speaker: int
    text: str
    # It is generated with the answer, and chat templates drop it from the history.
    reasoning: str = ""
    has_time: bool = False


def holds_whole_chats(reading: ReadContext, columns: Columns) -> bool:
    """Whether a row is a conversation, and not one request whose messages end in a question. Raises `InputError`."""
    has_answer = "output" in columns or "answer" in columns
    if not has_answer and "max_tokens" not in columns:
        return True
    cells = columns["messages"]
    filled = [row for row, value in enumerate(cells.values[:_ROWS_SAMPLED]) if not is_blank(value)]
    chats = _chats(columns.only(filled))
    if 2 * sum(chat[-1].speaker != _ANSWERS for chat in chats if chat) <= len(chats):
        return True
    if has_answer:
        return False
    raise reading.error(
        "its rows are requests with no answer's length. "
        f"To let each run to its limit, add --trace-columns output={columns['max_tokens'].name}"
    )


def prompt_lengths(columns: Columns, counter: TokenCounter) -> Column:
    """Counts the tokens in all of each row's messages. Raises `CellError`."""
    return counter.count(["".join(message.text for message in chat) for chat in _chats(columns)])


def read_chats(reading: ReadContext, columns: Columns) -> Trace:
    """A request for each answer, whose prompt is all that came before. Raises `InputError` and `CellError`."""
    if "delay" in columns and columns.where("delay", bool).any():
        advice = "Add --trace-columns delay=none, and give the pause between turns with --think-time"
        raise reading.error(f"{columns['delay'].name} does not say which turn of a conversation waits. {advice}")
    columns = columns.only(np.flatnonzero(served_rows(reading, columns)).tolist())
    starts_ns, order = arrivals(reading, columns, None)
    columns = columns.only(order)
    chats = _chats(columns)
    counter = TokenCounter(reading)
    lengths = iter(counter.count([message.text for chat in chats for message in chat]).tolist())
    reasoning_lengths = iter(counter.count([m.reasoning for chat in chats for m in chat if m.reasoning]).tolist())
    rows: list[tuple[int, int, int, int, int]] = []
    prefixes: list[Prefix] = []
    systems: dict[str, int] = {}
    session = 0
    for position, chat in enumerate(chats):
        tokens = [next(lengths) for _ in chat]
        reasoning = [next(reasoning_lengths) if message.reasoning else 0 for message in chat]
        if sum(tokens) + sum(reasoning) > MAX_TOKENS:
            row = columns["messages"].rows[position]
            raise CellError(row, f"the conversation has over {MAX_TOKENS:,} tokens. Shorten it")
        shared: Prefix = ()
        if chat and chat[0].speaker == _SYSTEM and tokens[0]:
            shared = ((tokens[0], systems.setdefault(chat[0].text, len(systems))),)
        before = len(rows)
        for history, answer, reasoned in _exchanges(chat, tokens, reasoning):
            rows.append((history, answer + reasoned, session, 0 if len(rows) > before else -1, position))
            # The next turn hits the answer too, unless reasoning that it no longer has came first.
            prefixes.append((*shared, (history if reasoned else history + answer, -1 - session)))
        session += len(rows) > before
        reading.check_count(len(rows))
    if not rows:
        raise reading.error("it holds no requests: no conversation has a question and then an answer")
    if session < len(chats):
        reading.warnings.append(f"Left out {counted(len(chats) - session, 'conversation')} with no answered question.")
    if any(message.has_time for chat in chats for message in chat):
        reading.warnings.append(
            "A message's own timestamp or delay is not used: a later turn is due --think-time after the answer."
        )
    inputs, outputs, sessions, pause_ns, positions = np.array(rows, dtype=np.int64).T.copy()
    arrival_ns = starts_ns[positions] - starts_ns[positions[0]]
    workload = Workload(arrival_ns, inputs, outputs, prefixes=prefixes, session=sessions, pause_ns=pause_ns)
    name = "ShareGPT" if plain_name(columns["messages"].name) == "conversations" else "Chat messages"
    return Trace(with_terms(reading, workload, columns.only(positions.tolist())), name, timed="time" in columns)


def _exchanges(chat: list[_Message], tokens: list[int], reasoning: list[int]) -> Iterator[tuple[int, int, int]]:
    """The tokens before each answer, in it, and in its reasoning.

    Answers in a row are one, and one to no question is only history.
    """
    history, answer, reasoned, asked = 0, 0, 0, False
    for message, count, reasoning_count in zip(chat, tokens, reasoning, strict=True):
        if message.speaker == _ANSWERS and asked:
            answer += count
            reasoned += reasoning_count
        elif count:
            if answer or reasoned:
                yield history, answer, reasoned
                history, answer, reasoned, asked = history + answer, 0, 0, False
            history += count
            asked |= message.speaker == _ASKS
    if answer or reasoned:
        yield history, answer, reasoned


def _chats(columns: Columns) -> list[list[_Message]]:
    """Each row's messages. A system prompt and tools in columns of their own join the system message."""
    cells = columns["messages"]
    preambles = [columns[role].filled("").values for role in ("system", "tools") if role in columns]
    chats = []
    for position, (row, value) in enumerate(zip(cells.rows, cells.values, strict=True)):
        chat = _messages(cells.name, row, value)
        if preamble := "".join(_as_text(values[position]) for values in preambles if values[position]):
            if chat and chat[0].speaker == _SYSTEM:
                preamble += chat.pop(0).text
            chat.insert(0, _Message(_SYSTEM, preamble))
        chats.append(chat)
    return chats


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
    if not isinstance(speaker, str) or not (keys or fields.keys() & _CALL_KEYS):
        raise ValueError('must be an object with "from" and "value", or with "role" and "content"')
    if (kind := _SPEAKERS.get(speaker.strip().lower())) is None:
        raise ValueError(f"is from {shown(speaker)}. It must be from one of {', '.join(_SPEAKERS)}")
    content = next((fields[key] for key in keys if fields[key] is not None), "")
    text = "".join(map(_text, content if isinstance(content, list) else [content]))
    # The model wrote its calls of tools, so they are part of the answer.
    if calls := next(filter(None, map(fields.get, _CALL_KEYS)), None):
        text += _as_text(calls)
    reasoning = next(filter(None, map(fields.get, _REASONING_KEYS)), "")
    return _Message(kind, text, _as_text(reasoning), any(map(fields.get, _TIME_KEYS)))


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if type(text) in (str, int, float):
        return str(text)
    kind = part.get("type", part) if isinstance(part, dict) else part
    raise ValueError(f"has a part that is not text: {shown(kind)}. Images and audio are not supported, so remove it")
