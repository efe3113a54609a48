"""Input that would take minutes or gigabytes to fail is refused first, with its limit."""

from pathlib import Path

import pytest

from testbed import InputError, plan_fleet, simulate, tune_config
from testbed.studies.search.workers import workers

SLO = {"slo": "p99_e2e<1s"}
DEEP = '{"a": ' + "[" * 500 + "]" * 500 + "}"


@pytest.mark.parametrize(
    ("study", "settings", "message"),
    [
        (simulate, {"max_num_seqs": range(1, 101), "request_rate": range(1, 101), "repeats": 10_000}, "most 100,000"),
        (simulate, {"seed": range(10**30)}, "--seed has over 10,000 values"),
        (simulate, {"request_rate": range(1, 10**12)}, "--request-rate has over 10,000 values"),
        (simulate, {"request_rate": 1e300, "duration": "1s"}, "over 20,000,000 requests"),
        (simulate, {"request_rate": 1, "duration": ["1s", "300d"]}, "over 20,000,000 requests"),
        (simulate, {"speculative_config": DEEP}, "more than 100 levels"),
        (simulate, {"pool": DEEP}, "more than 100 levels"),
        (tune_config, SLO | {"num_prompts": 2_000_000}, "at most 1,333,333"),
        (tune_config, SLO | {"turns": 3, "think_time": "2d"}, "add up to 96.0 hours"),
        (plan_fleet, SLO | {"request_rate": 1, "turns": 3, "think_time": "2d"}, "add up to 96.0 hours"),
        (plan_fleet, SLO | {"request_rate": 1e12}, "at most 1,000,000"),
        (plan_fleet, SLO | {"request_rate": 1e5, "step_time": "10ms", "max_num_seqs": 1}, "4,096 replicas"),
        (plan_fleet, SLO | {"request_rate": 5, "max_num_seqs": range(1, 2000)}, "over 1,000 layouts"),
    ],
)
def test_an_oversized_study_is_refused(study, settings, message):
    with pytest.raises(InputError, match=message):
        study(**settings)
    assert not list(Path().glob("runs/*"))


def test_tune_claims_no_capacity_from_trials_that_end_before_the_later_turns(monkeypatch):
    monkeypatch.setattr("testbed.studies.search.bracket.MAX_RUN_REQUESTS", 200)
    monkeypatch.setattr("testbed.studies.tuning.tuner.workers", lambda *_: workers(1, None))
    load = {"turns": 2, "think_time": "1h", "input_len": 8, "output_len": 2, "num_prompts": 200}
    with pytest.raises(InputError, match="does not reach a steady state within 200 requests"):
        tune_config(**SLO, **load, step_time="10ms", max_num_seqs=1, out=None)


MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(30))


@pytest.mark.parametrize("flag", ["config", "gpu", "profile"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MERGES, "aliases expand"),
        (f"a: [&a {'x' * 5000}{', *a' * 100}]", "aliases expand"),
        ("a: 1\n" * 100_000, "longer than 262,144"),
        ("a: " + "[" * 101 + "]" * 101, "more than 100 levels"),
    ],
    ids=["merges", "long aliases", "long", "deep"],
)
def test_oversized_yaml_is_refused(flag, text, message):
    Path("file.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        simulate(**{flag: "file.yaml"})
