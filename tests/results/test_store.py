import json

import pytest

from testbed import InputError, load_run, simulate
from testbed.results.storage import store
from tests.helpers import write_mooncake


def test_a_stored_run_reads_back_as_it_was_in_memory():
    settings = {"request_rate": 20, "num_prompts": 200, "slo": "p90_itl<12ms"}
    kept, stored = simulate(**settings, out=None), load_run(simulate(**settings).path)
    assert stored.summary | {"run_dir": None} == kept.summary
    assert stored.config == kept.config
    assert stored.info["format_version"] == store.FORMAT_VERSION
    for table in ("requests", "steps", "gaps"):
        assert getattr(stored, table).equals(getattr(kept, table))
    assert stored.requests.e2e_ms.quantile(0.99) == pytest.approx(stored.summary["p99_e2el_ms"])


def test_a_failed_write_leaves_nothing_behind_and_keeps_the_run_in_memory(tmp_path, monkeypatch):
    def full_disk(path, schema, **_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store.pq, "ParquetWriter", full_disk)
    with pytest.warns(RuntimeWarning, match="No space left"):
        run = simulate(num_prompts=5)
    assert (run.path, len(run.requests)) == (None, 5)
    assert list((tmp_path / "runs").iterdir()) == []


def test_a_damaged_or_newer_run_is_reported_and_hides_no_other(tmp_path):
    whole, torn, newer, tableless = (simulate(num_prompts=2).path for _ in range(4))
    (torn / "run.json").write_text('{"format_version": 1, "conf')
    (newer / "run.json").write_text(json.dumps({"format_version": 999}))
    (tableless / "steps.parquet").write_bytes(b"junk")
    runs, errors = store.find_runs(tmp_path / "runs")
    assert {run.path for run in runs} == {whole, tableless}
    assert sorted("newer release" in error for error in errors) == [False, True]
    with pytest.raises(InputError, match=r"steps\.parquet"):
        _ = load_run(tableless).steps


def test_a_run_is_not_repeated_in_silence_on_a_trace_that_has_changed(tmp_path):
    trace = write_mooncake(tmp_path / "t.jsonl", [(0, 10, 10)])
    run = simulate(trace=trace, out=tmp_path / "a:b")
    assert len(load_run(run.path).requests) == 1
    write_mooncake(trace, [(0, 99, 10)])
    with pytest.raises(InputError, match="has changed since"):
        simulate(config=run.path)
    assert simulate(config=run.path, trace=trace).summary["total_input_tokens"] == 99
