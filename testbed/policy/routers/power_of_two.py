"""Mitzenmacher's two choices."""

import random
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from testbed.policy.context import PolicyContext, Search
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router


class PowerOfTwo(Router):
    """The less loaded of two replicas drawn at random, so that stale reports do not send everyone to one."""

    def __init__(self, context: PolicyContext, choices: Annotated[int, Field(ge=1), Search(1, 8)] = 2) -> None:
        self._random = random.Random(context.seed)
        self._choices = choices

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        drawn = self._random.sample(replicas, min(self._choices, len(replicas)))
        return min(drawn, key=lambda view: view.load)
