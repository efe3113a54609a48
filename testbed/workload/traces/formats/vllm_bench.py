"""A result of `vllm bench serve --save-detailed`."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from testbed.config.tables import plain_name
from testbed.config.units import NS_PER_S
from testbed.workload.bench_load import BenchLoad, describe_error
from testbed.workload.trace import Trace
from testbed.workload.traces.cells.numbers import parse_numbers, token_counts
from testbed.workload.traces.cells.times import sort_by_time
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.rows.requests import usable_rows
from testbed.workload.traces.sources.base import CellError, Cells
from testbed.workload.traces.trace_file import TraceFile
from testbed.workload.workload import Workload

_NAME = "vllm bench serve"
_REQUIRED_LISTS = ("input_lens", "output_lens")
_OPTIONAL_LISTS = ("start_times", "errors")


def matches(file: TraceFile) -> bool:
    """Also matches a result that has only totals, so that `read` can say what it lacks."""
    record = file.first_record
    has_lists = any(plain_name(name) == "inputlens" and isinstance(value, list) for name, value in record.items())
    return has_lists or {"completed", "totalinputtokens"} <= set(map(plain_name, record))


def read(file: TraceFile) -> Trace:
    context = file.context
    if file.has_several_records:
        raise context.error(f"it holds several results of `{_NAME}`. Save the one to replay in a file of its own")
    try:
        load = BenchLoad.model_validate(file.first_record)
    except ValidationError as error:
        raise context.error(f"this result of `{_NAME}` cannot be replayed: {describe_error(error)}") from None
    lists = _request_lists(context, file.first_record)
    try:
        workload = _build_workload(context, lists)
    except CellError as error:
        raise context.error(error.cause, f"request {error.row + 1}") from None
    has_times = "start_times" in lists
    context.warnings += _replay_warnings(load, has_times)
    if has_times:
        return Trace(workload, _NAME)
    workload = replace(workload, arrival_ns=load.draw_arrivals_ns(len(workload)))
    return Trace(workload, _NAME, timed=load.is_paced, max_concurrency=load.max_concurrency)


def _request_lists(context: ReadContext, record: dict[str, Any]) -> dict[str, Cells]:
    """Returns the result's lists that have one value for each request."""
    fields = {plain_name(name): value for name, value in record.items()}
    if any(fields.get(plain_name(name)) is None for name in _REQUIRED_LISTS):
        raise context.error(
            f"this result of `{_NAME}` has only totals. Measure again with --save-result --save-detailed"
        )
    lists: dict[str, Cells] = {}
    for name in (*_REQUIRED_LISTS, *_OPTIONAL_LISTS):
        values = fields.get(plain_name(name))
        if name in _OPTIONAL_LISTS and not values:
            continue
        if not isinstance(values, list) or len(values) != len(fields["inputlens"]):
            raise context.error(f"{name} must be a list with one value for each request. Save the result again")
        context.check_count(len(values))
        lists[name] = Cells.whole(name, values)
    return lists


def _build_workload(context: ReadContext, lists: dict[str, Cells]) -> Workload:
    inputs = token_counts(lists["input_lens"], delimiter="")
    outputs = token_counts(lists["output_lens"], delimiter="")
    usable = (inputs > 0) & (outputs > 0)
    if "errors" in lists:
        usable &= np.array([not error for error in lists["errors"].values])
    rows = usable_rows(context, usable, "which failed in the benchmark.")
    arrival_ns = np.zeros(len(rows), dtype=np.int64)
    if "start_times" in lists:
        starts_s = parse_numbers(lists["start_times"].only(rows), "", "It must be a number of seconds")
        arrival_ns, rows = sort_by_time(context, [round(start_s * NS_PER_S) for start_s in starts_s], rows)
    kept = np.array(rows)
    return Workload(arrival_ns, inputs[kept], outputs[kept])


def _replay_warnings(load: BenchLoad, has_times: bool) -> list[str]:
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
