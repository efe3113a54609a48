"""Turns metrics into an `Observed`."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from testbed.config.distributions import parse_lengths
from testbed.config.engines.kv_pool import CacheInfo, pool_from_labels
from testbed.config.engines.registry import load_profile
from testbed.config.units import NS_PER_S, parse_duration_ns
from testbed.errors import InputError
from testbed.interop.importers.metrics import notes
from testbed.interop.importers.metrics.arrivals import count_arrivals, gaps_s
from testbed.interop.importers.metrics.histogram import Histogram
from testbed.interop.importers.metrics.lengths import rebuild_lengths, rebuild_prefix
from testbed.interop.importers.metrics.names import POOL_PROFILES
from testbed.interop.importers.metrics.observed import Observed, PrefillSide
from testbed.interop.importers.metrics.parsing import RAW_SERIES_HINT
from testbed.interop.importers.metrics.selection import keep_one_model, set_prefill_servers_apart
from testbed.interop.importers.metrics.series import Floats, Server
from testbed.interop.importers.metrics.sources import open_sources, source_names
from testbed.interop.importers.metrics.window import Window
from testbed.results.metrics.drafts import MeasuredDrafts

Source = str | os.PathLike[str]
_LATENCIES = ("ttft", "itl", "tpot", "e2e", "queue", "prefill", "decode")
# Little's law checks files' times only if this many requests were in flight, and then to within this factor.
_MIN_IN_FLIGHT = 4
_LITTLE_FACTOR = 1.5


def read_metrics(
    sources: Source | Sequence[Source],
    duration: str | float | None = None,
    settings: Mapping[str, Any] | None = None,
    needs_period: bool = True,
) -> Observed:
    """Reads saved `/metrics` pages or range exports, or watches URLs. Raises `InputError`.

    `duration` is how long to watch, or the time between pages that have no timestamps. Of the `settings`,
    `metrics_model` or `model` chooses among several models, and the load is made to fit `block_size`, `max_model_len`
    and `input_len`. Unless it `needs_period`, pages without a clock give a load without a rate.
    """
    settings = settings or {}
    duration_s = seconds_of(duration)
    window = open_sources(source_names(sources), duration_s)
    served_name = settings.get("metrics_model")
    model_name = keep_one_model(window, served_name and str(served_name), str(settings.get("model") or ""))
    if not _total(window, "total_finished"):
        raise InputError(
            "--metrics: no request finished in the period, so it shows no load. "
            "Are the pages the same? Take them further apart, while the server has traffic."
        )
    set_prefill_servers_apart(window)
    if window.has_clock or duration_s:
        return _observe(window, model_name, settings, stretch=1.0)
    # Without a clock, the pages were put one second apart.
    period_s = _period_from_files(window)
    if period_s is None and needs_period:
        wanted = "how long its server had been up" if window.is_since_start else "the time between them"
        raise InputError(
            f"--metrics: the pages do not say when they were taken. Give {wanted}, as in --duration 10min."
        )
    return _observe(window, model_name, settings, stretch=period_s or 0.0)


def seconds_of(duration: str | float | None) -> float | None:
    """Reads `--duration`. Raises `InputError`."""
    if duration is None:
        return None
    try:
        return parse_duration_ns(str(duration)) / NS_PER_S
    except ValueError as error:
        raise InputError(f"--duration {str(duration)[:80]}: {error}.") from None


def _period_from_files(window: Window) -> float | None:
    """Returns the time between the pages' files if Little's law bears it out, since copying a file changes its time."""
    latency_s = _total(window, "e2e_sum")
    if not window.file_gap_s or any(server.restarts_s for server in window.servers):
        return None
    expected = latency_s / window.file_gap_s
    seen = sum(server.summed_gauge("running", "waiting")[[0, -1]] for server in window.servers)
    if np.min(seen) < max(_MIN_IN_FLIGHT, expected / _LITTLE_FACTOR) or np.max(seen) > expected * _LITTLE_FACTOR:
        return None
    window.notes.append(
        f"THE PERIOD IS A GUESS: the pages' files were written {window.file_gap_s:,.0f} s apart. By Little's law "
        f"{expected:.1f} requests were then in flight, and the pages show {np.mean(seen):.1f}. Give --duration."
    )
    return window.file_gap_s


def _observe(window: Window, model_name: str | None, settings: Mapping[str, Any], stretch: float) -> Observed:
    """Adds up the servers. The period is `stretch` times that of their samples, and 0 stands for an unknown one."""
    arrivals = count_arrivals(window)
    if arrivals.rate <= 0:
        raise InputError(
            "--metrics: no request arrived in the period, in which a queue only drained. Use a longer one."
        )
    per_second = 1 / stretch if stretch else 0.0
    restarts = sum(len(server.restarts_s) for server in window.servers)
    replicas, mean_replicas = _count_up(window, [server.num_engines for server in window.servers])
    kv_usage = _mean_gauge(window, "kv_usage")
    observed = Observed(
        engine=window.servers[0].find("total_finished")[0].name.partition("_")[0],
        model_name=model_name,
        period_s=window.period_s * stretch,
        request_rate=arrivals.rate * per_second,
        peak_request_rate=arrivals.peak_rate * per_second,
        rate_over_time=tuple((end_s * stretch, rate * per_second) for end_s, rate in arrivals.rate_over_time),
        rate_is_lower_bound=bool(restarts) and window.counts_each_period,
        replicas=replicas,
        mean_replicas=mean_replicas,
        servers=_count_up(window, [1] * len(window.servers))[0],
        prefill_servers=len(window.prefill_servers),
        prefill_side=_prefill_side(window),
        restarts=restarts + window.restarts_left_out,
        finished=arrivals.finished,
        backlog_growth=arrivals.backlog_growth,
        load={},
        prompt_tokens=_lengths(window, "prompt"),
        output_tokens=_lengths(window, "output"),
        prefix_hit_rate=_hit_rate(window, mean_replicas),
        latencies=_latencies(window),
        running=_mean_gauge(window, "running"),
        waiting=_mean_gauge(window, "waiting"),
        kv_usage=kv_usage and kv_usage / mean_replicas,
        gauge_samples=1 if window.is_since_start else max(len(server.times_s) for server in window.servers),
        preemptions=_total(window, "total_preemptions") if _has(window, "total_preemptions") else None,
        drafts=_drafts(window),
        connector_share=_ratio(window, "total_external_hits", "prompt_sum") or 0,
        pool=next(filter(None, map(_pool, window.servers)), None),
        cache_config=_cache_config(window),
        notes=(),
        cannot_tell=(),
    )
    load = _load(window, observed, settings)
    all_notes = (*window.notes, *notes.period_notes(window, observed), *notes.request_notes(window, arrivals, observed))
    return replace(observed, load=load, notes=all_notes, cannot_tell=notes.cannot_tell(observed))


def _prefill_side(window: Window) -> PrefillSide | None:
    if not window.prefill_servers:
        return None
    side = replace(window, servers=window.prefill_servers)
    _, mean_replicas = _count_up(side, [server.num_engines for server in side.servers])
    return PrefillSide(max(round(mean_replicas), 1), _latencies(side), _cache_config(side))


def _latencies(window: Window) -> dict[str, Histogram]:
    return {name: histogram for name in _LATENCIES if (histogram := _histogram(window, name))}


def _cache_config(window: Window) -> dict[str, str]:
    return next((labels for server in window.servers for labels in _pool_labels(server)), {})


def _load(window: Window, observed: Observed, settings: Mapping[str, Any]) -> dict[str, Any]:
    contexts = list(filter(None, [_context_len(window), whole_number(settings.get("max_model_len"))]))
    # An answer leaves room for a usual prompt, and a prompt for the longest answer, or else for a usual one.
    output_limits = [context - round(observed.prompt_tokens.mean) for context in contexts]
    output_len = rebuild_lengths(observed.output_tokens, output_limits)
    answers = (parse_lengths(str(output_len)).high, round(observed.output_tokens.mean), 1)
    prompt_limits = [context - answer for context in contexts for answer in answers]
    load: dict[str, Any] = {
        "input_len": rebuild_lengths(observed.prompt_tokens, prompt_limits),
        "output_len": output_len,
    }
    if observed.request_rate:
        load["request_rate"] = float(f"{observed.request_rate:.6g}")
    if not observed.prefix_hit_rate:
        return load
    block_size = whole_number(settings.get("block_size")) or _block_size(window)
    block_size = block_size or load_profile(observed.engine).block_size
    prompts = parse_lengths(str(load["input_len"]))
    # What is wrong with a given length is said when the settings are checked.
    with suppress(KeyError, ValueError):
        prompts = parse_lengths(str(settings["input_len"]))
    prefix, hit_rate = rebuild_prefix(prompts, observed.prefix_hit_rate, block_size)
    if hit_rate < observed.prefix_hit_rate - 0.01:
        window.notes.append(
            f"In blocks of {block_size} tokens, these prompts reach a hit rate of only {hit_rate:.1%}. "
            "If the server's are smaller, give --block-size."
        )
    return load | prefix


def whole_number(value: Any) -> int | None:
    """Returns a setting that is one whole number. It is not yet checked, and may be a list to sweep."""
    return int(value) if str(value).isdecimal() else None


def _pool_labels(server: Server) -> list[dict[str, str]]:
    """Returns the labels that describe each engine's pool, as they were at the end."""
    lines = [one for one in server.series if one.name in POOL_PROFILES]
    last_s = max((one.times_s[-1] for one in lines), default=0)
    return [one.labels for one in lines if one.times_s[-1] == last_s]


def _pool(server: Server) -> CacheInfo | None:
    name = next((one.name for one in server.series if one.name in POOL_PROFILES), None)
    return pool_from_labels(_pool_labels(server), POOL_PROFILES[name]) if name else None


def _block_size(window: Window) -> int | None:
    server = window.servers[0]
    sizes = [whole_number(labels.get("block_size")) for labels in _pool_labels(server)]
    sizes += [int(one.values[-1]) for one in server.find("page_size")]
    return next(filter(None, sizes), None)


def _context_len(window: Window) -> int | None:
    """Returns the server's `max_model_len`. vLLM says how many tokens its pool holds, and how many such contexts."""
    server = window.servers[0]
    for labels in _pool_labels(server):
        with suppress(KeyError, ValueError, ZeroDivisionError, OverflowError):
            return round(float(labels["kv_cache_size_tokens"]) / float(labels["kv_cache_max_concurrency"]))
    return next((int(one.values[-1]) for one in server.find("context_len")), None)


def _has(window: Window, quantity: str) -> bool:
    return any(server.find(quantity) for server in window.servers)


def _total(window: Window, quantity: str) -> float:
    return sum(server.total(quantity) for server in window.servers)


def _ratio(window: Window, part: str, whole: str) -> float | None:
    total = _total(window, whole)
    return min(_total(window, part) / total, 1.0) if total else None


def _drafts(window: Window) -> MeasuredDrafts:
    counters = ("total_drafts", "total_draft_tokens", "total_accepted_tokens")
    drafts, draft_tokens, accepted = (round(_total(window, name)) for name in counters)
    # Each request's first token comes from its prompt's step.
    decoded_tokens = round(_total(window, "output_sum") - _total(window, "output_count"))
    return MeasuredDrafts.from_counts(drafts, draft_tokens, accepted, decoded_tokens)


def _hit_rate(window: Window, mean_replicas: float) -> float | None:
    if window.prefill_servers:
        return _ratio(Window(window.prefill_servers), "total_hits", "total_queries")
    if not _has(window, "total_queries"):
        summed = _mean_gauge(window, "hit_rate")
        return summed and min(summed / mean_replicas, 1.0)
    return _ratio(window, "total_hits", "total_queries")


def _histogram(window: Window, quantity: str) -> Histogram | None:
    histograms = [one for server in window.servers if (one := server.histogram(quantity)) and one.count]
    return Histogram.merged(histograms) if histograms else None


def _lengths(window: Window, quantity: str) -> Histogram:
    """Returns the histogram of prompts or answers, or one without buckets from the counter of their tokens."""
    histogram = _histogram(window, quantity)
    if histogram is None and (tokens := _total(window, f"total_{quantity}_tokens")):
        histogram = Histogram((math.inf,), (_total(window, "total_finished"),), tokens)
    if histogram is None:
        raise InputError(f"--metrics: nothing counts the {quantity} tokens. Save whole pages. Or: {RAW_SERIES_HINT}")
    if len(histogram.bounds) == 1:
        window.notes.append(
            f"The metrics have no buckets of {quantity} lengths, so only their mean is known. "
            "They are taken to be exponential, or fixed if the mean is a whole number."
        )
    return histogram


def _up_intervals_s(server: Server) -> Floats:
    """Returns the intervals between a server's samples, with 0 for a gap in which it restarted."""
    was_down = (gaps_s(server) > 0) & server.restarted(server.times_s)
    return np.where(was_down, 0, np.diff(server.times_s))


def _share_of_period(window: Window, server: Server) -> float:
    return 1.0 if window.counts_each_period else float(_up_intervals_s(server).sum() / window.period_s)


def _count_up(window: Window, sizes: list[int]) -> tuple[int, float]:
    """Returns the most and the mean of the servers' `sizes` that were up at once."""
    if window.counts_each_period:
        return sum(sizes), float(sum(sizes))
    times_s = window.times_s
    middles_s = (times_s[1:] + times_s[:-1]) / 2
    up = np.zeros(len(middles_s))
    mean = 0.0
    for server, size in zip(window.servers, sizes, strict=True):
        up += size * ((server.times_s[0] < middles_s) & (middles_s < server.times_s[-1]))
        mean += size * _share_of_period(window, server)
    return int(up.max()), mean


def _mean_gauge(window: Window, quantity: str) -> float | None:
    """Returns the mean over time of a gauge's sum over all engines."""
    if not _has(window, quantity):
        return None
    return sum(float(one.summed_gauge(quantity).mean()) * _share_of_period(window, one) for one in window.servers)
