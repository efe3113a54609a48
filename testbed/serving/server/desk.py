"""The front end's account of what is open: it places orders with the core, and hands each report's pieces out."""

import asyncio
import logging
from itertools import count
from typing import Any

from testbed.serving.server.calls import Call, Choice, Question
from testbed.serving.server.errors import ApiError
from testbed.serving.server.link import CoreLink
from testbed.serving.server.messages import (
    Cancel,
    Command,
    CommandName,
    Failed,
    FromCore,
    Order,
    Refused,
    Reply,
    Report,
)
from testbed.serving.server.metrics import Metrics

_log = logging.getLogger(__name__)


class Desk:
    def __init__(self, link: CoreLink, tokenizer: Any, metrics: Metrics, max_queue: int, max_num_seqs: int) -> None:
        self._link, self._tokenizer, self._metrics, self._max_queue = link, tokenizer, metrics, max_queue
        self._ids = count()
        # By the order's id, and the answer's index in it.
        self._open: dict[tuple[int, int], Choice] = {}
        self._max_num_seqs, self._waiting = max_num_seqs, 0
        self._one_command = asyncio.Lock()
        self._reply: asyncio.Future[str | None] | None = None
        self.asleep = False
        self.death: str | None = None

    def start(self) -> None:
        self._link.listen(self._hear)

    def check_alive(self) -> None:
        if self.death:
            raise ApiError(503, self.death)

    def check_room(self, answers: int = 1) -> None:
        """Raises `ApiError` unless it can take a request now. The core's count of its queue is a step old."""
        self.check_alive()
        if self.asleep:
            raise ApiError(503, "The engine is asleep. POST /wake_up wakes it.")
        waiting = max(self._waiting + 1, len(self._open) + answers - self._max_num_seqs)
        if self._open and waiting > self._max_queue:
            self._metrics.turned_away.inc()
            raise ApiError(429, f"The queue is full, at {self._max_queue:,} requests. Try again later.")

    def place(self, question: Question, arrival_ns: int) -> Call:
        """The call must be closed. Raises `ApiError`."""
        self.check_room(len(question.prompts) * question.params.n)
        call, params = Call(question, arrival_ns, self._tokenizer), question.params
        arguments = vars(params) | {"stop": (), "logit_bias": dict(params.logit_bias)}
        choices = iter(call.choices)
        for prompt in question.prompts:
            call.orders.append(order := next(self._ids))
            self._open |= {(order, index): next(choices) for index in range(params.n)}
            terms = prompt.cache_salt, question.priority, question.tenant, question.adapter
            task = question.grammar, bool(question.embedding_format)
            self._link.send(Order(order, arrival_ns, prompt.token_ids, arguments, *terms, *task))
        return call

    def close(self, call: Call) -> None:
        """Cancels whatever of it has not ended."""
        for order in call.orders:
            left = [self._open.pop((order, index), None) for index in range(call.question.params.n)]
            if unfinished := sum(map(bool, left)):
                self._link.send(Cancel(order, None))
                self._metrics.endings["abort"].inc(unfinished)
        # They refer to it, and so would wait for a garbage collection.
        call.choices = []

    def fail_all(self, error: ApiError) -> None:
        for choice in self._open.values():
            choice.call.fail(error)

    async def command(self, name: CommandName) -> None:
        """Raises `ApiError`. A sleeping engine has no cache, and one that is awake needs no waking."""
        async with self._one_command:
            self.check_alive()
            if self.asleep != (name == "wake_up"):
                return
            self.asleep |= name == "sleep"
            self._reply = asyncio.get_running_loop().create_future()
            self._link.send(Command(name))
            refusal = await self._reply
            self.check_alive()
            if refusal:
                raise ApiError(409, refusal)
            self.asleep = name == "sleep"
            self._metrics.set_asleep(self.asleep)

    def _hear(self, message: FromCore) -> None:
        if isinstance(message, Report):
            self._hand_out(message)
            return
        if isinstance(message, Refused):
            self._refuse(message)
            return
        if isinstance(message, Failed) and not self.death:
            self.death = f"The engine core has died: {message.message}"
            _log.error(self.death)
            self.fail_all(ApiError(500, self.death))
            self._metrics.endings["error"].inc(len(self._open))
            self._metrics.observe_load(Report([], 0, 0, 0, 0, 0, 0))
            self._open.clear()
        if self._reply and not self._reply.done():
            self._reply.set_result(message.refusal if isinstance(message, Reply) else None)

    def _refuse(self, refused: Refused) -> None:
        """The core has dropped the order. The call's others are cancelled when it is closed."""
        for key in [key for key in self._open if key[0] == refused.order]:
            call = self._open.pop(key).call
            call.fail(ApiError(400, refused.message, call.question.grammar_field))
            self._metrics.endings["error"].inc()

    def _hand_out(self, report: Report) -> None:
        self._waiting = report.waiting
        self._metrics.observe_load(report)
        for piece in report.pieces:
            if not (choice := self._open.get(key := (piece.order, piece.index))):
                continue
            tokens, last_ns = choice.tokens, choice.last_token_ns
            choice.take(piece, report.time_ns)
            choice.call.changed(choice)
            self._metrics.observe_tokens(choice, choice.tokens - tokens, last_ns, first_answer=not piece.index)
            if choice.finish_reason:
                del self._open[key]
                self._metrics.observe_end(choice)
                if not piece.finish_reason:
                    self._link.send(Cancel(*key))
