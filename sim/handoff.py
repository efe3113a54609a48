"""Disaggregation: one replica computes a prompt, and another pulls its KV and decodes."""

from functools import partial

from testbed.policy.admission.queue_limit import QueueLimit
from testbed.policy.request import FinishReason, OffloadedKV
from testbed.results.records import CRASHED, QUEUE_FULL, REJECTED, ReplicaLog
from testbed.sim.attempt import Attempt
from testbed.sim.fleet import SimFleet
from testbed.sim.gateway import Gateway
from testbed.sim.links import Links, Transfer
from testbed.sim.timeline import Timeline


class Handoff:
    """Follows vLLM's NIXL connector: a decode replica admits the request, and then pulls the blocks that it lacks.

    It computes the prompt's last token again, and gives the first of the answer. The prefill replica holds the
    blocks until they have been pulled, so a full decode pool or a slow link holds up prefills too.
    """

    def __init__(self, gateway: Gateway, prefill: SimFleet, decode: SimFleet, links: Links, timeline: Timeline) -> None:
        self._gateway = gateway
        self._prefill = prefill
        self._decode = decode
        self._links = links
        self._timeline = timeline
        self._queue_limit = QueueLimit(decode.settings.max_queue)
        gateway.forward, gateway.abandon = self._begin, self._drop_leg
        prefill.on_finish, prefill.on_crash = self._prefilled, self._crashed
        decode.on_admit, decode.on_pull = self._drop_leg, self._pull

    def _begin(self, attempt: Attempt, now_ns: int, queue_limit: QueueLimit) -> bool:
        leg = attempt.leg = Attempt(
            attempt.id,
            attempt.prompt_tokens,
            1,
            attempt.keys,
            attempt.priority,
            tenant=attempt.tenant,
            session=attempt.session,
            limits=attempt.limits,
            adapter=attempt.adapter,
            keeps_blocks=True,
            parent=attempt,
        )
        leg.arrival_ns = attempt.arrival_ns
        return self._prefill.dispatch(leg, now_ns, queue_limit)

    def _prefilled(self, log: ReplicaLog, leg: Attempt) -> None:
        if (attempt := leg.parent) is None:
            self._timeline.at(leg.finish_ns + 1, partial(self._release, leg))
        elif leg.finish_reason is FinishReason.REJECTED:
            self._gateway.end(attempt, REJECTED, leg.finish_ns)
        else:
            attempt.prefilled = leg.first_admitted_ns, leg.cached_tokens, leg.preemptions
            self._timeline.at(leg.finish_ns, partial(self._hand_over, attempt))

    def _hand_over(self, attempt: Attempt, now_ns: int) -> None:
        if not attempt.settled:
            attempt.parked = OffloadedKV(attempt.prompt_tokens - 1, is_remote=self._links.wiring.takes_time)
            if not self._decode.dispatch(attempt, now_ns, self._queue_limit):
                self._gateway.end(attempt, QUEUE_FULL, now_ns)

    def _pull(self, attempt: Attempt, cached_tokens: int, now_ns: int) -> None:
        leg = attempt.leg
        if leg and leg.server and attempt.server:
            transfer = Transfer(
                tokens=attempt.prompt_tokens - cached_tokens,
                asked_ns=now_ns,
                prefill_ns=leg.finish_ns - leg.first_admitted_ns,
                is_wanted=lambda: not attempt.settled,
                on_arrival=partial(self._arrived, attempt),
            )
            self._links.send(transfer, leg.server.id + leg.rank, attempt.server.id + attempt.rank)

    def _arrived(self, attempt: Attempt, now_ns: int) -> None:
        if attempt.server and not attempt.settled:
            self._drop_leg(attempt, now_ns)
            attempt.server.receive_kv(attempt, now_ns)

    def _crashed(self, log: ReplicaLog, leg: Attempt, now_ns: int) -> None:
        if leg.parent and not self._gateway.fail_over(leg.parent, self._prefill, now_ns):
            self._gateway.end(leg.parent, CRASHED, now_ns)

    def _drop_leg(self, attempt: Attempt, now_ns: int) -> None:
        if leg := attempt.leg:
            attempt.leg = leg.parent = None
            self._prefill.unrouted.pop(leg, None)
            # The prefill replica may have planned its step for this instant already.
            self._timeline.at(now_ns + 1, partial(self._release, leg))

    def _release(self, leg: Attempt, now_ns: int) -> None:
        if leg.server:
            (leg.server.free_held_blocks if leg.finish_reason else leg.server.abort)(leg, now_ns)
