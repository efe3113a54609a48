"""What reading a trace gives."""

from typing import NamedTuple

from testbed.workload.workload import Workload


class Trace(NamedTuple):
    """A file's requests, and what it says about how they were sent."""

    workload: Workload
    # The format's name, for people.
    format: str
    # Whether the file says when requests come. If not, they all have time 0.
    timed: bool = True
    warnings: tuple[str, ...] = ()
    # The limit on open requests that it was sent under, if its times do not show that already.
    max_concurrency: int | None = None
    # Whether they left in batches of that size.
    in_batches: bool = False
