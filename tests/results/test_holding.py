"""One request at a time with 50 ms of service: the engine keeps up with under 20 requests/s."""

import pytest

from testbed import simulate
from testbed.config.settings import parse_settings
from testbed.results.metrics.holding import holds
from testbed.studies.search.probe import Probe
from tests.helpers import FIXED, run_cli, write_mooncake

QUEUE = {"max_num_seqs": 1, "input_len": 8, "output_len": 5, **FIXED}


@pytest.mark.parametrize(
    ("rate", "requests", "slo", "expected"),
    [
        (5, 600, "p90_e2e<1s", True),
        (5, 600, "p90_e2e<10ms", False),
        (40, 600, "p90_e2e<60min", False),
        (5, 20, "p90_e2e<1s", None),
        (5, 200, "p99_e2e<1s", None),
    ],
)
def test_a_sweep_and_the_capacity_search_judge_a_run_alike(rate, requests, slo, expected):
    assert holds(simulate(request_rate=rate, num_prompts=requests, slo=slo, **QUEUE).summary) is expected
    point = Probe("sim", parse_settings("sim", {"slo": slo, **QUEUE}))(rate, requests)
    assert (point.holds if point.clear else None) is expected


def test_a_trace_holds_while_its_last_request_is_admitted_in_time(tmp_path):
    trace = write_mooncake(tmp_path / "t.jsonl", [(1000 * at, 8, 5) for at in range(50)])
    runs = simulate(trace=trace, request_rate=[10, 40], slo="p90_e2e<60s", max_num_seqs=1, **FIXED)
    assert [holds(run.summary) for run in runs] == [True, False]


def test_a_search_whose_runs_stay_too_short_claims_no_capacity(capsys):
    flags = ["--step-time", "10ms", "--max-num-seqs", 1, "--input-len", 8, "--output-len", 2, "--num-prompts", 30]
    done = run_cli(capsys, "sim", "--find-capacity", "--slo", "p99.99_e2e<200ms", *flags, "--json")
    capacity = done.json[0]["capacity"]
    assert (capacity["rate"], capacity["low"], capacity["estimate"] > 0) == (None, None, True)
    assert "No run was long enough" in capacity["reason"]
