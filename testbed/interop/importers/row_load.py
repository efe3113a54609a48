"""Makes the load that a row of measured runs describes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.config.groups.load import MAX_REQUESTS
from testbed.config.settings import parse_settings
from testbed.config.units import NS_PER_S
from testbed.errors import InputError
from testbed.interop.importers.measurements import LENGTH_SPREAD
from testbed.interop.importers.table_rows import Row
from testbed.policy.request import NO_LIMITS
from testbed.workload.arrivals import round_times_ns
from testbed.workload.traces import read_trace
from testbed.workload.workload import Column, Workload

# The table's own names for some settings of the load.
LOAD_COLUMNS = {
    "isl": "input_len",
    "osl": "output_len",
    "concurrency": "max_concurrency",
    "rate_rps": "request_rate",
    "num_requests": "num_prompts",
    "requests_file": "trace",
}
NUMERIC_LOAD_COLUMNS = (
    *("input_len", "isl_min", "isl_max", "output_len", "osl_min", "osl_max"),
    *("max_concurrency", "request_rate", "burstiness", "num_prompts", "window_s"),
)
# Settings of a load that a row cannot make, with the values that change nothing.
_UNSUPPORTED = {
    "workload": (),
    "tenant": (),
    "turns": ("1",),
    "shared_prefix_len": ("0",),
    "rate_shape": ("flat",),
    "in_batches": ("0", "false"),
}
_HOW_TO_READ_A_TRACE = (
    *("trace_columns", "trace_part", "trace_time_unit"),
    *("trace_date_order", "trace_block_size", "tokenizer"),
)
# What is assumed where a row is silent.
_REQUESTS_PER_CLIENT = 10
_TOKENS_PER_HASH_ID = 16
# More than one engine gives, so that a closed loop never runs out of requests within its window.
_MAX_TOKENS_PER_S = 200_000
_MIN_BURSTINESS = 0.001


@dataclass(frozen=True)
class RowLoad:
    workload: Callable[[], Workload]
    max_concurrency: int | None
    window_ns: int | None
    # The most tokens in one request, where lengths are drawn.
    longest: int | None = None


def row_load(row: Row, folder: Path, warnings: list[str]) -> RowLoad:
    """Raises `InputError`."""
    kind = row.text("load").lower()
    if kind not in ("closed", "constant", "poisson", "batch", "trace"):
        raise InputError(f"load is {kind!r}. It must be closed, constant, poisson, batch or trace.")
    for key, neutral in _UNSUPPORTED.items():
        if row.text(key).lower().removesuffix(".0") not in ("", *neutral):
            raise InputError(
                f"a row cannot set {row.name(key)}. Give such traffic as a requests_file, with load trace."
            )
    window_s = row.needed("window_s", 86_400) if row.number("window_s") else None
    window_ns = round(window_s * NS_PER_S) if window_s else None
    clients = None
    if kind == "closed" or row.has("max_concurrency"):
        clients = math.ceil(row.needed("max_concurrency", MAX_REQUESTS, whole=True))
    if kind == "trace":
        workload = _recorded(row, folder, warnings)
        return RowLoad(partial(workload.first, len(workload)), clients, window_ns)
    if row.has("trace"):
        raise InputError(f"{row.name('trace')} is replayed only with load trace, and load is {kind}.")
    rate, burstiness = _pace(row, kind)
    inputs, outputs = _length_range(row, "isl"), _length_range(row, "osl")
    count = _request_count(row, kind, rate, window_s, clients)
    if kind == "batch":
        if clients not in (None, count):
            warnings.append(f"{row.name('max_concurrency')} is not used with load batch, which sends all at once.")
        clients = None
    return RowLoad(
        partial(_synthetic, count, rate, burstiness, inputs, outputs), clients, window_ns, inputs[1] + outputs[1]
    )


def _pace(row: Row, kind: str) -> tuple[float, float]:
    """The rate and burstiness of the arrivals. Closed-loop clients that are given a rate keep to it too."""
    rate, burstiness = row.number("request_rate"), row.number("burstiness")
    if kind in ("closed", "batch") and rate in (None, math.inf):
        return math.inf, math.inf
    if kind == "batch":
        raise InputError(f"{row.name('request_rate')} conflicts with load batch, which sends all at once.")
    if kind == "constant":
        if burstiness not in (None, math.inf):
            raise InputError("burstiness conflicts with load constant. Write poisson, or leave burstiness blank.")
        burstiness = math.inf
    if burstiness is not None and burstiness < _MIN_BURSTINESS:
        raise InputError(f"burstiness must be at least {_MIN_BURSTINESS}.")
    if rate is None:
        raise InputError(f"rate_rps is needed with load {kind}.")
    return row.needed("request_rate"), burstiness or 1.0


def _length_range(row: Row, column: str) -> tuple[int, int]:
    if not row.has(LOAD_COLUMNS[column]):
        raise InputError(f"{column} is missing.")
    mean = row.needed(LOAD_COLUMNS[column], MAX_TOKENS, whole=True)
    low = row.number(f"{column}_min", whole=True) or mean * (1 - LENGTH_SPREAD)
    high = row.number(f"{column}_max", whole=True) or mean * (1 + LENGTH_SPREAD)
    if not low <= mean <= high <= MAX_TOKENS:
        raise InputError(f"{column} must lie between {column}_min and {column}_max.")
    return max(1, round(low)), max(1, round(high))


def _request_count(row: Row, kind: str, rate: float, window_s: float | None, clients: int | None) -> int:
    count = row.number("num_prompts", whole=True)
    if not count and window_s and kind != "batch":
        replicas = row.number("replicas", whole=True) or 1
        rate = min(rate, _MAX_TOKENS_PER_S * replicas / row.needed("output_len", whole=True))
        count = 1.2 * rate * window_s + (clients or 0) + 10
    elif not count and clients and kind in ("closed", "batch"):
        count = clients * (_REQUESTS_PER_CLIENT if kind == "closed" else 1)
    if not count or count > MAX_REQUESTS:
        raise InputError(f"num_requests or window_s must be given, for at most {MAX_REQUESTS:,} requests.")
    return math.ceil(count)


def _synthetic(
    count: int, rate: float, burstiness: float, inputs: tuple[int, int], outputs: tuple[int, int]
) -> Workload:
    def lengths(stream: int, low: int, high: int) -> Column:
        return np.random.default_rng(stream).integers(low, high, count, endpoint=True)

    gaps = np.ones(count)
    if burstiness != math.inf:
        gaps = np.random.default_rng(0).gamma(burstiness, 1 / burstiness, count)
    arrival_ns = round_times_ns((np.cumsum(gaps) - gaps[0]) * (NS_PER_S / rate))
    return Workload(arrival_ns, lengths(1, *inputs), lengths(2, *outputs))


def _recorded(row: Row, folder: Path, warnings: list[str]) -> Workload:
    if not (name := row.text("trace")):
        raise InputError("requests_file is needed with load trace.")
    how = {key: row.text(key) for key in _HOW_TO_READ_A_TRACE if row.has(key)}
    settings = parse_settings("sim", {"trace": folder / name, **how})
    try:
        trace = read_trace(settings, row.name("trace"), _TOKENS_PER_HASH_ID)
    except InputError as error:
        if "--trace-" not in str(error):
            raise
        raise InputError(f"{error} In a table of runs, such a flag is a column of that name.") from None
    warnings += [f"{name}: {warning}" for warning in trace.warnings]
    workload = trace.workload
    if count := row.number("num_prompts", whole=True):
        if count > len(workload):
            warnings.append(f"{name} has only {len(workload):,} requests, fewer than {row.name('num_prompts')}.")
        workload = workload.first(math.ceil(count))
    return replace(workload, limits=(NO_LIMITS,) * max(1, len(workload.tenant_names)))
