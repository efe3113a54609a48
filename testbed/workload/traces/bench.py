"""Reads the requests in a result of `vllm bench serve --save-detailed`."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from testbed.config.tables import plain_name
from testbed.config.units import NS_PER_S
from testbed.workload.bench_load import BenchLoad, describe_error
from testbed.workload.trace import Trace
from testbed.workload.traces.cells.numbers import parse_numbers, token_counts
from testbed.workload.traces.cells.times import in_order
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import CellError, Cells
from testbed.workload.traces.sources.json_records import JsonSource
from testbed.workload.traces.table import usable_rows
from testbed.workload.workload import Workload

_FORMAT = "vllm bench serve"


def is_result(record: dict[str, Any]) -> bool:
    names = set(map(plain_name, record))
    has_lists = any(plain_name(name) == "inputlens" and isinstance(value, list) for name, value in record.items())
    return has_lists or {"completed", "totalinputtokens"} <= names


def read_bench(reading: ReadContext, records: JsonSource) -> Trace:
    """Raises `InputError`."""
    if records.has_several:
        raise reading.error(f"it holds several results of `{_FORMAT}`. Save the one to replay in a file of its own")
    fields = {plain_name(name): value for name, value in records.first.items()}
    try:
        load = BenchLoad.model_validate(records.first)
    except ValidationError as error:
        raise reading.error(f"this result of `{_FORMAT}` cannot be replayed: {describe_error(error)}") from None
    if fields.get("inputlens") is None or fields.get("outputlens") is None:
        raise reading.error(
            f"this result of `{_FORMAT}` has only totals. Measure again with --save-result --save-detailed"
        )
    lists: dict[str, Cells] = {}
    for name in ("input_lens", "output_lens", "start_times", "errors"):
        values = fields.get(plain_name(name))
        if values or name.endswith("lens"):
            if not isinstance(values, list) or (lists and len(values) != len(lists["input_lens"].values)):
                raise reading.error(f"{name} must be a list with one value for each request. Save the result again")
            reading.check_count(len(values))
            lists[name] = Cells.whole(name, values)
    try:
        workload = _requests(reading, lists)
    except CellError as error:
        raise reading.error(error.cause, f"request {error.row + 1}") from None
    has_times = "start_times" in lists
    reading.warnings += _warnings(load, has_times)
    if has_times:
        return Trace(workload, _FORMAT)
    workload = replace(workload, arrival_ns=load.draw_arrivals_ns(len(workload)))
    return Trace(workload, _FORMAT, timed=load.is_paced, max_concurrency=load.max_concurrency)


def _warnings(load: BenchLoad, has_times: bool) -> list[str]:
    """Says where the replay must differ from the benchmark."""
    warnings = []
    if has_times and load.max_concurrency:
        warnings.append(
            "The benchmark limited its concurrency, so its times follow from that server's speed. "
            f"To let them follow from this one's, add --request-rate inf --max-concurrency {load.max_concurrency}."
        )
    if load.is_paced and not has_times:
        pace = "ramp-up" if load.ramp_up_strategy else "request_rate"
        warnings.append(f"The result has no start_times, so arrivals are drawn from its {pace} and burstiness.")
    if load.shared_prefix_key:
        warnings.append(f"With {load.shared_prefix_key} prompts began alike, but the result does not say which did.")
    if load.probe_completed:
        warnings.append(f"The benchmark's {load.probe_completed:,} probes are not in its lists, and are left out.")
    return warnings


def _requests(reading: ReadContext, lists: dict[str, Cells]) -> Workload:
    inputs, outputs = (token_counts(lists[name], "") for name in ("input_lens", "output_lens"))
    usable = (inputs > 0) & (outputs > 0)
    if "errors" in lists:
        usable &= np.array([not error for error in lists["errors"].values])
    rows = usable_rows(reading, usable, "which failed in the benchmark.")
    arrival_ns = np.zeros(len(rows), dtype=np.int64)
    if "start_times" in lists:
        starts_s = parse_numbers(lists["start_times"].only(rows), "", "It must be a number of seconds")
        arrival_ns, rows = in_order(reading, [round(start * NS_PER_S) for start in starts_s], rows)
    return Workload(arrival_ns, inputs[np.array(rows)], outputs[np.array(rows)])
