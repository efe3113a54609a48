"""The engine: the shared scheduler plans steps, and the runner computes them."""

import gc
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import torch

from testbed.config.pools import Role, check_layout
from testbed.config.settings import Settings
from testbed.cost.learned_steps import LearnedSteps
from testbed.cost.work import Work
from testbed.policy.context import PolicyContext
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.dispatch import seed_for
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.plugins.registry import Policies, PolicySpecs
from testbed.policy.predictor import Predictor
from testbed.policy.request import NO_LIMITS, FinishReason, Limits, Request
from testbed.real.bench.tracing import Tracer
from testbed.real.connectors.scheduler import KVConnectorScheduler
from testbed.real.output_processor import FIXED_LENGTH, OutputProcessor, RequestState
from testbed.real.runner.model_runner import PendingStep
from testbed.real.setup import Setup

_WARM_UP_PROMPTS = (1, 40, 300)
# A GPU's short steps wait for the host, and so say nothing of what a token costs.
_LONG_WARM_UP_PROMPTS = (1000, 2000, 6000)
_NOBODY_STOPPED = ModelRunnerOutput()


class Engine:
    def __init__(
        self, settings: Settings, role: Role = "combined", replica: int = 0, ignores_eos: bool = False
    ) -> None:
        """Loads the model. Raises `InputError`.

        If every request `ignores_eos`, the tokenizer is not loaded, which would take a second and 100 MB.
        """
        self._seed, self._name = settings.seed, settings.model
        self._policy_seed = seed_for(settings.seed, replica)
        self.choices = PolicySpecs.without_oracles(settings)
        self._tracer = Tracer(settings.torch_profile)
        check_layout(settings)
        exchanges_kv = role != "combined" or settings.kv_tier != "none"
        self._setup = setup = Setup(settings, self.choices.chunk_by_default, exchanges_kv, ignores_eos)
        self.model, self.folder, self.config, self.close = setup.model, setup.folder, setup.config, setup.close
        self.runner, self._speculator = setup.new_runner(), setup.new_speculator()
        self.exchange = KVConnectorScheduler(settings, role, setup) if exchanges_kv else None
        self.hardware, self.warnings = setup.hardware, setup.warnings + self._tracer.warnings
        self.worker_group = setup.worker_group
        self._ledger = OutputProcessor(self.model.config.vocab_size, self.model.config.eos_token_ids)
        self.step_times = LearnedSteps()
        self.reset()

    def facts(self) -> dict[str, Any]:
        """What a stored run says of it."""
        model = self.model
        work = Work.of_checkpoint(
            str(self.folder or self._name),
            model.dtype.itemsize,
            self.hardware["device"],
            model.quantization,
            model.kv_dtype.itemsize,
        )
        facts = {"hardware": self.hardware, "kv_bytes_per_token": self.model.kv_bytes_per_token}
        return facts | {
            "drafts": self._setup.draft_facts,
            "work": asdict(work) if work and not self.worker_group else None,
        }

    def context(self, seed: int, limits: Limits) -> PolicyContext:
        predictor = Predictor(self.step_times.step_ns, self.config.kv_groups.window, self.step_times.overrun)
        return PolicyContext(self.config, predictor, seed, limits)

    def reset(self, seed: int | None = None, limits: Limits = NO_LIMITS, policies: Policies | None = None) -> None:
        """Drops every request, empties the prefix cache, and starts the policies afresh.

        With `policies` of the caller's own it is for a trial, which no connector sees.
        """
        self.tally: Counter[str] = Counter()
        tier = None if policies else self.exchange
        policies = policies or self.choices.for_engine(
            self.context(self._policy_seed if seed is None else seed, limits)
        )
        self.scheduler = Scheduler(self.config, policies, physical=True, tier=tier, tally=self.tally)
        if self.exchange:
            self.exchange.start(self.scheduler, self.runner.executor, self.tally)
        self.runner.reset(self._seed)
        self._generations: dict[Request, RequestState] = {}
        # Further answers to a request's prompt, which wait until that is computed.
        self._forks: dict[Request, Sequence[RequestState]] = {}
        # Each with the requests that have ended since it was planned.
        self._in_flight: deque[tuple[PendingStep, set[RequestState]]] = deque()

    def add(self, generation: RequestState, now_ns: int, forks: Sequence[RequestState] = ()) -> bool:
        """Returns False if the request is rejected, and then its forks are dropped."""
        if not self.scheduler.add(generation.request, now_ns):
            return False
        self._generations[generation.request] = generation
        if forks:
            self._forks[generation.request] = forks
        return True

    def abort(self, request: Request, now_ns: int) -> None:
        """Forks that still wait for it end with it. One of those cannot be aborted by itself."""
        for fork in self._forks.pop(request, ()):
            fork.request.finish_reason, fork.request.finish_ns = FinishReason.ABORT, now_ns
        self.scheduler.abort(request, now_ns)
        self._forget(request)

    def free_held_blocks(self, request: Request) -> None:
        """Of one that has ended and `keeps_blocks`."""
        if self.exchange:
            self.exchange.forget(request)
        if request in self.scheduler.held:
            self.scheduler.free_held_blocks(request)

    def step(self, now_ns: int, clock_ns: Callable[[], int]) -> tuple[SchedulerOutput, int, list[Request]]:
        """Takes one turn, while `scheduler.has_work`. Returns the plan that ended, when, and who finished.

        Under async scheduling the next step is started before this one is waited for. The plan has no tokens if all
        that wait need blocks that ended requests keep.
        """
        scheduler, span, began_ns = self.scheduler, self._tracer.span, time.perf_counter_ns()
        with span("schedule and start"):
            while plan := scheduler.next_plan(now_ns):
                if self._speculator:
                    self._speculator.draft(plan, self._generations)
                arrivals = self.exchange.take_arrivals() if self.exchange else ()
                started = self.runner.start(plan, self._generations, scheduler.running, arrivals)
                self._in_flight.append((started, set()))
                for chunk in plan.chunks if self._forks else ():
                    if chunk.samples:
                        self._add_forks(chunk.request)
        if not self._in_flight:
            return SchedulerOutput(scheduler.step), now_ns, []
        plan, ((generations, draws, wait), ended) = scheduler.in_flight[0], self._in_flight.popleft()
        with span("wait for the step"):
            sampled = wait()
            self.runner.executor.check()
        with span("complete"):
            stopped = self._ledger.enter(generations, draws.settings, sampled, ended)
            outcome = ModelRunnerOutput(stopped) if stopped else _NOBODY_STOPPED
            if self._speculator:
                outcome = self._speculator.verify(plan, self.runner, self._ledger, stopped, self.tally)
            self.step_times.observe(plan, time.perf_counter_ns() - began_ns)
            end_ns = max(clock_ns(), now_ns + 1)
            finished = scheduler.update_from_output(plan, outcome, end_ns)
            for request in finished:
                self._forget(request)
        return plan, end_ns, finished

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Goes around a run of steps. A full garbage collection over torch's objects would stall one for 100 ms.

        Inference mode is entered once for them all, unless there is a user's policy, which may want gradients.
        """
        gc.freeze()
        try:
            with self._tracer.recording(), torch.inference_mode() if self.choices.are_built_in else nullcontext():
                yield
        finally:
            gc.unfreeze()

    def warm_up(self) -> None:
        """Runs prefill and decode steps, so that compiling kernels is no part of any measurement.

        The second round gives the policies' predictor its first step times.
        """
        lengths = _WARM_UP_PROMPTS + _LONG_WARM_UP_PROMPTS * (self.model.device.type == "cuda")
        for _ in range(2):
            self.step_times = LearnedSteps()
            self.reset(policies=Policies())
            for index, length in enumerate(lengths):
                token_ids = [index] * min(length, self.config.max_model_len - 1)
                request = Request(index, len(token_ids), 3 + index, TokenKeys(token_ids))
                self.add(RequestState(request, token_ids, FIXED_LENGTH), 0)
                self.step(0, lambda: 0)
            while self.scheduler.has_work:
                self.step(0, lambda: 0)
        self.reset()

    def page_in(self, lengths: Iterable[int]) -> None:
        """Comes straight after `reset`, and before requests of these whole lengths are timed.

        A CPU's pool gets a page when that is first written, which an engine that has run for a while no longer pays.
        """
        if self.model.device.type != "cpu":
            return
        config = self.config
        needs = sorted(-(-(length + config.draft_tokens) // config.block_size) for length in lengths)
        # Blocks are handed out from the first on, and without a prefix cache those just released come before them.
        blocks = sum(needs if config.enable_prefix_caching else needs[-config.max_num_seqs :])
        self.runner.executor.page_in(blocks)
        if self._speculator:
            self._speculator.page_in(blocks)

    def sleep(self) -> None:
        """Gives up the KV pool, and a GPU's weights go to the host. Nothing but `wake_up` may follow."""
        self.reset()
        del self.runner, self._speculator
        if self.exchange:
            self.exchange.stop()
        self._setup.vacate_devices()

    def wake_up(self) -> None:
        """Raises `InputError` if the memory has been taken meanwhile."""
        self.runner, self._speculator = self._setup.new_runner(), self._setup.new_speculator()
        self.reset()

    def _add_forks(self, parent: Request) -> None:
        for fork in self._forks.pop(parent, ()):
            fork.request.fork_of = parent
            self.add(fork, parent.arrival_ns)

    def _forget(self, request: Request) -> None:
        """The scheduler must have ended it, since only then is `pending` up to date."""
        generation = self._generations.pop(request)
        for _, ended in self._in_flight if request.pending else ():
            ended.add(generation)
        self.runner.remove_request(request)
        if self.exchange and request not in self.scheduler.held:
            self.exchange.forget(request)
