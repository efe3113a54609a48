"""A run's steps in the Trace Event Format, which Perfetto opens. A replica is a process, with counters of its load."""

import json
from collections.abc import Iterator
from typing import TextIO

from testbed.errors import InputError
from testbed.json_types import Json
from testbed.results.report.describe import describe_backend
from testbed.results.run import Run
from testbed.results.steps import COLUMNS, single_steps, span_duration_ns
from testbed.results.storage.store import read_columns
from testbed.results.table import Table

# Beyond this many, a span of repeated decode steps stays one slice.
MAX_SINGLE_STEPS = 300_000
_COUNTERS = ("running", "waiting", "used_blocks", "total_preemptions")
_ROWS_AT_ONCE = 10_000


def write_trace(run: Run, file: TextIO) -> tuple[int, int]:
    """Writes the trace, and returns its numbers of steps and of slices. Raises `InputError`."""
    if run.is_remote:
        raise InputError("--perfetto shows a run's steps, and those of a server cannot be seen from outside.")
    steps = read_columns(run, "steps", "replica", "first_step", *COLUMNS)
    step_count = int(steps["steps"].sum())
    if step_count <= MAX_SINGLE_STEPS:
        steps = single_steps(steps)
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    separator = "\n"
    for event in _events(run, steps):
        file.write(separator + json.dumps(event))
        separator = ",\n"
    file.write("\n]}\n")
    return step_count, len(steps["steps"])


def _events(run: Run, steps: Table) -> Iterator[Json]:
    """Yields each process's name, then a slice for each row of steps and a counter event for each change of load."""
    stages_of = {}
    for pool in run.info["pools"]:
        for replica in pool["replica_ids"]:
            stages_of[replica] = pool["engine"]["pipeline_parallel_size"]
            name = f"Replica {replica}: {pool['role']}, {describe_backend(run)} on {pool['device']}"
            yield {"ph": "M", "name": "process_name", "pid": replica + 1, "args": {"name": name}}
    last_counts: dict[tuple[int, str], int] = {}
    for row in _rows(steps):
        replica = row["replica"]
        position = {"pid": replica + 1, "ts": row["start_ns"] / 1e3}
        yield position | _slice_event(row, stages_of[replica])
        for name in _COUNTERS:
            if last_counts.get((replica, name)) != row[name]:
                last_counts[replica, name] = row[name]
                yield position | {"ph": "C", "name": name, "args": {"count": row[name]}}


def _slice_event(row: dict[str, int], pipeline_stages: int) -> Json:
    phases = [phase for phase in ("prefill", "decode") if row[f"{phase}_tokens"]]
    return {
        "ph": "X",
        "name": " + ".join(phases),
        # Slices of one thread must not overlap, so a pipeline has a thread for each step in flight.
        "tid": 1_000_000 * (row["replica"] + 1) + row["first_step"] % pipeline_stages,
        "dur": span_duration_ns(row["steps"], row["duration_ns"], row["growth_ns"]) / 1e3,
        "args": {key: row[key] for key in ("first_step", "steps", "prefill_tokens", "decode_tokens")},
    }


def _rows(steps: Table) -> Iterator[dict[str, int]]:
    """Yields each row as Python integers, converting only a batch at a time."""
    for start in range(0, len(steps["steps"]), _ROWS_AT_ONCE):
        columns = [column[start : start + _ROWS_AT_ONCE].tolist() for column in steps.values()]
        for values in zip(*columns, strict=True):
            yield dict(zip(steps, values, strict=True))
