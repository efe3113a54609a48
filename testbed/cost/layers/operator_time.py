"""One line of a step's breakdown."""

from typing import NamedTuple


class OperatorTime(NamedTuple):
    """The time of one kind of operator in a step, summed over the layers."""

    name: str
    time_ns: float
    # What limits it: compute, bandwidth, launches, network or host.
    bound: str
