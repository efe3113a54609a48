"""Sees each order through a fleet: to a replica, from prefill on to decode, and elsewhere if its replica dies."""

from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from testbed.config.pools import Role
from testbed.policy.admission.queue_limit import NO_QUEUE_LIMIT, QueueLimit
from testbed.policy.failover import Failover
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.serving.answers import adapter_salt
from testbed.serving.server.engine.fleet import Fleet, Replica
from testbed.serving.server.engine.messages import (
    Cancel,
    EngineCoreFailed,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FromCore,
    Refused,
)

_PROMPT_ONLY = {"temperature": 0, "max_tokens": 1}


class OutputHandler(Protocol):
    def on_message(self, replica: Replica, message: FromCore) -> None:
        """A report has only the pieces of open orders. A `EngineCoreFailed` comes before what follows from it."""

    def stream_has_begun(self, order: int) -> bool:
        """Returns whether some of the request's tokens have been passed on to its client."""

    def start_over(self, order: int) -> None:
        """Forgets the tokens of a request that is resent because its replica has died."""

    def lose(self, order: int, replica: Replica | None, why: str) -> None:
        """It has ended with an error, on that replica or on the way to one."""

    def reject(self, order: int) -> None:
        """Ends a request that found the queue of its decode replica full. Only one placed with a limit can."""
        return


@dataclass(eq=False, slots=True)
class _Job:
    order: EngineCoreRequest
    # For routers.
    request: Request
    queue_limit: QueueLimit
    open_answers: set[int] = field(default_factory=set)
    resends: int = 0
    replica: Replica | None = None
    # The prefill replica, while it keeps the prompt's blocks, and its last piece.
    holder: Replica | None = None
    prefilled: EngineCoreOutput | None = None


class FleetClient:
    def __init__(self, fleet: Fleet, sender: OutputHandler) -> None:
        self._fleet, self._sender = fleet, sender
        self._failover = Failover()
        self._jobs: dict[int, _Job] = {}
        fleet.on_message = self._hear

    def place(self, order: EngineCoreRequest, queue_limit: QueueLimit = NO_QUEUE_LIMIT) -> bool:
        """Sends a request on its way. Returns False, and forgets it, if the queue of its replica is full."""
        keys = TokenKeys(order.token_ids, adapter_salt(order.adapter, order.cache_salt))
        max_tokens = order.params.get("max_tokens") or self._fleet.max_model_len
        request = Request(order.id, len(order.token_ids), max_tokens, keys, order.priority)
        request.adapter = order.adapter
        order.describe(request)
        self._jobs[order.id] = job = _Job(order, request, queue_limit)
        return self._begin(job, queue_limit)

    def cancel(self, order: int, index: int | None = None) -> Replica | None:
        """One answer that has had a token, or all. Returns where it was, unless it had ended."""
        if not (job := self._jobs.get(order)):
            return None
        if job.replica:
            job.replica.link.send(Cancel(order, index))
        job.open_answers -= {index}
        if index is None or not job.open_answers:
            self._end(job)
            self.retire_drained()
        return job.replica

    def retire_drained(self) -> None:
        for replica in [own for own in self._fleet.replicas.values() if own.state == "draining"]:
            if not any(replica in (job.replica, job.holder) for job in self._jobs.values()):
                self._fleet.retire(replica)

    def _begin(self, job: _Job, queue_limit: QueueLimit) -> bool:
        job.open_answers = set(range(job.order.params.get("n", 1)))
        if (role := self._fleet.sides[0].role) == "prefill":
            leg = replace(job.order, params=_PROMPT_ONLY, grammar=None, pools=False, hands_over=True)
            return self._send(job, role, leg, queue_limit)
        return self._send(job, role, job.order, queue_limit)

    def _send(self, job: _Job, role: Role, order: EngineCoreRequest, queue_limit: QueueLimit) -> bool:
        """Sends a request to the replica that the router picks. Returns False if that one's queue is full."""
        job.replica = self._fleet.route(role, job.request)
        if not job.replica:
            self._end(job)
            self._sender.lose(order.id, None, f"No {'' if role == 'combined' else f'{role} '}replica is serving.")
        # Requests still on their way to the core do not count: a burst that can run at once is no queue.
        elif queue_limit.is_full(job.replica.load.waiting):
            self._end(job)
            return False
        else:
            self._fleet.send(job.replica, order)
        return True

    def _hear(self, replica: Replica, message: FromCore) -> None:
        if isinstance(message, EngineCoreOutputs):
            message.pieces = [piece for piece in message.pieces if self._passes(replica, piece)]
        elif isinstance(message, Refused) and (job := self._jobs.get(message.order)):
            self._end(job)
        self._sender.on_message(replica, message)
        if isinstance(message, EngineCoreFailed):
            self._rescue(replica, f"The engine core has died: {message.message}")
        self.retire_drained()

    def _passes(self, replica: Replica, piece: EngineCoreOutput) -> bool:
        """Whether it is for the sender. As in the simulator, the admission and the hits are those of the prefill."""
        if not (job := self._jobs.get(piece.order)) or job.replica is not replica:
            return False
        if replica.side.role == "prefill":
            job.prefilled, job.holder = piece, replica if replica.ready.kv_address else None
            if not self._send(job, "decode", replace(job.order, kv_from=replica.ready.kv_address), job.queue_limit):
                self._sender.reject(job.order.id)
            return False
        if before := job.prefilled:
            self._release(job)
            piece.admitted_ns, piece.cached_tokens = before.admitted_ns, before.cached_tokens
            piece.preemptions += before.preemptions
        if piece.finish_reason:
            job.open_answers.discard(piece.index)
            if not job.open_answers:
                self._end(job)
        return True

    def _rescue(self, dead: Replica, why: str) -> None:
        """An order whose holder is dead goes on, and computes what it cannot pull."""
        for job in list(self._jobs.values()):
            if job.holder is dead:
                job.holder = None
            if job.replica is dead:
                self._release(job)
                if self._failover.should_resend(
                    job.resends,
                    other_replica_serves=any(self._fleet.serving(dead.side.role)),
                    stream_has_begun=self._sender.stream_has_begun(job.order.id),
                ):
                    job.resends += 1
                    self._sender.start_over(job.order.id)
                    self._begin(job, NO_QUEUE_LIMIT)
                else:
                    self._end(job)
                    self._sender.lose(job.order.id, dead, why)

    def _release(self, job: _Job) -> None:
        if job.holder:
            job.holder.link.send(Cancel(job.order.id, None))
            job.holder = None

    def _end(self, job: _Job) -> None:
        self._release(job)
        del self._jobs[job.order.id]
