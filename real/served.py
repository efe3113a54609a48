"""The real engine, as the server's core drives it."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from testbed.config.settings import Settings
from testbed.policy.plan import Plan
from testbed.policy.request import Request
from testbed.policy.scheduler import Scheduler
from testbed.real.engine import Engine
from testbed.real.generation import Generation
from testbed.real.grammars import Grammars, constraint_for, fault_of
from testbed.real.pooling import embedding_of
from testbed.serving.answers import Family
from testbed.serving.params import SamplingParams
from testbed.serving.server.messages import Ready

if TYPE_CHECKING:
    from testbed.real.matching import Grammar


class ServedModel:
    def __init__(self, settings: Settings) -> None:
        """Raises `InputError`."""
        self._engine = engine = Engine(settings)
        engine.warm_up()
        facts = engine.model.config.vocab_size, engine.hardware["device"], str(engine.folder) if engine.folder else None
        self.ready = Ready(engine.config, *facts, engine.choices.read_priority, engine.warnings)
        self.abort, self.reset_prefix_cache = engine.abort, engine.reset
        self.sleep, self.wake_up = engine.sleep, engine.wake_up
        self.compile, self.fault = Grammars(engine, settings.tokenizer).compile, fault_of

    @property
    def scheduler(self) -> Scheduler:
        return self._engine.scheduler

    @property
    def tally(self) -> Counter[str]:
        return self._engine.tally

    def front_end_ns(self, prompt_tokens: int) -> int:
        return 0

    def add(
        self, family: Family, params: SamplingParams, now_ns: int, grammar: "Grammar | None" = None, pools: bool = False
    ) -> list[Generation]:
        generations = [Generation(*own, params, index=index, pools=pools) for index, own in enumerate(family)]
        if grammar:
            for generation in generations:
                generation.constraint = constraint_for(grammar, generation)
        self._engine.add(generations[0], now_ns, generations[1:])
        return generations

    def embedding(self, answer: Generation) -> bytes:
        return embedding_of(answer).tobytes()

    def step(self) -> tuple[Plan, int, Iterable[Request]]:
        plan, end_ns, _ = self._engine.step(time.monotonic_ns(), time.monotonic_ns)
        return plan, end_ns, (*plan.cohort, *plan.receivers)
