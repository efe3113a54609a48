"""The engine cores behind one front end: starting, routing to, draining and restarting them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

import zmq

from testbed.config.pools import Role
from testbed.config.settings import Settings
from testbed.config.units import delay_ns
from testbed.cost.learned_steps import LearnedSteps
from testbed.cost.pricing import price
from testbed.errors import InputError
from testbed.policy.context import PolicyContext
from testbed.policy.dispatch import Dispatcher, seed_for
from testbed.policy.plugins.registry import PolicySpecs
from testbed.policy.predictor import Predictor
from testbed.policy.request import NO_LIMITS, Limits, Request
from testbed.policy.routers.base import ReplicaView
from testbed.results.report.text import printable
from testbed.serving.server.engine.core_client import EngineCoreClient
from testbed.serving.server.engine.interface import DeviceAssignment, ServedEngine
from testbed.serving.server.engine.messages import (
    EngineCoreFailed,
    EngineCoreOutputs,
    EngineCoreReady,
    EngineCoreRequest,
    FromCore,
)

_NO_LOAD = EngineCoreOutputs([], 0, 0, 0, 0, 0, 0)
_log = logging.getLogger(__name__)


class ReplicaGroup(NamedTuple):
    """Replicas that are alike. There is one side, or one for prefill and one for decode."""

    role: Role
    settings: Settings
    # It is called in the core's process.
    make_engine: Callable[[DeviceAssignment], ServedEngine]


@dataclass(eq=False)
class Replica:
    """It keeps its id when it restarts."""

    id: int
    side: ReplicaGroup
    first_device: int
    state: Literal["starting", "serving", "draining", "dead"] = "starting"
    asleep: bool = False
    link: EngineCoreClient = field(init=False)
    ready: EngineCoreReady = field(init=False)
    view: ReplicaView = field(init=False)
    # Its last report, and the prompt tokens of each order that had not reached its scheduler by then.
    load: EngineCoreOutputs = field(init=False)
    on_the_way: list[int] = field(default_factory=list)
    failure: EngineCoreFailed | None = None

    @property
    def devices(self) -> int:
        return self.side.settings.devices_per_replica

    @property
    def waiting(self) -> int:
        return self.load.waiting + len(self.on_the_way)

    @property
    def backlog(self) -> int:
        return self.load.backlog + sum(self.on_the_way)

    def take_report(self, report: EngineCoreOutputs) -> None:
        del self.on_the_way[: report.orders - self.load.orders]
        self.load = report

    def forget_load(self) -> None:
        self.load, self.on_the_way = _NO_LOAD, []


class Fleet:
    def __init__(self, sides: Sequence[ReplicaGroup]) -> None:
        """Starts the cores. It must be closed."""
        self.sides, self.replicas = sides, dict[int, Replica]()
        # It gets every message, once the fleet has taken note of it.
        self.on_message: Callable[[Replica, FromCore], None] = lambda *_: None
        self._ids, self._listens, self._has_begun = count(), False, False
        self._dispatchers: dict[Role, Dispatcher] = {}
        # The least of any replica, once they are ready.
        self.max_model_len = 0
        for side in (own for own in sides for _ in range(own.settings.replicas)):
            self._enrol(side)
        try:
            for replica in self.replicas.values():
                self._start(replica)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for replica in self.replicas.values():
            if hasattr(replica, "link"):
                replica.link.close()

    def wait_until_ready(self) -> EngineCoreReady:
        """That of the first replica that decodes, with what holds for all. Raises what kept one from starting."""
        while any(own.state == "starting" for own in self.replicas.values()):
            self.wait(None)
            for failure in filter(None, (own.failure for own in self.replicas.values())):
                raise failure.error()
        self._has_begun = True
        self.reset_routers(self.sides[0].settings.seed)
        every, main = [own.ready for own in self.replicas.values()], next(self.serving(self.sides[-1].role)).ready
        self.max_model_len = min(own.config.max_model_len for own in every)
        config = replace(main.config, max_model_len=self.max_model_len)
        warnings = list(dict.fromkeys(warning for own in every for warning in own.warnings))
        return EngineCoreReady(
            config,
            main.gpu_memory_utilization,
            main.vocab_size,
            main.device,
            main.folder,
            any(own.reads_priority for own in every),
            warnings,
        )

    def wait(self, timeout_ms: int | None) -> None:
        """Without an event loop: hears what has come, or waits so long for something."""
        poller, links = zmq.Poller(), [own.link for own in self.replicas.values() if own.state != "dead"]
        for source in (source for link in links for source in (link.reports, link.sentinel)):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(timeout_ms))
        for link in links:
            while link.receive():
                pass
            if link.sentinel in ready:
                link.handle_exit()

    def listen(self) -> None:
        """From now on the running loop does the hearing."""
        self._listens = True
        for replica in list(self.replicas.values()):
            replica.link.listen()

    def reset_routers(self, seed: int, limits: Limits = NO_LIMITS) -> None:
        """They forget what they have sent where."""
        for index, side in enumerate(self.sides):
            ready = next(own.ready for own in self.replicas.values() if own.side is side and hasattr(own, "ready"))
            context = PolicyContext(ready.config, _predictor(side.settings, ready), seed_for(seed, -1 - index), limits)
            router = PolicySpecs.of(side.settings)["router"].build(context)
            self._dispatchers[side.role] = Dispatcher(router, delay_ns(side.settings.router_delay))
        for replica in self.serving():
            replica.view = ReplicaView(replica.id, replica.ready.config, replica.ready.device)

    def serving(self, role: Role | None = None) -> Iterator[Replica]:
        return (own for own in self.replicas.values() if own.state == "serving" and role in (None, own.side.role))

    def route(self, role: Role, request: Request) -> Replica | None:
        """Returns the replica that the side's router picks, or None if none serves."""
        if not (views := [replica.view for replica in self.serving(role)]):
            return None
        return self.replicas[self._dispatchers[role].route(request, views, time.monotonic_ns()).id]

    def send(self, replica: Replica, order: EngineCoreRequest) -> None:
        """Sends a request to a replica, and tells the router of the added load."""
        replica.on_the_way.append(len(order.token_ids))
        replica.link.send(order)
        self._tell_router(replica)

    def add(self, role: str) -> Replica:
        """It serves once it has started. Raises `InputError`."""
        if not (side := next((own for own in self.sides if own.role == role), None)):
            raise InputError(f"role must be {' or '.join(own.role for own in self.sides)}.")
        for dead in [own for own in self.replicas.values() if own.state == "dead"]:
            del self.replicas[dead.id]
        self._start(replica := self._enrol(side))
        return replica

    def drain(self, replica: Replica) -> None:
        """It gets no more orders, and is to be retired once it has none. Raises `InputError`."""
        if all(own is replica for own in self.serving(replica.side.role)):
            raise InputError(f"No other replica of the kind of {replica.id} serves. Add another first, or wait for it.")
        replica.state = "draining"

    def retire(self, replica: Replica) -> None:
        replica.link.close()
        del self.replicas[replica.id]

    def _enrol(self, side: ReplicaGroup) -> Replica:
        """On the first free run of devices."""
        taken = {own.first_device + at for own in self.replicas.values() for at in range(own.devices)}
        first = next(own for own in count() if taken.isdisjoint(range(own, own + side.settings.devices_per_replica)))
        replica = Replica(next(self._ids), side, first)
        return self.replicas.setdefault(replica.id, replica)

    def _start(self, replica: Replica) -> None:
        replica.state, replica.asleep = "starting", False
        replica.forget_load()
        seat = DeviceAssignment(replica.id, replica.first_device, sum(own.devices for own in self.replicas.values()))
        replica.link = EngineCoreClient(partial(replica.side.make_engine, seat), partial(self._note, replica))
        if self._listens:
            replica.link.listen()

    def _note(self, replica: Replica, message: FromCore) -> None:
        if isinstance(message, EngineCoreOutputs):
            replica.take_report(message)
            self._tell_router(replica)
        elif isinstance(message, EngineCoreReady):
            replica.state, replica.ready, replica.failure = "serving", message, None
            replica.view = ReplicaView(replica.id, message.config, message.device)
        elif isinstance(message, EngineCoreFailed):
            self._bury(replica, message)
        self.on_message(replica, message)

    def _bury(self, replica: Replica, failure: EngineCoreFailed) -> None:
        """A lone core is left dead, for whatever watches the server. So is one that could not start."""
        state, replica.state, replica.failure = replica.state, "dead", failure
        replica.forget_load()
        restarts = self._has_begun and state == "serving" and len(self.replicas) > 1
        if self._listens:
            _log.error(
                "The engine core of replica %d has died: %s%s",
                replica.id,
                printable(failure.message, keep="\n"),
                " Restarting it." * restarts,
            )
        if restarts:
            self._start(replica)
        elif state == "draining":
            del self.replicas[replica.id]

    def _tell_router(self, replica: Replica) -> None:
        if dispatcher := self._dispatchers.get(replica.side.role):
            load = replica.load.running, replica.waiting, replica.load.kv_usage, replica.backlog
            dispatcher.report(replica.view, *load, time.monotonic_ns())


def _predictor(settings: Settings, ready: EngineCoreReady) -> Predictor:
    """Predicts a replica's step times for a router, which runs in another process."""
    window = ready.config.kv_groups.window
    if settings.simulate:
        return Predictor(price(settings, None, ready.config.enable_chunked_prefill).cost.step_ns, window)
    return Predictor(LearnedSteps(ready.step_weights).step_ns, window)
