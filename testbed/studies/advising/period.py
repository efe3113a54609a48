"""The observed period, in the figures and the units that a simulation is compared by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from testbed.config.settings import Settings
from testbed.interop.importers.metrics import Histogram, Observed
from testbed.interop.importers.metrics.observed import PrefillSide

# By the latency, the key of its mean.
MEAN_KEYS = {
    "ttft": "mean_ttft_ms",
    "tpot": "mean_tpot_ms",
    "itl": "mean_itl_ms",
    "e2e": "mean_e2el_ms",
    "queue": "mean_queue_ms",
    "prefill": "mean_prefill_ms",
    # From the end of a prompt on a prefill server to the first token on a decode server.
    "handover": "mean_handover_ms",
}
# With this share of their time spent in the queue, requests met a standing backlog.
_BACKLOGGED_SHARE = 0.3
# Losing fewer hits than these costs less than the cost model's error.
_NOTABLE_HIT_RATE = 0.1
_SIDES_IN_TURN = (
    "TTFT and e2e are the prefill server's time plus the decode server's, as behind a proxy that asks them in turn. "
    "The proxy's own time is not in them, and the KV link's speed is checked but not fitted."
)


@dataclass(frozen=True)
class Period:
    """What the metrics show. Counts and rates are of the whole deployment."""

    engine: str
    model_name: str | None
    # The requests that ended, and the mean number that were running or waiting.
    requests: int
    in_flight: float
    # Arrivals a second: the mean, and that of the busiest five minutes.
    rate: float
    peak_rate: float
    rate_is_lower_bound: bool
    # The means of latencies and gauges, preemptions and the hit rate, as far as the metrics have them.
    figures: dict[str, float]
    gauge_readings: int
    # For each latency and each bound of its histogram in milliseconds, the share that is within it.
    shares_within: dict[str, dict[float, float]]
    # Of one replica.
    num_blocks: int | None
    block_size: int | None
    # As in `Observed`.
    cache_config: dict[str, str]
    draft_length: int | None
    connector_share: float
    # Whether one system prompt stands in for hits whose real source is unknown.
    has_assumed_prefix: bool
    notes: list[str]
    # Of a disaggregated fleet: the prefill servers' labels, and `shares_within` of the two parts of TTFT and of e2e.
    prefill_cache_config: dict[str, str] | None = None
    shares_of_parts: dict[str, tuple[dict[float, float], dict[float, float]]] | None = None

    @classmethod
    def of(cls, observed: Observed, settings: Settings, notes: list[str], given: Mapping[str, Any]) -> "Period":
        """Takes replicas that the metrics do not cover to fare like those that they do.

        `given` are the user's settings. If they choose the metrics' model, its name needs no check.
        """
        scale = max(1, settings.replicas / observed.usual_replicas)
        notes = [*notes, *observed.notes, *observed.cannot_tell]
        if scale > 1:
            notes.append(
                f"The metrics cover {observed.usual_replicas} of {settings.replicas} replicas. The others are taken to "
                "have the same load."
            )
        latencies = {name: histogram for name, histogram in observed.latencies.items() if name in MEAN_KEYS}
        figures = {MEAN_KEYS[name]: 1000 * latencies[name].mean for name in MEAN_KEYS if name in latencies}
        others = {
            "running": observed.running and scale * observed.running,
            "kv_usage": observed.kv_usage,
            "preemptions_per_request": observed.preemptions and observed.preemptions / observed.finished,
            "hit_rate": observed.prefix_hit_rate,
        }
        has_hits = (observed.prefix_hit_rate or 0) >= _NOTABLE_HIT_RATE
        period = cls(
            engine=observed.engine,
            model_name=None if given.get("metrics_model") else observed.model_name,
            requests=round(scale * observed.finished),
            in_flight=scale * (observed.mean_in_flight or 0),
            rate=scale * observed.request_rate,
            peak_rate=scale * observed.peak_request_rate,
            rate_is_lower_bound=observed.rate_is_lower_bound,
            figures=figures | {key: value for key, value in others.items() if value is not None},
            gauge_readings=observed.gauge_samples,
            shares_within={name: _shares_within(histogram) for name, histogram in latencies.items()},
            num_blocks=observed.pool.num_blocks if observed.pool else None,
            block_size=observed.pool.block_size if observed.pool else None,
            cache_config=observed.cache_config,
            draft_length=observed.drafts.draft_length,
            connector_share=observed.connector_share,
            has_assumed_prefix=has_hits and not given.get("shared_prefix_len"),
            notes=notes,
        )
        return period._with_prefill_side(observed.prefill_side, observed) if observed.prefill_side else period

    def _with_prefill_side(self, side: PrefillSide, decode: Observed) -> "Period":
        """Turns the decode servers' period into the fleet's. Means of the two sides add up, and histograms do not.

        A prefill server answers with one token, so its TTFT is all of its time. A decode server starts its clock when
        the request reaches it. Its queue time holds the KV transfer, and its prefill time is one step.
        """
        means_ms = {name: 1000 * histogram.mean for name, histogram in side.latencies.items()}
        figures = dict(self.figures)
        decode_ms = {name: figures.pop(MEAN_KEYS[name], None) for name in ("ttft", "e2e", "queue", "prefill")}
        parts_ms = {
            "ttft": (means_ms.get("ttft"), decode_ms["ttft"]),
            "e2e": (means_ms.get("ttft"), decode_ms["e2e"]),
            "queue": (means_ms.get("queue"),),
            "prefill": (means_ms.get("prefill"),),
            "handover": (decode_ms["queue"], decode_ms["prefill"]),
        }
        figures |= {MEAN_KEYS[name]: sum(filter(None, parts)) for name, parts in parts_ms.items() if None not in parts}
        prefill_shares = _shares_within(side.latencies["ttft"]) if "ttft" in side.latencies else {}
        shares_within = {name: shares for name, shares in self.shares_within.items() if name in ("itl", "tpot")}
        return replace(
            self,
            in_flight=self.in_flight + self.rate * means_ms.get("ttft", 0) / 1000,
            figures=figures,
            shares_within=shares_within | {"prefill_ttft": prefill_shares},
            # All KV comes to a decode server through its connector.
            connector_share=0,
            notes=[*self.notes, _SIDES_IN_TURN],
            prefill_cache_config=side.cache_config,
            shares_of_parts={name: (prefill_shares, self.shares_within.get(name, {})) for name in ("ttft", "e2e")},
        )

    @property
    def is_backlogged(self) -> bool:
        waits_ms = self.figures.get("mean_queue_ms", 0) + self.figures.get("mean_handover_ms", 0)
        return waits_ms > _BACKLOGGED_SHARE * self.figures["mean_e2el_ms"]


def _shares_within(histogram: Histogram) -> dict[float, float]:
    bounds = [bound for bound in histogram.bounds if 0 < bound < math.inf]
    return {round(1000 * bound, 6): histogram.count_up_to(bound) / histogram.count for bound in bounds}
