"""Chunking policies: how many of a prompt's tokens one step computes."""

from typing import Protocol

from testbed.policy.request import Request
from testbed.policy.view import SchedulerView


class ChunkingPolicy(Protocol):
    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        """How many of the `remaining` tokens to compute now; 0 makes the request wait.

        The scheduler cuts the answer to the budget. It does not ask about a single token, nor when
        chunked prefill is off.
        """


class BudgetChunking:
    """vLLM's rule: fill the budget, but leave room for others past `long_prefill_token_threshold`."""

    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        cap = view.config.long_prefill_token_threshold
        if 0 < cap < remaining and len(view.running) + view.num_waiting > 1:
            return cap
        return remaining
