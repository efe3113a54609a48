"""The real engine, as the server's core drives it."""

import time
from collections.abc import Iterable, Sequence

from testbed.config.settings import Settings
from testbed.policy.plan import Plan
from testbed.policy.request import Request
from testbed.policy.scheduler import Scheduler
from testbed.real.engine import Engine
from testbed.real.generation import Generation
from testbed.serving.params import SamplingParams
from testbed.serving.server.messages import Ready


class ServedModel:
    def __init__(self, settings: Settings) -> None:
        """Raises `InputError`."""
        self._engine = engine = Engine(settings)
        engine.warm_up()
        facts = engine.model.config.vocab_size, engine.hardware["device"], str(engine.folder) if engine.folder else None
        self.ready = Ready(engine.config, *facts, engine.choices.read_priority, engine.warnings)
        self.abort, self.reset_prefix_cache = engine.abort, engine.reset
        self.sleep, self.wake_up = engine.sleep, engine.wake_up

    @property
    def scheduler(self) -> Scheduler:
        return self._engine.scheduler

    def front_end_ns(self, prompt_tokens: int) -> int:
        return 0

    def add(self, family: Sequence[tuple[Request, list[int]]], params: SamplingParams, now_ns: int) -> list[Generation]:
        generations = [Generation(*own, params, index=index) for index, own in enumerate(family)]
        self._engine.add(generations[0], now_ns, generations[1:])
        return generations

    def step(self) -> tuple[Plan, int, Iterable[Request]]:
        plan, end_ns, _ = self._engine.step(time.monotonic_ns(), time.monotonic_ns)
        return plan, end_ns, (*plan.cohort, *plan.receivers)
