"""The chunking policy protocol."""

from abc import abstractmethod
from typing import ClassVar, Protocol

from testbed.policy.request import Request
from testbed.policy.view import SchedulerView


class ChunkingPolicy(Protocol):
    # As for a scheduler policy. Set it only if the policy reads no decoding request's own counters, and
    # answers 0 only in a step that has a piece of another prompt.
    skips_steps: ClassVar[bool] = False

    @abstractmethod
    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        """How many of the `remaining` tokens to compute now; 0 makes the request wait.

        The scheduler cuts the answer to the budget, and to `long_prefill_token_threshold` if other requests
        are present. It does not ask about a single token.
        """
