"""A request with what the simulated cluster notes about it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from testbed.policy.request import Request

if TYPE_CHECKING:
    from testbed.sim.server import SimServer


@dataclass(slots=True, eq=False)
class Attempt(Request):
    """One try at a request. Under disaggregation its prompt is computed for another, which is its `leg`."""

    number: int = 1
    # Where it is, while a scheduler has it.
    server: "SimServer | None" = None
    rank: int = 0
    # Whether the client has heard the last of it. A scheduler may have it for one step more.
    settled: bool = False
    retried: bool = False
    # Whether the client has cancelled it, which its engine may not have read yet.
    cancelled: bool = False
    # How often the fleet had resent it after a crash, and the copy that took its place at the next one.
    resends: int = 0
    resent_as: "Attempt | None" = None
    # How and when it ended, if that was not the scheduler's doing.
    verdict: tuple[int, int] | None = None
    leg: "Attempt | None" = None
    parent: "Attempt | None" = None
    # Its leg's `first_admitted_ns`, `cached_tokens` and `preemptions`.
    prefilled: tuple[int, int, int] | None = None

    def latest_copy(self) -> "Attempt":
        """Returns itself, or the copy that stands for it since a crash."""
        attempt = self
        while attempt.resent_as:
            attempt = attempt.resent_as
        return attempt
