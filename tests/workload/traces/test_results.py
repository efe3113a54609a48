import json
import shutil

import pyarrow.parquet as pq
import pytest

from testbed import InputError, simulate
from testbed.config.files import trace_digest
from testbed.config.settings import Settings
from testbed.results.storage import store
from testbed.workload.traces import read_trace
from testbed.workload.traces.formats import stored_run
from tests.helpers import ROOT

BENCH = ROOT / "tests/data/formats/vllm_bench_serve.json"
TOTALS = {"completed": 2, "total_input_tokens": 40}
DETAILED = TOTALS | {"input_lens": [10, 20, 30, 40], "output_lens": [1, 0, 3, 4], "errors": ["", "", "", "reset"]}


def test_a_recorded_benchmark_keeps_its_times(read):
    starts = json.loads(BENCH.read_text())["start_times"]
    trace = read(BENCH.read_bytes())
    assert (trace.format, trace.timed, trace.warnings) == ("vllm bench serve", True, ())
    assert trace.workload.arrival_ns / 1e9 == pytest.approx([start - starts[0] for start in starts], abs=1e-9)
    assert (trace.workload.input_tokens.sum(), trace.workload.output_tokens.sum()) == (2560, 640)


def test_failed_requests_are_left_out_and_times_are_optional(read):
    trace = read(json.dumps(DETAILED | {"start_times": [9.5, 0.0, 8.0, 0.0]}))
    assert (trace.workload.input_tokens.tolist(), trace.workload.arrival_ns.tolist()) == ([30, 10], [0, 1_500_000_000])
    assert "Left out 2 of the trace's 4" in trace.warnings[0]
    assert not read(json.dumps(DETAILED)).timed


def test_a_benchmark_without_times_keeps_its_pace(read, tmp_path):
    lengths = TOTALS | {"input_lens": [10] * 3, "output_lens": [2] * 3, "burstiness": float("inf")}
    assert read(json.dumps(lengths | {"request_rate": 4})).workload.arrival_ns.tolist() == [0, 0.25e9, 0.5e9]
    ramp = {"request_rate": "inf", "ramp_up_strategy": "exponential", "ramp_up_start_rps": 1, "ramp_up_end_rps": 4}
    assert read(json.dumps(lengths | ramp)).workload.arrival_ns.tolist() == [0, 0.5e9, 0.75e9]
    (closed := tmp_path / "closed.json").write_text(json.dumps(lengths | {"request_rate": "inf", "max_concurrency": 2}))
    assert simulate(trace=closed, out=None).summary["peak_running"] == 2
    assert simulate(trace=closed, request_rate="inf", out=None).summary["peak_running"] == 3


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (json.dumps(TOTALS), {}, "--save-detailed"),
        (json.dumps(TOTALS | {"backend": "vllm-rerank"}), {}, "backend is vllm-rerank"),
        (json.dumps(DETAILED) * 2, {}, "several results"),
        (json.dumps(DETAILED | {"start_times": [1]}), {}, "start_times must be a list with one value for each"),
        (json.dumps(DETAILED | {"input_lens": [1, -1, 1, 1]}), {}, "request 2: input_lens is -1"),
        (json.dumps(DETAILED), {"trace_columns": "input=x"}, "--trace-columns does nothing"),
    ],
)
def test_a_benchmark_that_cannot_be_replayed(read, text, flags, message):
    with pytest.raises(InputError, match=message):
        read(text, **flags)


ENGINE = {"scheduler": "priority", "max_num_seqs": 4, "replicas": 2, "max_model_len": 900}
LOAD = {
    "num_prompts": 120,
    "input_len": "200-800",
    "output_len": "5-200",
    "turns": "1-4",
    "think_time": "10ms-2s",
    "shared_prefix_len": 128,
    "num_prefixes": 3,
    "tenant": ["name=paid priority=0", "name=free priority=5"],
}


@pytest.mark.parametrize("pace", [{"request_rate": 20}, {"request_rate": float("inf")}])
def test_replaying_a_run_gives_the_same_requests_and_latencies(pace):
    first = simulate(**ENGINE, **LOAD, **pace)
    assert set(first.requests.status) == {"completed", "rejected"}
    assert (first.requests.wanted_tokens > first.requests.output_tokens).any()
    assert first.summary["cached_tokens"] > 0
    again = simulate(**ENGINE, trace=first.path, out=None)
    asked = ["input_tokens", "wanted_tokens", "priority", "session", "pause_ns"]
    served = ["output_tokens", "cached_tokens", "replica", "ttft_ms", "tpot_ms", "e2e_ms"]
    assert again.requests[asked + served].equals(first.requests[asked + served])
    assert again.requests.tenant.tolist() == first.requests.tenant.tolist()


def test_a_run_is_named_by_its_folder_or_either_file(tmp_path):
    run = simulate(num_prompts=5, request_rate=2)
    shutil.copy(run.path / "requests.parquet", tmp_path / "copy")
    for path in (run.path, run.path / "run.json", run.path / "requests.parquet", tmp_path / "copy"):
        trace = read_trace(Settings(trace=path))
        assert trace.workload.arrival_ns.tolist() == (run.requests.due_ns - run.requests.due_ns[0]).tolist()
        assert (trace.format, trace.workload.sha256) == ("testbed run", trace_digest(path))


def test_a_run_that_cannot_be_replayed(read):
    assert stored_run.FORMAT_VERSION == store.FORMAT_VERSION
    folder = simulate(num_prompts=4, turns=2).path
    info, table = folder / "run.json", folder / "requests.parquet"
    with pytest.raises(InputError, match="Give the run's folder"):
        read(info.read_bytes())
    with pytest.raises(InputError, match="folder of one run"):
        read_trace(Settings(trace=folder.parent))
    pq.write_table(pq.read_table(table).slice(1), table)
    with pytest.raises(InputError, match="row 1: pause_ns"):
        read_trace(Settings(trace=folder))
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": store.FORMAT_VERSION + 1}))
    for path in (folder, info, table):
        with pytest.raises(InputError, match="newer release"):
            read_trace(Settings(trace=path))


def test_a_replay_keeps_a_closed_loop_with_its_limits_and_adapters():
    load = {"max_concurrency": 3, "max_tokens": 40, "output_len": "5-30", "num_prompts": 12, "seed": 5}
    first = simulate(**load, lora_modules="a=8 b=16", max_loras=2, step_time="10ms")
    again = simulate(trace=first.path, step_time="10ms", out=None)
    columns = ["due_ns", "e2e_ms", "max_tokens"]
    assert again.requests[columns].equals(first.requests[columns])
    assert again.requests.adapter.tolist() == first.requests.adapter.tolist()
    assert (set(first.requests.adapter), set(first.requests.max_tokens)) == ({"a", "b"}, {40})
    faster = simulate(trace=first.path, step_time="5ms", out=None)
    assert faster.summary["duration"] == pytest.approx(first.summary["duration"] / 2)
    with pytest.raises(InputError, match="adapter 'b'"):
        simulate(trace=first.path, lora_modules="a=8", out=None)
