"""The front end's account of what is open: it places orders with the cores, and hands each report's pieces out."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from testbed.policy.admission.queue_limit import NO_QUEUE_LIMIT, QueueLimit
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.output_collector import Choice, OutputCollector, ParsedRequest
from testbed.serving.server.engine.fleet import Fleet, Replica
from testbed.serving.server.engine.fleet_client import FleetClient, OutputHandler
from testbed.serving.server.engine.messages import (
    Command,
    CommandName,
    EngineCoreFailed,
    EngineCoreOutputs,
    EngineCoreReady,
    EngineCoreRequest,
    FromCore,
    Refused,
    Reply,
)
from testbed.serving.server.metrics import Metrics
from testbed.serving.token_text import TokenBytes

# A step may admit every cached prompt that waits, and other requests queue behind those that are not cached.
_MAX_UNSTARTED_TOKENS = 1 << 18


@dataclass
class _Backlog:
    """A call's prompts that are still to be sent to a core, which happens as the earlier ones start."""

    # Each with its order's id.
    unsent: deque[tuple[int, Sequence[int]]]
    # By order: the prompt tokens, over all answers, of those that were sent and have no token yet.
    unstarted: dict[int, int] = field(default_factory=dict)


class AsyncLLM(OutputHandler):
    def __init__(self, fleet: Fleet, tokenizer: Any, metrics: Metrics, max_queue: int) -> None:
        self.fleet = fleet
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._queue_limit = QueueLimit(max_queue)
        self.fleet_client = FleetClient(fleet, self)
        self._token_bytes = TokenBytes(tokenizer)
        self._ids = count()
        self._backlogs: dict[OutputCollector, _Backlog] = {}
        # By the order's id, and the answer's index in it.
        self._open: dict[tuple[int, int], Choice] = {}
        self._calls: dict[int, OutputCollector] = {}
        self._one_command = asyncio.Lock()
        self._replies: dict[Replica, asyncio.Future[str | None]] = {}
        self.asleep = False
        for replica in fleet.serving():
            self.on_message(replica, replica.ready)

    @property
    def death(self) -> str | None:
        """Why it cannot serve, if it cannot."""
        for side in self.fleet.sides:
            if not any(self.fleet.serving(side.role)):
                failure = next(filter(None, (own.failure for own in self.fleet.replicas.values())), None)
                return f"The engine core has died: {failure.message}" if failure else "No replica is serving."
        return None

    def check_alive(self) -> None:
        if death := self.death:
            raise ApiError(503, death)

    def check_room(self, answers: int = 1) -> None:
        """Raises `ApiError` for a request that no replica could take now, whichever the router picks."""
        self.check_alive()
        if self.asleep:
            raise ApiError(503, "The engine is asleep. POST /wake_up wakes it.")
        if not self._open:
            return
        replicas = list(self.fleet.serving())
        max_running_seqs = sum(replica.ready.config.max_num_seqs for replica in replicas)
        if self._queue_limit.overflows(len(self._open) + answers, max_running_seqs, len(replicas)):
            raise self._turn_away()
        for side in self.fleet.sides:
            if all(self._queue_limit.is_full(replica.load.waiting) for replica in self.fleet.serving(side.role)):
                raise self._turn_away()

    def _turn_away(self) -> ApiError:
        """Counts a request that `--max-queue` rejects, and returns its error."""
        self._metrics.turned_away.inc()
        return ApiError(429, f"The queue is full, at {self._queue_limit.max_queue:,} requests. Try again later.")

    def place(self, question: ParsedRequest, arrival_ns: int) -> OutputCollector:
        """The call must be closed. Raises `ApiError`."""
        self.check_room(len(question.prompts) * question.params.n)
        # A core's count of its queue is a step old, so with nothing open it is out of date.
        queue_limit = self._queue_limit if self._open else NO_QUEUE_LIMIT
        call = OutputCollector(question, arrival_ns, self._tokenizer, self._token_bytes)
        choices = iter(call.choices)
        for _ in question.prompts:
            call.orders.append(order := next(self._ids))
            self._calls[order] = call
            self._open |= {(order, index): next(choices) for index in range(question.params.n)}
        self._backlogs[call] = _Backlog(deque(zip(call.orders, question.prompts, strict=True)))
        try:
            self._send_prompts(call, queue_limit)
        except BaseException:
            self.close(call)
            raise
        return call

    def _send_prompts(self, call: OutputCollector, queue_limit: QueueLimit = NO_QUEUE_LIMIT) -> None:
        """Sends as many of a call's prompts as may be under way. Raises `ApiError` if the first meets a full queue."""
        question, params, backlog = call.question, call.question.params, self._backlogs[call]
        arguments = vars(params) | {"stop": (), "logit_bias": dict(params.logit_bias)}
        terms = question.cache_salt, question.priority, question.tenant, question.adapter
        task = question.grammar, bool(question.embedding_format)
        unstarted_tokens = sum(backlog.unstarted.values())
        while backlog.unsent:
            order, prompt = backlog.unsent[0]
            # Every order carries the two lists, which cost as much as tokens of a prompt.
            tokens = params.n * (len(prompt) + len(params.logit_bias) + len(params.stop_token_ids))
            if backlog.unstarted and unstarted_tokens + tokens > _MAX_UNSTARTED_TOKENS:
                return
            backlog.unsent.popleft()
            backlog.unstarted[order] = tokens
            unstarted_tokens += tokens
            request = EngineCoreRequest(order, call.arrival_ns, list(prompt), arguments, *terms, *task)
            if not self.fleet_client.place(request, queue_limit):
                raise self._turn_away()
            # A call is admitted once, so its later prompts are not turned away for queueing behind its first.
            queue_limit = NO_QUEUE_LIMIT
        del self._backlogs[call]

    def close(self, call: OutputCollector) -> None:
        """Cancels whatever of it has not ended."""
        self._backlogs.pop(call, None)
        for order in call.orders:
            if order in self._calls:
                self._give_up(order, self.fleet_client.cancel(order), "abort")
                del self._calls[order]
        # They refer to it, and so would wait for a garbage collection.
        call.choices = []

    def fail_all(self, error: ApiError) -> None:
        for choice in self._open.values():
            choice.call.fail(error)

    async def command(self, name: CommandName) -> None:
        """Raises `ApiError`. A sleeping engine has no cache, and one that is awake needs no waking."""
        async with self._one_command:
            self.check_alive()
            if any(own.state in ("starting", "draining") for own in self.fleet.replicas.values()):
                raise ApiError(409, "A replica is starting or draining. Try again when it has.")
            self.asleep |= name == "sleep"
            for replica in [own for own in self.fleet.serving() if own.asleep == (name == "wake_up")]:
                # A decode replica may seem idle while its next order is still at the prefill side, or here.
                while name == "sleep" and (self._backlogs or (len(self.fleet.sides) > 1 and self._open)):
                    await asyncio.sleep(0.05)
                if replica.state != "serving":
                    continue
                self._replies[replica] = reply = asyncio.get_running_loop().create_future()
                replica.link.send(Command(name))
                refusal = await reply
                self.check_alive()
                if refusal:
                    raise ApiError(409, refusal)
                replica.asleep = name == "sleep"
                self._metrics.of(replica.id).set_asleep(replica.asleep)
            self.asleep &= name != "wake_up"
            self.fleet.reset_routers(self.fleet.sides[0].settings.seed)

    def on_message(self, replica: Replica, message: FromCore) -> None:
        if isinstance(message, EngineCoreOutputs):
            self._hand_out(replica, message)
        elif isinstance(message, EngineCoreReady):
            self._metrics.add_engine(replica.id, message.config)
        elif isinstance(message, Refused):
            if call := self._calls.get(message.order):
                call.fail(ApiError(400, message.message, call.question.grammar_field))
                self._give_up(message.order, replica, "error")
        else:
            if isinstance(message, EngineCoreFailed):
                self._metrics.observe_death(replica.id)
            if (reply := self._replies.pop(replica, None)) and not reply.done():
                reply.set_result(message.refusal if isinstance(message, Reply) else "The replica has died.")

    def stream_has_begun(self, order: int) -> bool:
        call = self._calls[order]
        return call.stream_has_begun(call.orders.index(order))

    def start_over(self, order: int) -> None:
        call = self._calls[order]
        fresh = call.start_over(call.orders.index(order))
        self._open |= {(order, index): choice for index, choice in enumerate(fresh)}

    def lose(self, order: int, replica: Replica | None, why: str) -> None:
        self._calls[order].fail(ApiError(500, why))
        self._give_up(order, replica, "error")

    def reject(self, order: int) -> None:
        self._calls[order].fail(self._turn_away())
        self._give_up(order, None, "error")

    def _give_up(self, order: int, replica: Replica | None, reason: str) -> None:
        left = [self._open.pop((order, index), None) for index in range(self._calls[order].question.params.n)]
        if replica:
            self._metrics.of(replica.id).endings[reason].inc(sum(map(bool, left)))

    def _hand_out(self, replica: Replica, report: EngineCoreOutputs) -> None:
        metrics = self._metrics.of(replica.id)
        metrics.observe_load(report)
        for piece in report.pieces:
            if not (choice := self._open.get(key := (piece.order, piece.index))):
                continue
            tokens, last_ns = choice.tokens, choice.last_token_ns
            choice.take(piece, report.time_ns)
            choice.call.changed(choice)
            metrics.observe_tokens(choice, choice.tokens - tokens, last_ns, first_answer=not piece.index)
            if choice.finish_reason:
                del self._open[key]
                metrics.observe_end(choice)
                if not piece.finish_reason:
                    self.fleet_client.cancel(*key)
            backlog = self._backlogs.get(choice.call)
            if backlog and backlog.unstarted.pop(piece.order, None):
                self._send_prompts(choice.call)
