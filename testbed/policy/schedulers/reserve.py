"""The baseline that paging replaced."""

from typing import Annotated

from pydantic import Field

from testbed.policy.request import NEVER, Request
from testbed.policy.schedulers.fcfs import FirstComeFirstServed


class ReserveMaximum(FirstComeFirstServed):
    """`fcfs`, with room for `tokens` set aside for every request at admission: by default `--max-model-len`."""

    def __init__(self, tokens: Annotated[int | None, Field(ge=1)] = None) -> None:
        super().__init__()
        self._tokens = tokens or NEVER

    def reserved_tokens(self, request: Request) -> int:
        return self._tokens
