"""What is measured and compared takes turns, so that a machine's drift is not taken for a difference."""

import weakref

import pytest

from testbed import tune_config
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.search import probe
from tests.helpers import run_cli


@pytest.fixture
def served(monkeypatch):
    """Puts the simulator in the real engine's place, and lists each run's `max_num_seqs` and seed."""
    runs, engines = [], weakref.WeakSet()

    class Engine:
        name = "real"

        def __init__(self, settings):
            assert not engines or settings.slo, "A grid holds two engines in memory."
            engines.add(self)
            self.inner = SimBackend(settings.replace(step_time="10ms"))

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def close(self):
            pass

        def serve(self, client, seed, progress):
            runs.append((self.limits["max_num_seqs"], seed))
            return self.inner.serve(client, seed, progress)

    monkeypatch.setattr(probe, "RealBackend", Engine)
    return runs


def test_a_grid_runs_one_repeat_of_everything_before_the_next(served, capsys):
    flags = ["--model", "Llama-3.1-8B", "--max-num-seqs", "1,2", "--request-rate", "5,9", "--num-prompts", 9]
    out = run_cli(capsys, "real", *flags, "--repeats", 2).out
    assert served == [(seqs, seed) for seed in (0, 1) for seqs in (1, 2) for _ in range(2)]
    means = out[out.index("Means of 2 seeds") : out.index("Paired differences")]
    assert [line.split()[:2] for line in means.splitlines() if "±" in line] == [
        [seqs, rate] for seqs in "12" for rate in ("5.00", "9.00")
    ]


def test_the_winner_and_the_defaults_are_confirmed_in_turns(served):
    load = {"model": "Llama-3.1-8B", "input_len": 8, "output_len": 2, "slo": "p50_e2e<100ms", "num_prompts": 30}
    tune_config(**load, backend="real", max_num_seqs=[1, 2], max_num_batched_tokens=512, out=None)
    confirming = list(dict.fromkeys(run for run in served if run[1] in (1, 2, 3)))
    assert confirming == [(seqs, seed) for seed in (1, 2, 3) for seqs in (2, 512)]
