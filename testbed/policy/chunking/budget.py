"""vLLM's rule."""

from testbed.policy.chunking.base import ChunkingPolicy
from testbed.policy.request import Request
from testbed.policy.view import SchedulerView


class BudgetChunking(ChunkingPolicy):
    """A prompt takes all that is left of the step's token budget."""

    skips_steps = True

    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        return remaining
