"""The chooser, with candidates that are slow, wrong or raise, on a clock that only they move."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from testbed.errors import InputError
from testbed.kernels import choosing, timing


class Bench:
    def __init__(self):
        self.now_s = 0.0
        self.calls = 0

    def run(self, cost_s):
        self.calls += 1
        if isinstance(cost_s, Exception):
            raise cost_s
        self.now_s += cost_s

    def choose(self, sizes=1, wrong=(), **costs_s):
        return choosing.choose(
            "sums",
            {name: name for name in costs_s},
            is_right=lambda name: name not in wrong,
            workloads=lambda name: [partial(self.run, cost_s) for cost_s in costs_s[name]],
            device=torch.device("cpu"),
            sizes=sizes,
        )


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: bench.now_s))
    choosing.forget_choices()
    return bench


@pytest.mark.parametrize(
    ("new_s", "picked"), [([0.5, 1], "new"), ([0.99, 0.99], "old"), ([2, 2], "old"), ([0.1, 1.2], "old")]
)
def test_another_is_taken_only_if_clearly_faster_and_nowhere_slower(bench, new_s, picked):
    assert bench.choose(old=[1, 1], new=new_s) == picked


def test_the_fastest_that_works_is_taken_and_the_faults_are_told(bench):
    broken = [RuntimeError("No kernel.\nMore")]
    assert bench.choose(old=[4e-3], good=[2e-3], best=[1e-3], off=[1e-4], broken=broken, wrong=["off"]) == "best"
    (choice,) = choosing.choices_made()
    assert choice.describe() == "sums: best (4.00 times as fast as old)"
    assert choice.times_s["good"] == pytest.approx([2e-3])
    assert choice.notices() == [
        "For sums, off is passed over: it differs from the reference.",
        "For sums, broken is passed over: No kernel.",
    ]


def test_a_verdict_is_reused_for_the_same_sizes_while_its_winner_is_right(bench):
    assert bench.choose(old=[2], new=[1]) == "new"
    bench.calls = 0
    assert bench.choose(old=[1], new=[2]) == "new"
    assert bench.calls == 0
    assert bench.choose(sizes=2, old=[1], new=[2]) == "old"
    assert bench.choose(old=[2], new=[1], wrong=["new"]) == "old"


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_lack_of_memory_or_a_damaged_file_is_no_verdict(bench, error):
    assert bench.choose(old=[2], new=[error]) == "old"
    assert bench.choose(old=[2], new=[1]) == "new"
    (file,) = Path(".cache/choices").iterdir()
    file.write_text("[")
    assert bench.choose(old=[1], new=[2]) == "old"


def test_a_named_candidate_is_refused_with_the_reason():
    with pytest.raises(InputError, match="--kernel new cannot run sums here: it differs from the reference"):
        choosing.require("sums", "new", None, lambda _: False, "--kernel new")
