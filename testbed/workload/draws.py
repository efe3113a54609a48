"""Random numbers for a workload. Each quantity has its own stream, so changing one setting moves no other."""

import math
from enum import IntEnum

import numpy as np

from testbed.config.distributions import DistributionSpec, lognormal_sigma
from testbed.workload.workload import Column


class Stream(IntEnum):
    TENANT = 1
    TURNS = 2
    INPUT = 3
    OUTPUT = 4
    TURN_LENGTH = 5
    PAUSE = 6
    PREFIX = 7
    PREDICTION = 8
    ADAPTER = 9


def generator(seed: int, stream: Stream, tenant: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, tenant])


def draw(spread: DistributionSpec, rng: np.random.Generator, count: int) -> Column:
    if spread.low == spread.high:
        return np.full(count, spread.low, dtype=np.int64)
    if spread.kind == "uniform":
        values = spread.low + np.floor(rng.random(count) * (spread.high - spread.low + 1))
    elif spread.kind == "exponential":
        values = spread.mean * rng.standard_exponential(count)
    else:
        sigma = lognormal_sigma(spread.cv)
        values = rng.lognormal(math.log(spread.mean) - sigma**2 / 2, sigma, count)
    return np.clip(np.rint(values), spread.low, spread.high).astype(np.int64)


def mean_of(spread: DistributionSpec) -> float:
    """After rounding and cutting to the range."""
    return spread.mean if spread.kind == "uniform" else float(draw(spread, np.random.default_rng(0), 100_000).mean())


def pick(weights: list[float], seed: int, count: int) -> Column:
    """Tenants, each as likely as its weight."""
    edges = np.cumsum(weights)[:-1] / sum(weights)
    return np.searchsorted(edges, generator(seed, Stream.TENANT).random(count), "right").astype(np.int64)
