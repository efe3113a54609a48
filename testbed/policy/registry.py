"""The built-in policies, by the names that flags use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from testbed.config.settings import Settings
from testbed.errors import InputError, choices_hint
from testbed.policy.chunking import BudgetChunking, ChunkingPolicy
from testbed.policy.eviction import EvictionPolicy, LeastRecentlyUsed
from testbed.policy.preemption import Latest, LowestPriority, PreemptionPolicy
from testbed.policy.routing import LeastLoaded
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.schedulers.fcfs import FirstComeFirstServed
from testbed.policy.schedulers.prefill_first import PrefillFirst
from testbed.policy.schedulers.priority import Priority
from testbed.policy.schedulers.static import StaticBatching

BUILT_IN: Mapping[str, Mapping[str, type[Any]]] = {
    "scheduler": {
        "fcfs": FirstComeFirstServed,
        "priority": Priority,
        "prefill-first": PrefillFirst,
        "static": StaticBatching,
    },
    "preemption": {"latest": Latest, "lowest-priority": LowestPriority},
    "chunking": {"budget": BudgetChunking},
    "eviction": {"lru": LeastRecentlyUsed},
    "router": {"least-loaded": LeastLoaded},
}


def policy_class(kind: str, name: str) -> type[Any]:
    """Raises `InputError` if there is no such policy."""
    if name not in BUILT_IN[kind]:
        raise InputError(f"--{kind}: there is no policy called {name!r}. {choices_hint(name, BUILT_IN[kind])}")
    return BUILT_IN[kind][name]


@dataclass(frozen=True, slots=True)
class Policies:
    """The policies of one scheduler, vLLM's by default. They have state, so replicas do not share them."""

    scheduler: SchedulerPolicy = field(default_factory=FirstComeFirstServed)
    preemption: PreemptionPolicy = field(default_factory=Latest)
    chunking: ChunkingPolicy = field(default_factory=BudgetChunking)
    eviction: EvictionPolicy = field(default_factory=LeastRecentlyUsed)

    @classmethod
    def of(cls, settings: Settings) -> "Policies":
        queue = policy_class("scheduler", settings.scheduler)()
        return cls(
            queue,
            policy_class("preemption", settings.preemption or queue.default_preemption)(),
            policy_class("chunking", settings.chunking)(),
            policy_class("eviction", settings.eviction)(),
        )
