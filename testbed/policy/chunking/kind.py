"""`--chunking`: its built-in policies, and the checks on the answers of a user's."""

from typing import Any

from testbed.policy.chunking.adaptive import AdaptiveChunking
from testbed.policy.chunking.base import ChunkingPolicy
from testbed.policy.chunking.budget import BudgetChunking
from testbed.policy.plugins.policy_kind import PolicyKind, whole_number
from testbed.policy.request import Request
from testbed.policy.view import SchedulerView


class ChunkingChecker:
    """Checks a chunking policy's answers."""

    def chunk(self, answer: Any, request: Request, remaining: int, view: SchedulerView) -> int:
        return whole_number(answer, 0, remaining)


KIND = PolicyKind(
    name="chunking",
    protocol=ChunkingPolicy,
    built_in={"budget": BudgetChunking, "adaptive": AdaptiveChunking},
    checker=ChunkingChecker,
)
