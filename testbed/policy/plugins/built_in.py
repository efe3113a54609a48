"""The five kinds of policy, and the built-in ones by the names that flags use."""

from collections.abc import Mapping
from typing import Any

from testbed.policy.chunking.adaptive import AdaptiveChunking
from testbed.policy.chunking.base import ChunkingPolicy
from testbed.policy.chunking.budget import BudgetChunking
from testbed.policy.eviction.base import EvictionPolicy
from testbed.policy.eviction.lfu import LeastFrequentlyUsed
from testbed.policy.eviction.lru import LeastRecentlyUsed
from testbed.policy.eviction.oracle import FarthestNextUse
from testbed.policy.eviction.proven import ProvenStayLonger
from testbed.policy.eviction.s3_fifo import S3Fifo
from testbed.policy.preemption.base import PreemptionPolicy
from testbed.policy.preemption.latest import Latest
from testbed.policy.preemption.least_work import LeastWork
from testbed.policy.preemption.lowest_priority import LowestPriority
from testbed.policy.routers.base import Router
from testbed.policy.routers.least_loaded import LeastLoaded
from testbed.policy.routers.power_of_two import PowerOfTwo
from testbed.policy.routers.prefix_aware import PrefixAware
from testbed.policy.routers.prefix_backlog import PrefixBacklog
from testbed.policy.routers.round_robin import RoundRobin
from testbed.policy.routers.session import SessionAffinity
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.schedulers.deadline import LeastSlack
from testbed.policy.schedulers.fair import FairShare
from testbed.policy.schedulers.fcfs import FirstComeFirstServed
from testbed.policy.schedulers.longest_prefix import LongestPrefix
from testbed.policy.schedulers.orca import Orca
from testbed.policy.schedulers.prefill_first import PrefillFirst
from testbed.policy.schedulers.priority import Priority
from testbed.policy.schedulers.reserve import ReserveMaximum
from testbed.policy.schedulers.sjf import ShortestJobFirst
from testbed.policy.schedulers.static import StaticBatching
from testbed.policy.schedulers.triage import Triage

PROTOCOLS: Mapping[str, type[Any]] = {
    "scheduler": SchedulerPolicy,
    "preemption": PreemptionPolicy,
    "chunking": ChunkingPolicy,
    "eviction": EvictionPolicy,
    "router": Router,
}
BUILT_IN: Mapping[str, Mapping[str, type[Any]]] = {
    "scheduler": {
        "fcfs": FirstComeFirstServed,
        "priority": Priority,
        "prefill-first": PrefillFirst,
        "orca": Orca,
        "static": StaticBatching,
        "reserve": ReserveMaximum,
        "sjf": ShortestJobFirst,
        "deadline": LeastSlack,
        "triage": Triage,
        "fair": FairShare,
        "longest-prefix": LongestPrefix,
    },
    "preemption": {"latest": Latest, "lowest-priority": LowestPriority, "least-work": LeastWork},
    "chunking": {"budget": BudgetChunking, "adaptive": AdaptiveChunking},
    "eviction": {
        "lru": LeastRecentlyUsed,
        "lfu": LeastFrequentlyUsed,
        "s3-fifo": S3Fifo,
        "proven": ProvenStayLonger,
        "oracle": FarthestNextUse,
    },
    "router": {
        "least-loaded": LeastLoaded,
        "round-robin": RoundRobin,
        "power-of-two": PowerOfTwo,
        "session": SessionAffinity,
        "prefix-aware": PrefixAware,
        "prefix-backlog": PrefixBacklog,
    },
}
