"""Disaggregation: one replica computes a prompt, and another pulls its KV and decodes."""

from array import array
from functools import partial

from testbed.config.engines.registry import engine_profile
from testbed.policy.admission.queue_limit import NO_QUEUE_LIMIT, QueueLimit
from testbed.policy.request import FinishReason, OffloadedKV
from testbed.results.endings import CRASHED, QUEUE_FULL, REJECTED
from testbed.results.replica_log import ReplicaLog
from testbed.sim.attempt import Attempt, PrefillStats
from testbed.sim.fleet import SimFleet
from testbed.sim.gateway import Gateway
from testbed.sim.links import Links, Transfer
from testbed.sim.timeline import Timeline


class Handoff:
    """Moves a request's KV once its prompt is computed and a decode replica has admitted it.

    The engine's `HandoffRule` says which of the two comes first, and which side makes the first token. The prefill
    replica holds the blocks until they have moved, so a full decode pool or a slow link holds up prefills too.
    """

    def __init__(
        self, gateway: Gateway, prefill_fleet: SimFleet, decode_fleet: SimFleet, links: Links, timeline: Timeline
    ) -> None:
        """Puts itself between the gateway and the two fleets."""
        # For each prompt that was computed, its request's id and then the time.
        self.prefill_ends = array("q")
        self._gateway = gateway
        self._prefill_fleet = prefill_fleet
        self._decode_fleet = decode_fleet
        self._links = links
        self._timeline = timeline
        self._queue_limit = QueueLimit(decode_fleet.settings.max_queue)
        self._rule = engine_profile(decode_fleet.settings).handoff
        self._decode_config = decode_fleet.servers[0].replica_spec.config
        self._admits_first = self._rule.admits_before_prefill(self._decode_config.max_num_seqs)
        self._start = self._send_to_decode if self._admits_first else self._start_prefill
        gateway.forward = self._start_at_picked if gateway.dispatcher.has_pd_router else self._start
        gateway.drop_prefill = self._drop_prefill
        prefill_fleet.on_finish = self._on_prefilled
        prefill_fleet.on_crash = self._on_prefill_crash
        decode_fleet.on_admit = self._on_admit
        decode_fleet.on_pull = self._on_slot_taken

    def _start_at_picked(self, attempt: Attempt, now_ns: int, queue_limit: QueueLimit) -> bool:
        """Starts an attempt where `--pd-router` says, which may be a decode replica alone."""
        prefill, attempt.picked = self._gateway.dispatcher.route_pair(attempt, now_ns)
        if prefill and prefill is attempt.picked:
            return self._decode_fleet.dispatch(attempt, now_ns, queue_limit)
        attempt.picked_for_prefill = prefill
        return self._start(attempt, now_ns, queue_limit)

    def _start_prefill(self, attempt: Attempt, now_ns: int, queue_limit: QueueLimit) -> bool:
        """Sends the prompt to a prefill replica, as a request for one token. Returns False if its queue is full."""
        prefill = attempt.prefill = Attempt(
            attempt.id,
            attempt.prompt_tokens,
            max_tokens=1,
            keys=attempt.keys,
            priority=attempt.priority,
            tenant=attempt.tenant,
            session=attempt.session,
            program=attempt.program,
            limits=attempt.limits,
            adapter=attempt.adapter,
            images=attempt.images,
            keeps_blocks=True,
            parent=attempt,
            picked=attempt.picked_for_prefill,
        )
        prefill.arrival_ns = attempt.arrival_ns
        return self._prefill_fleet.dispatch(prefill, now_ns, queue_limit)

    def _on_prefilled(self, log: ReplicaLog, prefill: Attempt) -> None:
        attempt = prefill.parent
        if attempt is None:
            # Its attempt has ended meanwhile.
            self._timeline.at(prefill.finish_ns + 1, partial(self._release, prefill))
        elif prefill.finish_reason is FinishReason.REJECTED:
            self._gateway.end(attempt, REJECTED, prefill.finish_ns)
        else:
            self.prefill_ends.extend((attempt.id, prefill.finish_ns))
            attempt.prefill_stats = PrefillStats(prefill.first_admitted_ns, prefill.cached_tokens, prefill.preemptions)
            self._timeline.at(prefill.finish_ns, partial(self._hand_over, attempt))

    def _hand_over(self, attempt: Attempt, now_ns: int) -> None:
        if attempt.settled:
            return
        if attempt.decode_hit_tokens is not None:
            self._pull(attempt, attempt.decode_hit_tokens, now_ns)
        elif not self._send_to_decode(attempt, now_ns, self._queue_limit):
            self._gateway.end(attempt, QUEUE_FULL, now_ns)

    def _send_to_decode(self, attempt: Attempt, now_ns: int, queue_limit: QueueLimit) -> bool:
        """Gives an attempt to a decode replica, with its KV elsewhere. Returns False if that one's queue is full."""
        end_length = min(attempt.prompt_tokens + attempt.max_tokens, attempt.stop_length)
        # An answer of one token takes a decode step in any case, since a record's tokens need one.
        has_second_token = min(end_length, self._decode_config.max_model_len) > attempt.prompt_tokens + 1
        if self._rule.prefill_samples_first_token and has_second_token:
            attempt.has_prefill_token = True
            attempt.length += 1
        is_remote = self._links.kv_links.takes_time or self._admits_first
        attempt.offloaded_kv = OffloadedKV(attempt.length - 1, is_remote=is_remote)
        return self._decode_fleet.dispatch(attempt, now_ns, queue_limit)

    def _on_admit(self, attempt: Attempt, now_ns: int) -> None:
        """Notes that an attempt has joined a step. Where transfers take no time, that is when it has its KV."""
        if attempt.prefill_token_ns < 0:
            attempt.prefill_token_ns = now_ns
        self._drop_prefill(attempt, now_ns)

    def _on_slot_taken(self, attempt: Attempt, cached_tokens: int, now_ns: int) -> None:
        attempt.decode_hit_tokens = cached_tokens
        if self._admits_first:
            # A prefill replica may have planned its step for this instant already.
            self._timeline.at(now_ns + 1, partial(self._start_admitted_prefill, attempt))
        else:
            self._pull(attempt, cached_tokens, now_ns)

    def _start_admitted_prefill(self, attempt: Attempt, now_ns: int) -> None:
        if not attempt.settled:
            self._start_prefill(attempt, now_ns, NO_QUEUE_LIMIT)

    def _pull(self, attempt: Attempt, cached_tokens: int, now_ns: int) -> None:
        """Starts the transfer of the KV that a decode replica lacks."""
        prefill = attempt.prefill
        if not self._links.kv_links.takes_time:
            self._on_kv_arrived(attempt, now_ns)
        elif prefill and prefill.server and attempt.server:
            transfer = Transfer(
                tokens=attempt.prompt_tokens - cached_tokens,
                asked_ns=now_ns,
                prefill_ns=prefill.finish_ns - prefill.first_admitted_ns,
                is_wanted=lambda: not attempt.settled,
                on_arrival=partial(self._on_kv_arrived, attempt),
            )
            self._links.send(transfer, prefill.server.id + prefill.rank, attempt.server.id + attempt.rank)

    def _on_kv_arrived(self, attempt: Attempt, now_ns: int) -> None:
        if (server := attempt.server) and not attempt.settled:
            self._drop_prefill(attempt, now_ns)
            server.receive_kv(attempt, now_ns)
            if attempt.has_prefill_token:
                # The replica streams that token when it next plans a step.
                engine = server.engine
                is_planning = engine.turn_start_ns is not None
                attempt.prefill_token_ns = now_ns if is_planning else engine.next_change_ns() or now_ns

    def _on_prefill_crash(self, log: ReplicaLog, prefill: Attempt, now_ns: int) -> None:
        if prefill.parent and not self._gateway.fail_over(prefill.parent, self._prefill_fleet, now_ns):
            self._gateway.end(prefill.parent, CRASHED, now_ns)

    def _drop_prefill(self, attempt: Attempt, now_ns: int) -> None:
        """Lets go of an attempt's prefill, whose KV has been pulled or is no longer wanted."""
        if prefill := attempt.prefill:
            attempt.prefill = prefill.parent = None
            self._prefill_fleet.unrouted.pop(prefill, None)
            # The prefill replica may have planned its step for this instant already.
            self._timeline.at(now_ns + 1, partial(self._release, prefill))

    def _release(self, prefill: Attempt, now_ns: int) -> None:
        if not prefill.server:
            return
        if prefill.finish_reason:
            prefill.server.free_held_blocks(prefill, now_ns)
        else:
            prefill.server.abort(prefill, now_ns)
