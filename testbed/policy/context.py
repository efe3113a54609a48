"""What a policy's constructor may ask for."""

from dataclasses import dataclass
from typing import NamedTuple

from testbed.config.engine import EngineConfig
from testbed.policy.oracle import OracleTrace
from testbed.policy.predictor import Predictor
from testbed.policy.request import NO_LIMITS, Limits


@dataclass(frozen=True)
class PolicyContext:
    """A constructor gets one if it has a parameter called `context`."""

    # Of its own engine. For a router, of the first behind it.
    config: EngineConfig
    predictor: Predictor
    # For any random numbers. It follows from `--seed`, and differs between replicas.
    seed: int = 0
    # The tightest of the study's SLOs, over all tenants.
    limits: Limits = NO_LIMITS
    # None unless the class sets `oracle = True`.
    future: OracleTrace | None = None


class Search(NamedTuple):
    """The tuner's range for a parameter, as in `ageing_s: Annotated[float, Search(1, 600, log=True)] = 30`."""

    low: float
    high: float
    log: bool = False
