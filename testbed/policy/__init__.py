"""The policy layer: the scheduler, the KV blocks and the five kinds of policy.

It has no clock and does no I/O, so the simulator and the real engine run the very same decisions.
The names listed here are what a policy's author needs.
"""

from testbed.policy.chunking import ChunkingPolicy
from testbed.policy.eviction import CachedRun, EvictionPolicy
from testbed.policy.preemption import PreemptionPolicy
from testbed.policy.request import Request
from testbed.policy.routing import Router
from testbed.policy.schedulers.base import RankedScheduler, SchedulerPolicy
from testbed.policy.view import SchedulerView

__all__ = [
    "CachedRun",
    "ChunkingPolicy",
    "EvictionPolicy",
    "PreemptionPolicy",
    "RankedScheduler",
    "Request",
    "Router",
    "SchedulerPolicy",
    "SchedulerView",
]
