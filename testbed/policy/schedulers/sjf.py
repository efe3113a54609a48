"""Shortest job first."""

import math
from typing import Annotated, Literal

from pydantic import Field

from testbed.config.units import NS_PER_S
from testbed.policy.context import Search
from testbed.policy.request import Request
from testbed.policy.schedulers.base import RankedScheduler


class ShortestJobFirst(RankedScheduler):
    """The shortest prompt, or predicted answer, is admitted first. Each `ageing_s` of waiting halves its length."""

    skips_steps = True

    def __init__(
        self,
        by: Literal["prompt", "predicted"] = "prompt",
        ageing_s: Annotated[float, Field(ge=1e-9), Search(0.1, 600, log=True)] = 30.0,
    ) -> None:
        self._by_prompt = by == "prompt"
        self._ageing_ns = ageing_s * NS_PER_S

    def rank(self, request: Request) -> float:
        size = request.prompt_tokens if self._by_prompt else request.predicted_tokens - request.output_tokens
        # All wait on one clock, so the order never changes with time.
        return math.log2(max(1, size)) + request.arrival_ns / self._ageing_ns
