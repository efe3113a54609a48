"""The engine's threads on a CPU: how many it takes, and how it gives way to other processes."""

import os
import subprocess
import sys
from contextlib import contextmanager

import loky
import pytest
import torch

from testbed import LLM, InputError, SamplingParams, benchmark, simulate
from testbed.config.settings import Settings
from testbed.real import openmp
from testbed.real.served import _apply_assignment
from testbed.real.worker import threads
from testbed.real.worker.contention import ThreadController, run_queue_waits_s
from testbed.real.worker.device import Device
from testbed.real.worker.threads import thread_budget, usable_cores, using_threads
from testbed.serving.server.engine.interface import DeviceAssignment
from testbed.studies.calibration.calibrate import calibrate

CPU = Device.named("cpu")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Affinity and run queues are Linux's")
on_two_cores = pytest.mark.skipif(usable_cores() < 2, reason="There is only one core")


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    yield
    torch.set_num_threads(before)


@contextmanager
def on_one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@on_linux
def test_the_default_follows_affinity():
    with using_threads(4), on_one_core():
        assert thread_budget(Settings(), CPU, 1) == 1


@pytest.mark.parametrize(("quota", "of_torch", "expected"), [(3, 16, 3), (16, 2, 2)])
def test_the_default_is_the_lesser_of_the_quota_and_torchs_own(monkeypatch, quota, of_torch, expected):
    monkeypatch.setattr(loky, "cpu_count", lambda: quota)
    with using_threads(of_torch):
        assert thread_budget(Settings(), CPU, 1) == expected


@on_two_cores
def test_a_limit_on_a_searchs_jobs_does_not_limit_threads_and_numbas_does(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert usable_cores() > 1
    assert os.environ["LOKY_MAX_CPU_COUNT"] == "1"
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    assert usable_cores() == 1


@pytest.mark.parametrize(
    ("settings", "device", "workers", "reason"),
    [
        ({"num_threads": 9}, CPU, 1, "allow this process 8"),
        ({"num_threads": 3}, CPU, 4, "one for each"),
        ({"num_threads": 2}, Device(torch.device("cuda", 0), "H100", 1), 1, "on the H100"),
        ({"num_threads": 2, "distributed_executor_backend": "ray"}, CPU, 2, "on Ray"),
    ],
)
def test_threads_that_the_engine_cannot_have_are_refused(eight_cores, settings, device, workers, reason):
    with pytest.raises(InputError, match=f"--num-threads.*{reason}"):
        thread_budget(Settings(**settings), device, workers)


def test_the_flag_is_refused_where_no_engine_of_ours_runs():
    url = "http://127.0.0.1:1"
    with pytest.raises(InputError, match=r"num.threads"):
        simulate(num_threads=1, out=None)
    with pytest.raises(InputError, match="--num-threads"):
        benchmark(url=url, num_threads=1, out=None)
    with pytest.raises(InputError, match="--num-threads"):
        calibrate(Settings(url=url, num_threads=1), [])


@pytest.mark.parametrize(("asked", "ranks", "expected"), [(None, 1, 2), (None, 2, 4), (4, 1, 1), (5, 2, 2)])
def test_replicas_share_the_threads_by_their_ranks(eight_cores, asked, ranks, expected):
    settings = Settings(device="cpu", num_threads=asked, tensor_parallel_size=ranks)
    own = _apply_assignment(settings, DeviceAssignment(replica=0, first_device=0, devices=4), [])
    assert thread_budget(own, CPU, ranks) == expected


@on_two_cores
def test_an_llm_computes_with_its_threads_and_leaves_the_callers_alone(tiny, monkeypatch):
    seen = set()
    with using_threads(2):
        llm = LLM(tiny, device="cpu", num_threads=1, num_blocks=40)
        logits = llm._engine.model.logits
        monkeypatch.setattr(llm._engine.model, "logits", lambda *a: seen.add(torch.get_num_threads()) or logits(*a))
        llm.generate([{"prompt_token_ids": [5] * 200}], SamplingParams(max_tokens=3), use_tqdm=False)
        assert (seen, llm._engine.hardware["threads"], torch.get_num_threads()) == ({1}, 1, 2)


@on_two_cores
def test_tokens_and_logprobs_are_the_same_to_the_bit_on_any_number_of_threads(tiny):
    prompts = [{"prompt_token_ids": list(range(5, 5 + length))} for length in (1, 7, 60, 150)]
    params = SamplingParams(seed=3, top_p=0.9, max_tokens=6, ignore_eos=True, logprobs=3)

    def answers(num_threads):
        llm = LLM(tiny, device="cpu", num_threads=num_threads, num_blocks=80, enable_prefix_caching=False)
        llm._engine.threads = ThreadController(num_threads, None)
        batches = [prompts, *([prompt] for prompt in prompts)]
        return [output.outputs[0] for batch in batches for output in llm.generate(batch, params, use_tqdm=False)]

    assert answers(1) == answers(2)


class Machine:
    """Cores, busy processes and a clock. A thread that has no core to itself waits for half of the time."""

    def __init__(self, cores):
        self.cores = cores
        self.busy = 0
        self.now_s = 0.0
        self.waited_s = 0.0
        self.controller = ThreadController(cores, lambda tokens: True, lambda: {"all": self.waited_s}, self.tick)

    def tick(self, seconds=0.001):
        self.now_s += seconds
        self.waited_s += seconds * max(0, torch.get_num_threads() + self.busy - self.cores) / 2
        return self.now_s

    def run(self, seconds):
        """Returns the threads of each step."""
        counts = []
        end_s = self.now_s + seconds
        with using_threads(1):
            while self.now_s < end_s:
                with self.controller.step():
                    counts.append(torch.get_num_threads())
                    self.tick(0.02)
        return counts


@pytest.mark.parametrize(("cores", "busy"), [(2, 1), (2, 4), (4, 1), (4, 2)])
def test_steps_take_the_free_cores_and_return_to_all(cores, busy):
    machine = Machine(cores)
    assert set(machine.run(1)) == {cores}
    machine.busy = busy
    machine.run(0.3)
    assert set(machine.run(3)) == {max(1, cores - busy)}
    machine.busy = 0
    machine.run(1.2)
    assert set(machine.run(1)) == {cores}


def test_long_steps_and_those_whose_results_could_change_keep_all_threads():
    controller = ThreadController(2, lambda tokens: tokens < 96)
    controller.num_threads = 1
    assert [controller.threads_for(tokens) for tokens in (1, 95, 96, 2048)] == [1, 1, 2, 2]


@on_linux
def test_a_thread_beside_a_busy_process_is_seen_to_wait():
    before_s = run_queue_waits_s()
    if not before_s:
        pytest.skip("This kernel keeps no statistics of its scheduler")
    own = str(os.getpid())
    with on_one_core(), subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy:
        try:
            assert any(run_queue_waits_s()[own] > before_s[own] + 0.01 for _ in range(20_000))
        finally:
            busy.kill()


@pytest.mark.parametrize(("of_user", "expected"), [({}, ["50000"]), ({"OMP_WAIT_POLICY": "active"}, [])])
def test_torch_is_imported_with_short_spins_unless_the_user_chose(monkeypatch, of_user, expected):
    seen = []
    monkeypatch.setattr(os, "environ", dict(of_user))
    monkeypatch.setattr(openmp.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(openmp.importlib, "import_module", lambda _: seen.append(os.environ.get("GOMP_SPINCOUNT")))
    openmp.import_torch_with_short_spins()
    assert (seen, os.environ) == (expected, of_user)
