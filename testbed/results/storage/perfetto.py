"""A run's steps in the Trace Event Format, which Perfetto opens. A replica is a process, with counters of its load."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from testbed.errors import InputError
from testbed.results.metrics.window import Table
from testbed.results.run import Run
from testbed.results.steps import COLUMNS, single_steps, stretch_ns
from testbed.results.storage.store import read_columns

# Beyond this many, a stretch of repeated decode steps stays one slice.
MAX_SINGLE_STEPS = 300_000
_COUNTERS = ("running", "waiting", "used_blocks", "total_preemptions")
_ROWS_AT_ONCE = 10_000


def write_trace(run: Run, file: TextIO) -> tuple[int, int]:
    """Returns the numbers of steps and of slices. Raises `InputError`."""
    if run.is_remote:
        raise InputError("--perfetto shows a run's steps, and those of a server cannot be seen from outside.")
    steps = read_columns(run, "steps", "replica", "first_step", *COLUMNS)
    count = int(steps["steps"].sum())
    steps = single_steps(steps) if count <= MAX_SINGLE_STEPS else steps
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    for index, event in enumerate(_events(run, steps)):
        file.write(("," if index else "") + "\n" + json.dumps(event))
    file.write("\n]}\n")
    return count, len(steps["steps"])


def _events(run: Run, steps: Table) -> Iterator[dict[str, Any]]:
    """Slices of one thread must not overlap, so a pipeline has a thread for each step in flight."""
    kind, lanes = "simulated" if run.backend == "sim" else "measured", {}
    for pool in run.info["pools"]:
        for replica in pool["replica_ids"]:
            lanes[replica] = pool["engine"]["pipeline_parallel_size"]
            name = f"Replica {replica}: {pool['role']}, {kind} on {pool['device']}"
            yield {"ph": "M", "name": "process_name", "pid": replica + 1, "args": {"name": name}}
    last: dict[tuple[int, str], int] = {}
    for start in range(0, len(steps["steps"]), _ROWS_AT_ONCE):
        for values in zip(*(column[start : start + _ROWS_AT_ONCE].tolist() for column in steps.values()), strict=True):
            row = dict(zip(steps, values, strict=True))
            replica, phases = row["replica"], [own for own in ("prefill", "decode") if row[f"{own}_tokens"]]
            where = {"pid": replica + 1, "ts": row["start_ns"] / 1e3}
            yield where | {
                "ph": "X",
                "name": " + ".join(phases),
                "tid": 1_000_000 * (replica + 1) + row["first_step"] % lanes[replica],
                "dur": stretch_ns(row["steps"], row["duration_ns"], row["growth_ns"]) / 1e3,
                "args": {key: row[key] for key in ("first_step", "steps", "prefill_tokens", "decode_tokens")},
            }
            for name in _COUNTERS:
                if last.get((replica, name)) != row[name]:
                    last[replica, name] = row[name]
                    yield where | {"ph": "C", "name": name, "args": {"count": row[name]}}
