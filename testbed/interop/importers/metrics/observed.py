"""What a deployment's metrics say of one period."""

from dataclasses import dataclass
from typing import Any

from testbed.config.engines.kv_pool import CacheInfo
from testbed.interop.importers.metrics.histogram import Histogram
from testbed.results.metrics.drafts import MeasuredDrafts


@dataclass(frozen=True)
class PrefillSide:
    """The servers that only prefill for the others. Its fields are as in `Observed`."""

    usual_replicas: int
    latencies: dict[str, Histogram]
    cache_config: dict[str, str]


@dataclass(frozen=True)
class Observed:
    """A deployment's load and how it fared. Counts, rates and gauges are of all replicas together."""

    # `vllm` or `sglang`, by the metrics' names.
    engine: str
    # The name under which it is served, which need not be the checkpoint's.
    model_name: str | None
    # These three are 0 if the period is unknown and the caller did not need it.
    period_s: float
    # Arrivals: the requests that finished, and the growth of those in flight.
    request_rate: float
    # Of the busiest five minutes. It is the mean rate unless it exceeds that by more than chance.
    peak_request_rate: float
    # The end of each interval in seconds from the period's start, and the rate in it.
    rate_over_time: tuple[tuple[float, float], ...]
    # True after a restart at an unknown time, which lost some of the period's counts.
    rate_is_lower_bound: bool
    # The most engines that were up at once, counting each data-parallel rank, and their mean over time.
    replicas: int
    mean_replicas: float
    # The most `/metrics` endpoints that were up at once.
    servers: int
    # The servers that only prefill for the others. Of the other fields, only the hit rate is theirs.
    prefill_servers: int
    prefill_side: PrefillSide | None
    restarts: int
    finished: float
    # Requests in flight at the end, less those at the start.
    backlog_growth: float
    # The rebuilt load as plain settings: `request_rate`, `input_len`, `output_len` and those of shared prefixes.
    load: dict[str, Any]
    prompt_tokens: Histogram
    output_tokens: Histogram
    # The share of prompt tokens that were found in the GPUs' prefix cache.
    prefix_hit_rate: float | None
    # In seconds. Those of `ttft`, `itl`, `tpot`, `e2e`, `queue`, `prefill` and `decode` that have any values.
    latencies: dict[str, Histogram]
    # Means over `gauge_samples` instants, so from two pages they say little. KV usage is a share from 0 to 1.
    running: float | None
    waiting: float | None
    kv_usage: float | None
    gauge_samples: int
    preemptions: float | None
    drafts: MeasuredDrafts
    # The share of prompt tokens whose KV came through a connector.
    connector_share: float
    # One server's KV pool, and all the labels that describe it.
    pool: CacheInfo | None
    cache_config: dict[str, str]
    # What was assumed in reading these metrics, and what is amiss in them.
    notes: tuple[str, ...]
    # What no such metrics can tell, and what stands in for it.
    cannot_tell: tuple[str, ...]

    @property
    def acceptance_rate(self) -> float | None:
        """The chance that a draft was accepted if all before it were, as `--speculative-config` takes it."""
        length = self.drafts.draft_length
        return self.drafts.acceptance_rate(length) if length else None

    @property
    def usual_replicas(self) -> int:
        """The replicas that shared the load. During a rolling update, more are up for a moment."""
        return max(round(self.mean_replicas), 1)

    @property
    def mean_in_flight(self) -> float | None:
        """The mean number of requests running or waiting, by Little's law. It needs no gauge."""
        if "e2e" not in self.latencies or not self.period_s:
            return None
        return self.latencies["e2e"].total / self.period_s
