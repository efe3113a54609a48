import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from testbed.cli.main import main
from testbed.config.engine import EngineConfig
from testbed.config.settings import Settings
from testbed.cost.step_cost import FixedStep
from testbed.policy.registry import Policies
from testbed.policy.routing import LeastLoaded
from testbed.policy.scheduler import Scheduler
from testbed.results.records import collect
from testbed.sim.cluster import Cluster
from testbed.workload.client import Client
from testbed.workload.workload import Workload

ROOT = Path(__file__).parent.parent
CASE_FILES = [ROOT / "tests/data/scheduler" / name for name in ("cases.jsonl.gz", "cases_async.jsonl.gz")]
MS = 1_000_000
TEN_MS = FixedStep(10 * MS)
FIXED = {"step_time": "10ms", "async_scheduling": False, "out": None}


def reference_data(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the reference data is not beside the checkout: no ../shared/data/{name}")
    return path


def engine_config(**changes):
    config = EngineConfig(
        max_num_batched_tokens=2048, max_num_seqs=256, max_model_len=1024, num_blocks=1024, async_scheduling=False
    )
    return replace(config, **changes)


def workload_of(rows, **columns):
    """Rows are (arrival in ms, input tokens, output tokens)."""
    arrivals, inputs, outputs = np.array(rows, dtype=np.int64).T
    columns = {name: value if name == "prefixes" else np.array(value) for name, value in columns.items()}
    return Workload(arrivals * MS, inputs, outputs, **columns)


def policies_named(scheduler):
    return lambda: Policies.of(Settings(scheduler=scheduler))


def records_of(client, logs, slos=()):
    sent = np.array(client.sent_ns)
    return collect(logs, sent if client.closed_loop else client.workload.arrival_ns, sent, slos)


def serve(workload, config, *, policies=Policies, cost=TEN_MS, replicas=1, concurrency=None, skip=True, slos=()):
    """Simulates a workload, checks that every block came back, and returns the records."""
    schedulers = [Scheduler(config, policies()) for _ in range(replicas)]
    client = Client(workload, concurrency)
    logs = Cluster(client, schedulers, LeastLoaded(), cost, skip=skip).run()
    for scheduler in schedulers:
        assert scheduler.faults() == []
        assert scheduler.pool.free == config.num_blocks
    return records_of(client, logs, slos)


def times_ms(records, column):
    return (records.requests[f"{column}_ns"] / MS).tolist()


def run_cli(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()] if "--json" in arguments else None
    return SimpleNamespace(code=stop.value.code, out=out, err=err, json=lines)


def write_mooncake(path, rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    path.write_text("".join(json.dumps(dict(zip(keys, row, strict=False))) + "\n" for row in rows))
    return path
