"""Conversations: ShareGPT's, or lists of OpenAI-style messages. Each answer is a request."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.config.tables import plain_name
from testbed.workload.trace import Trace
from testbed.workload.traces.cells.token_counter import TokenCounter
from testbed.workload.traces.context import ReadContext, counted
from testbed.workload.traces.rows.attributes import with_attributes
from testbed.workload.traces.rows.messages import ASSISTANT, SYSTEM, USER, Chat, read_chats
from testbed.workload.traces.rows.outcomes import served_rows
from testbed.workload.traces.rows.sessions import sorted_arrivals
from testbed.workload.traces.sources.base import CellError, Cells, is_blank
from testbed.workload.traces.trace_file import TraceFile
from testbed.workload.workload import Prefix, Workload

_ROWS_SAMPLED = 100


class _Turn(NamedTuple):
    """The tokens before an answer, in it, and in its reasoning."""

    history_tokens: int
    answer_tokens: int
    reasoning_tokens: int


class _TurnRequest(NamedTuple):
    """One row of the workload."""

    input_tokens: int
    output_tokens: int
    session: int
    # -1 for a first turn.
    pause_ns: int
    chat_index: int


def matches(file: TraceFile) -> bool:
    """Whether a row is a whole conversation, and not one request whose messages end in a question."""
    columns = file.columns
    if "messages" not in columns:
        return False
    has_answer = "output" in columns or "answer" in columns
    if not has_answer and "max_tokens" not in columns:
        return True
    sample = columns["messages"].values[:_ROWS_SAMPLED]
    chats = read_chats(columns.only([row for row, value in enumerate(sample) if not is_blank(value)]))
    num_unanswered = sum(chat[-1].speaker != ASSISTANT for chat in chats if chat)
    if 2 * num_unanswered <= len(chats):
        return True
    if has_answer:
        return False
    raise file.context.error(
        "its rows are requests with no answer's length. "
        f"To let each run to its limit, add --trace-columns output={columns['max_tokens'].name}"
    )


def read(file: TraceFile) -> Trace:
    """Makes a request of each answer, whose prompt is all that came before."""
    context = file.context
    columns = file.columns
    if columns.where("delay", bool).any():
        hint = "Add --trace-columns delay=none, and give the pause between turns with --think-time"
        raise context.error(f"{columns['delay'].name} does not say which turn of a conversation waits. {hint}")
    columns = columns.only(np.flatnonzero(served_rows(context, columns)).tolist())
    starts_ns, rows_by_time = sorted_arrivals(context, columns, None)
    columns = columns.only(rows_by_time)
    chats = read_chats(columns)
    requests, prefixes = _make_requests(context, chats, columns["messages"])
    if not requests:
        raise context.error("it holds no requests: no conversation has a question and then an answer")
    _warn_of_unused_parts(context, chats, num_sessions=requests[-1].session + 1)
    inputs, outputs, sessions, pause_ns, chat_indices = np.array(requests, dtype=np.int64).T.copy()
    arrival_ns = starts_ns[chat_indices] - starts_ns[chat_indices[0]]
    workload = Workload(arrival_ns, inputs, outputs, prefixes=prefixes, session=sessions, pause_ns=pause_ns)
    workload = with_attributes(context, workload, columns.only(chat_indices.tolist()))
    name = "ShareGPT" if plain_name(columns["messages"].name) == "conversations" else "Chat messages"
    return Trace(workload, name, timed="time" in columns)


def _make_requests(context: ReadContext, chats: list[Chat], cells: Cells) -> tuple[list[_TurnRequest], list[Prefix]]:
    """Returns a request for each turn of each chat, and its prefix. `cells` are those that the chats came from."""
    requests: list[_TurnRequest] = []
    prefixes: list[Prefix] = []
    system_prompt_ids: dict[str, int] = {}
    session = 0
    for index, (tokens, reasoning_tokens) in enumerate(_count_tokens(context, chats)):
        chat = chats[index]
        if sum(tokens) + sum(reasoning_tokens) > MAX_TOKENS:
            raise CellError(cells.rows[index], f"the conversation has over {MAX_TOKENS:,} tokens. Shorten it")
        system_prefix: Prefix = ()
        if chat and chat[0].speaker == SYSTEM and tokens[0]:
            identity = system_prompt_ids.setdefault(chat[0].text, len(system_prompt_ids))
            system_prefix = ((tokens[0], identity),)
        turns = list(_turns(chat, tokens, reasoning_tokens))
        pause_ns = -1
        for history, answer, reasoning in turns:
            requests.append(_TurnRequest(history, answer + reasoning, session, pause_ns, index))
            pause_ns = 0
            # The next turn hits the answer too, unless reasoning that it no longer has came first.
            shared_tokens = history if reasoning else history + answer
            prefixes.append((*system_prefix, (shared_tokens, -1 - session)))
        if turns:
            session += 1
        context.check_count(len(requests))
    return requests, prefixes


def _count_tokens(context: ReadContext, chats: list[Chat]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields for each chat the tokens in each message's text, and in its reasoning. All are counted in one batch."""
    counter = TokenCounter(context)
    messages = [message for chat in chats for message in chat]
    text_lengths = iter(counter.count([message.text for message in messages]).tolist())
    reasoning_lengths = iter(counter.count([message.reasoning for message in messages if message.reasoning]).tolist())
    for chat in chats:
        tokens = [next(text_lengths) for _ in chat]
        reasoning_tokens = [next(reasoning_lengths) if message.reasoning else 0 for message in chat]
        yield tokens, reasoning_tokens


def _turns(chat: Chat, tokens: list[int], reasoning_tokens: list[int]) -> Iterator[_Turn]:
    """Yields a turn for each answer. Answers in a row are one, and one to no question is only history."""
    history = answer = reasoning = 0
    has_question = False
    for message, count, reasoning_count in zip(chat, tokens, reasoning_tokens, strict=True):
        if message.speaker == ASSISTANT and has_question:
            answer += count
            reasoning += reasoning_count
        elif count:
            if answer or reasoning:
                yield _Turn(history, answer, reasoning)
                history += answer
                answer = reasoning = 0
                has_question = False
            history += count
            has_question |= message.speaker == USER
    if answer or reasoning:
        yield _Turn(history, answer, reasoning)


def _warn_of_unused_parts(context: ReadContext, chats: list[Chat], num_sessions: int) -> None:
    if num_unanswered := len(chats) - num_sessions:
        context.warnings.append(f"Left out {counted(num_unanswered, 'conversation')} with no answered question.")
    if any(message.has_time for chat in chats for message in chat):
        context.warnings.append(
            "A message's own timestamp or delay is not used: a later turn is due --think-time after the answer."
        )
