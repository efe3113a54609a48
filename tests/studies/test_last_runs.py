"""The measured runs that advice rests on, with a simulated engine whose speed the test sets run by run."""

import pytest

from testbed.config.settings import Settings
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.search import probe
from testbed.studies.search.capacity import SearchBudget
from testbed.studies.tuning.rate_check import RateCheck, check_rate

# One request at a time, of five steps: at 10 ms a step it can serve 20 requests/s.
QUEUE = {"max_num_seqs": 1, "input_len": 8, "output_len": 5, "step_time": "10ms", "out": None}


def checked(monkeypatch, rate, slo, slow_runs=()):
    """Also returns how many runs there were. Those in `slow_runs`, counted from 1, take 20 times as long."""
    runs = []

    class Stalling(SimBackend):
        def close(self):
            pass

        def serve(self, *arguments):
            runs.append(arguments)
            step_time = "200ms" if len(runs) in slow_runs else "10ms"
            return SimBackend(settings.replace(step_time=step_time)).serve(*arguments)

    monkeypatch.setattr(probe, "RealBackend", Stalling)
    settings = Settings(slo=slo, **QUEUE)
    return check_rate(RateCheck("real", settings, rate, SearchBudget(200, 1, 1, 0), back_off=0.15)), len(runs)


@pytest.mark.parametrize(("slow_runs", "advised", "runs"), [((), 8, 4), ((4,), 6.8, 5), ((4, 5, 6), 4.91, 7)])
def test_a_stall_in_the_last_run_lowers_the_advice_and_does_not_void_it(monkeypatch, slow_runs, advised, runs):
    check, made = checked(monkeypatch, 10, "p90_e2e<1s", slow_runs)
    assert (check["holds"], check["request_rate"], made) == (True, advised, runs)
    assert check["run"]["info"]["summary"]["slos"][0]["met"]


def test_an_engine_that_stays_slow_gets_no_advice(monkeypatch):
    check, made = checked(monkeypatch, 10, "p90_e2e<1s", range(4, 100))
    assert (check["holds"], made) == (False, 7)


def test_a_prediction_six_times_too_high_still_ends_in_a_rate_that_holds(monkeypatch):
    check, _ = checked(monkeypatch, 120, "p90_e2e<2s")
    assert check["holds"]
    assert 10 < check["request_rate"] < 20


def test_a_limit_that_no_rate_meets_is_given_up_after_eight_runs(monkeypatch):
    check, made = checked(monkeypatch, 10, "p90_e2e<40ms")
    assert (check["holds"], made) == (False, 8)
    assert "tightest limit" in check["reason"]
