"""Reads a table of measured vLLM runs, one a row. `docs/accuracy.md` gives the columns and the assumptions."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from testbed.config.groups.load import MAX_REQUESTS
from testbed.config.settings import parse_settings
from testbed.config.spreads import MAX_TOKENS
from testbed.config.tables import Table, plain, read_lines
from testbed.config.units import NS_PER_S
from testbed.errors import InputError
from testbed.results.sample import latency_key
from testbed.studies.measurements import LENGTH_SPREAD, Measurement
from testbed.workload.workload import Column, Prefix, Workload

_REQUIRED = ("id", "model", "gpu", "load", "isl", "osl")
_SETTING_COLUMNS = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "replicas": "dp",
    "expert_parallel_size": "ep",
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "enable_prefix_caching": "prefix_caching",
    "async_scheduling": "async_scheduling",
    "gpu_memory_utilization": "gpu_memory_utilization",
    "block_size": "block_size",
    "num_blocks": "kv_blocks",
    "max_concurrency": "concurrency",
}
_COUNTS = (
    *(name + end for name in ("isl", "osl") for end in ("", "_min", "_max")),
    *(
        "input_tokens",
        "output_tokens",
        "num_requests",
        "concurrency",
        "kv_blocks",
        "max_num_seqs",
        "max_num_batched_tokens",
    ),
)
# The release that turned async scheduling on by default, and its day.
_ASYNC_SINCE = (0, 14), "2026-01-20"
# What is assumed where a row is silent.
_REQUESTS_PER_CLIENT = 10
# More than one engine gives, so that a closed loop never runs out of requests within its window.
_MOST_TOKENS_PER_S = 200_000
_TOKENS_PER_HASH_ID = 16


class _Row:
    def __init__(self, cells: dict[str, str], decimal_comma: bool) -> None:
        self._cells = cells
        self._decimal_comma = decimal_comma

    def text(self, column: str) -> str:
        return self._cells.get(plain(column), "")

    def number(self, column: str) -> float | None:
        """None if the cell is blank."""
        if not (text := self.text(column)):
            return None
        if column in _COUNTS and self._decimal_comma and re.fullmatch(r"[0-9]{1,2}[.,][0-9]{3}", text):
            raise InputError(f"{column} is {text!r}, which could be thousands or decimals. Write a whole number.")
        flag = {"true": "1", "false": "0"}.get(text.lower(), text)
        try:
            value = float(flag.replace(",", ".") if self._decimal_comma else flag)
        except ValueError:
            value = math.nan
        if not 0 <= value < 1e15:
            raise InputError(f"{column} is {text[:40]!r}, where a number from 0 up belongs.")
        return value

    def needed(self, column: str, most: float = 1e9) -> float:
        if not (value := self.number(column)) or value > most:
            raise InputError(f"{column} must be above 0 and at most {most:,.0f}.")
        return value


def read_serving_table(path: Path) -> list[tuple[str, Measurement | InputError]]:
    """Each row's id, with its measurement or with why it cannot be used."""
    table = Table(path, read_lines(path, "")[0], _REQUIRED, "It should be a table of measured runs")
    rows: list[tuple[str, Measurement | InputError]] = []
    for line, cells in table.rows():
        row = _Row(cells, decimal_comma=table.delimiter != ",")
        try:
            rows.append((row.text("id"), _measurement(row, path.parent)))
        except InputError as error:
            rows.append((row.text("id"), table.fault(line, str(error).rstrip("."))))
    if not rows:
        raise InputError(f"{path}: it holds no runs.")
    return rows


def _measurement(row: _Row, folder: Path) -> Measurement:
    engine, load = row.text("engine").lower() or "vllm-v1", row.text("load").lower()
    if engine not in ("vllm-v0", "vllm-v1"):
        raise InputError(f"engine is {engine!r}. It must be vllm-v1 or vllm-v0.")
    if load not in ("closed", "constant", "poisson", "batch", "trace"):
        raise InputError(f"load is {load!r}. It must be closed, constant, poisson, batch or trace.")
    values: dict[str, Any] = {name: row.number(column) for name, column in _SETTING_COLUMNS.items()}
    values |= {name: row.text(name).lower() or None for name in ("dtype", "quantization", "kv_cache_dtype")}
    beside = (base / "models" / row.text("model").replace("/", "--") for base in (folder, folder / ".."))
    values["model"] = next((str(path) for path in beside if (path / "config.json").exists()), row.text("model"))
    if load == "closed":
        row.needed("concurrency")
    elif load == "batch":
        values["max_concurrency"] = None
    if values["async_scheduling"] is None:
        version = tuple(map(int, re.findall(r"[0-9]{1,9}", row.text("engine_version"))[:2]))
        if not version and not re.match(r"$|[0-9]{4}-[0-9]{2}-[0-9]{2}", row.text("date")):
            raise InputError(f"date is {row.text('date')[:40]!r}. Write it as in 2026-01-20, or give async_scheduling.")
        recent = version >= _ASYNC_SINCE[0] if version else (row.text("date") or "9") >= _ASYNC_SINCE[1]
        values["async_scheduling"] = recent and engine == "vllm-v1"

    window_s = row.number("window_s") and row.needed("window_s", 86_400)
    if load == "trace":
        workload = partial(_same, _read_requests(folder / row.text("requests_file")))
    else:
        lengths = [_length_range(row, column) for column in ("isl", "osl")]
        rate = row.needed("rate_rps") if load in ("constant", "poisson") else math.inf
        count = _request_count(row, load, rate, window_s, values["replicas"] or 1)
        workload = partial(_synthetic, count, rate, load == "poisson", *lengths)
        if engine == "vllm-v0":
            values["max_model_len"] = lengths[0][1] + lengths[1][1]
    if engine == "vllm-v0":
        values |= {"scheduler": "prefill-first", "max_num_seqs": values["max_num_seqs"] or 256}
    gpu = str(folder / row.text("gpu")) if row.text("gpu").lower().endswith((".yaml", ".yml")) else row.text("gpu")
    settings = parse_settings("sim", {"gpu": gpu} | {k: v for k, v in values.items() if v is not None})
    labels = {"engine": engine, **{name: row.text(name) for name in ("source", "model", "gpu")}}
    window_ns = round(window_s * NS_PER_S) if window_s else None
    return Measurement(row.text("id"), settings, workload, _measured(row), window_ns, labels=labels)


def _measured(row: _Row) -> dict[str, float]:
    figures = {"output_throughput": row.number("output_throughput_tok_s")}
    for metric in ("ttft", "tpot", "e2e"):
        for statistic, column in (("mean", "mean"), ("median", "p50"), ("p90", "p90"), ("p99", "p99")):
            figures[latency_key(statistic, metric)] = row.number(f"{metric}_{column}_ms")
        mean = latency_key("mean", metric)
        figures[mean] = figures[mean] or row.number(f"{metric}_reported_ms")
    return {key: value for key, value in figures.items() if value}


def _length_range(row: _Row, column: str) -> tuple[int, int]:
    mean = row.needed(column, MAX_TOKENS)
    low = row.number(f"{column}_min") or mean * (1 - LENGTH_SPREAD)
    high = row.number(f"{column}_max") or mean * (1 + LENGTH_SPREAD)
    if not low <= mean <= high <= MAX_TOKENS:
        raise InputError(f"{column} must lie between {column}_min and {column}_max.")
    return max(1, round(low)), max(1, round(high))


def _request_count(row: _Row, load: str, rate: float, window_s: float | None, replicas: float) -> int:
    count = row.number("num_requests")
    if not count and window_s and load != "batch":
        rate = min(rate, _MOST_TOKENS_PER_S * replicas / row.needed("osl"))
        count = 1.2 * rate * window_s + (row.number("concurrency") or 0) + 10
    elif not count and load in ("closed", "batch"):
        count = row.needed("concurrency") * (_REQUESTS_PER_CLIENT if load == "closed" else 1)
    if not count or count > MAX_REQUESTS:
        raise InputError(f"num_requests or window_s must be given, for at most {MAX_REQUESTS:,} requests.")
    return math.ceil(count)


def _synthetic(count: int, rate: float, poisson: bool, inputs: tuple[int, int], outputs: tuple[int, int]) -> Workload:
    def lengths(stream: int, low: int, high: int) -> Column:
        return np.random.default_rng(stream).integers(low, high, count, endpoint=True)

    gaps = np.random.default_rng(0).exponential(size=count) if poisson else np.ones(count)
    arrival_ns = (np.cumsum(gaps) - gaps[0]) * (NS_PER_S / rate)
    return Workload(arrival_ns.astype(np.int64), lengths(1, *inputs), lengths(2, *outputs))


def _same(workload: Workload) -> Workload:
    return workload


def _read_requests(path: Path) -> Workload:
    columns = ("arrival_s", "input_tokens", "output_tokens")
    table = Table(path, read_lines(path, "requests_file")[0], columns, "It should have a row for each request")
    requests: list[tuple[int, int, int, Prefix]] = []
    for line, cells in table.rows():
        row = _Row(cells, decimal_comma=table.delimiter != ",")
        try:
            inputs, outputs = (round(row.needed(column, MAX_TOKENS)) for column in columns[1:])
            ids = row.text("hash_ids").split()
            prefix = [(_TOKENS_PER_HASH_ID * (at + 1), (at, name)) for at, name in enumerate(ids)]
            requests.append((round((row.number("arrival_s") or 0) * NS_PER_S), inputs, outputs, prefix))
        except InputError as error:
            raise table.fault(line, str(error).rstrip(".")) from None
    if not requests:
        raise InputError(f"requests_file {path}: it holds no requests.")
    *numbers, prefixes = zip(*sorted(requests, key=lambda request: request[0]), strict=True)
    arrival_ns, input_tokens, output_tokens = np.array(numbers, dtype=np.int64)
    return Workload(arrival_ns - arrival_ns[0], input_tokens, output_tokens, prefixes=list(prefixes))
