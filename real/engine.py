"""The engine: the shared scheduler plans steps, and the runner computes them."""

import gc
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch

from testbed.config.pools import Role, check_layout
from testbed.config.settings import Settings
from testbed.cost.learned_steps import LearnedSteps
from testbed.cost.work import Work
from testbed.kernels.choosing import choices_made, forget_choices
from testbed.policy.context import PolicyContext
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.dispatch import seed_for
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.plugins.registry import Policies, PolicySpecs
from testbed.policy.predictor import Predictor
from testbed.policy.request import NO_LIMITS, FinishReason, Limits, Request
from testbed.real.bench.tracing import Tracer
from testbed.real.connectors.scheduler import KVConnectorScheduler, transfer_bytes
from testbed.real.output_processor import FIXED_LENGTH, OutputProcessor, RequestState
from testbed.real.runner.model_runner import PendingStep
from testbed.real.setup import EngineSetup
from testbed.real.worker.contention import controller_for
from testbed.real.worker.threads import using_threads

_WARM_UP_PROMPTS = (1, 40, 300)
# A GPU's short steps wait for the host, and so say nothing of what a token costs.
_LONG_WARM_UP_PROMPTS = (1000, 2000, 6000)
_NONE_STOPPED = ModelRunnerOutput()


class EngineStep(NamedTuple):
    """A step that has ended."""

    plan: SchedulerOutput
    end_ns: int
    finished: list[Request]


class Engine:
    """One replica: a scheduler, a model runner, and the state of their requests. vLLM's `EngineCore` does this job."""

    def __init__(
        self, settings: Settings, role: Role = "combined", replica: int = 0, ignores_eos: bool = False
    ) -> None:
        """Loads the model. Raises `InputError`.

        If every request `ignores_eos`, the tokenizer is not loaded, which would take a second and 100 MB.
        """
        self._seed = settings.seed
        self._model_name = settings.model
        self._policy_seed = seed_for(settings.seed, replica)
        self.policy_specs = PolicySpecs.without_oracles(settings)
        self._tracer = Tracer(settings.torch_profile)
        check_layout(settings)
        has_connector = role != "combined" or settings.kv_tier != "none" or settings.migration != "none"
        forget_choices()
        reserved_bytes = partial(transfer_bytes, settings, role)
        setup = EngineSetup(settings, self.policy_specs.chunk_by_default, has_connector, ignores_eos, reserved_bytes)
        self._setup = setup
        self.model = setup.model
        self.folder = setup.folder
        self.config = setup.config
        self.hardware = setup.hardware
        self.worker_group = setup.worker_group
        self.close = setup.close
        self.threads = controller_for(setup.model, settings, setup.num_threads)
        self.runner = setup.new_runner()
        self._speculator = setup.new_speculator()
        self.connector = KVConnectorScheduler(settings, role, setup) if has_connector else None
        copies_kv = settings.kv_tier != "none" or self.config.swap_blocks > 0
        # On a GPU a copy also waits for the steps in flight, so the host cannot tell its own time.
        self._times_kv_copies = copies_kv and not self.runner.runs_ahead
        self.warnings = setup.warnings + self._tracer.warnings
        self._report_choices(prints=replica == 0)
        self._output_processor = OutputProcessor(self.model.config.vocab_size, self.model.config.eos_token_ids)
        self.step_times = LearnedSteps()
        self.reset()

    def _report_choices(self, prints: bool) -> None:
        """Notes which kernels and graphs the trials at start-up picked, and warns of those that failed."""
        choices = choices_made()
        if not choices:
            return
        self.hardware["kernels"] = [choice.describe() for choice in choices]
        for choice in choices:
            self.warnings += choice.notices()
            if prints:
                print(f"For {choice.describe()}", file=sys.stderr, flush=True)

    def describe(self) -> dict[str, Any]:
        """Returns what a stored run records about the engine."""
        model = self.model
        work = Work.of_checkpoint(
            str(self.folder or self._model_name),
            model.dtype.itemsize,
            self.hardware["device"],
            model.quantization,
            model.kv_dtype.itemsize,
        )
        stored = model.config.quant_config
        if stored and stored.is_widened:
            # It would count the bytes of the checkpoint's format.
            work = None
        return {
            "hardware": self.hardware,
            "kv_bytes_per_token": model.kv_bytes_per_token,
            "drafts": self._setup.describe_drafts(),
            "work": asdict(work) if work and not self.worker_group else None,
        }

    def context(self, seed: int, limits: Limits) -> PolicyContext:
        """Returns what this engine's policies are built with."""
        predictor = Predictor(self.step_times.step_ns, self.config.kv_groups.window, self.step_times.overrun)
        return PolicyContext(self.config, predictor, seed, limits)

    def reset(self, seed: int | None = None, limits: Limits = NO_LIMITS, policies: Policies | None = None) -> None:
        """Drops every request, empties the prefix cache, and starts the policies afresh.

        Giving `policies` makes it a trial run, such as a warm-up, which no KV connector sees.
        """
        self.tally: Counter[str] = Counter()
        tier = None
        if policies is None:
            tier = self.connector
            policy_seed = self._policy_seed if seed is None else seed
            policies = self.policy_specs.for_engine(self.context(policy_seed, limits))
        self.scheduler = Scheduler(self.config, policies, physical=True, tier=tier, tally=self.tally)
        if self.connector:
            self.connector.start(self.scheduler, self.runner.executor, self.tally)
        self.runner.reset(self._seed)
        self._states: dict[Request, RequestState] = {}
        # Further answers to a request's prompt, which wait until that is computed.
        self._forks: dict[Request, Sequence[RequestState]] = {}
        # Each step that has been started, with the requests that have ended since it was planned.
        self._in_flight: deque[tuple[PendingStep, set[RequestState]]] = deque()

    def add(self, state: RequestState, now_ns: int, forks: Sequence[RequestState] = ()) -> bool:
        """Queues a request. Returns False if it is rejected, and then its forks are dropped."""
        if not self.scheduler.add(state.request, now_ns):
            return False
        self._states[state.request] = state
        if forks:
            self._forks[state.request] = forks
        return True

    def abort(self, request: Request, now_ns: int) -> None:
        """Ends a request, and the forks that still wait for it. Such a fork cannot be aborted by itself."""
        for fork in self._forks.pop(request, ()):
            fork.request.finish_reason = FinishReason.ABORT
            fork.request.finish_ns = now_ns
        self.scheduler.abort(request, now_ns)
        self._remove(request)

    def free_held_blocks(self, request: Request) -> None:
        """Frees the blocks of a request that has ended and `keeps_blocks`."""
        if self.connector:
            self.connector.forget(request)
        if request in self.scheduler.transfers.held:
            self.scheduler.free_held_blocks(request)

    def step(self, now_ns: int, clock_ns: Callable[[], int]) -> EngineStep:
        """Starts what can be started, and finishes the oldest step in flight. Call it while `scheduler.has_work`.

        Under async scheduling the next step is started before this one is waited for. The plan has no tokens if all
        that wait need blocks that ended requests keep, or if nothing may run before `scheduler.next_wakeup_ns`. Call
        it at that time too, even without work.
        """
        with self.threads.step():
            return self._step(now_ns, clock_ns)

    def _step(self, now_ns: int, clock_ns: Callable[[], int]) -> EngineStep:
        scheduler = self.scheduler
        span = self._tracer.span
        began_ns = time.perf_counter_ns()
        with span("schedule and start"):
            while plan := scheduler.next_plan(now_ns):
                self._start(plan)
        if not self._in_flight:
            self._take_kv_copies_ns()
            return EngineStep(SchedulerOutput(scheduler.step), now_ns, [])
        plan = scheduler.in_flight[0]
        (states, sampling_metadata, wait), ended = self._in_flight.popleft()
        with span("wait for the step"), using_threads(self.threads.threads_for(plan.tokens)):
            sampled = wait()
            self.runner.executor.check()
        with span("complete"):
            stopped = self._output_processor.process_outputs(states, sampling_metadata.settings, sampled, ended)
            output = ModelRunnerOutput(stopped) if stopped else _NONE_STOPPED
            if self._speculator:
                output = self._speculator.verify(plan, self.runner, self._output_processor, stopped, self.tally)
            self.step_times.observe(plan, time.perf_counter_ns() - began_ns)
            end_ns = max(clock_ns(), now_ns + 1)
            if self._times_kv_copies and scheduler.events:
                scheduler.events.copied_kv(plan.step, end_ns - 1, self._take_kv_copies_ns())
            finished = scheduler.update_from_output(plan, output, end_ns)
            for request in finished:
                self._remove(request)
        if not scheduler.has_work:
            self._take_kv_copies_ns()
        return EngineStep(plan, end_ns, finished)

    def _take_kv_copies_ns(self) -> int:
        """Returns the time of the copies of KV since the last call. Those of an idle engine belong to no step."""
        return self.runner.executor.kv_copies.take_ns()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Prepares the process for a run of steps, and records any trace of them."""
        # Inference mode is entered once for them all, unless there is a user's policy, which may want gradients.
        grad_mode: AbstractContextManager[Any] = nullcontext()
        if self.policy_specs.are_built_in:
            grad_mode = torch.inference_mode()
        # A full garbage collection over torch's objects would stall a step for 100 ms.
        gc.freeze()
        try:
            with self._tracer.recording(), grad_mode, using_threads(self.threads.max_threads):
                yield
        finally:
            gc.unfreeze()

    def warm_up(self) -> None:
        """Runs prefill and decode steps, so that compiling kernels is no part of any measurement.

        The second round gives the policies' predictor its first step times.
        """
        lengths = list(_WARM_UP_PROMPTS)
        if self.model.device.type == "cuda":
            lengths += _LONG_WARM_UP_PROMPTS
        for _ in range(2):
            self.step_times = LearnedSteps()
            self.reset(policies=Policies())
            for index, length in enumerate(lengths):
                token_ids = [index] * min(length, self.config.max_prompt_tokens)
                request = Request(index, len(token_ids), 3 + index, TokenKeys(token_ids))
                self.add(RequestState(request, token_ids, FIXED_LENGTH), 0)
                self.step(0, lambda: 0)
            while self.scheduler.has_work:
                self.step(0, lambda: 0)
        self.reset()

    def page_in(self, lengths: Iterable[int]) -> None:
        """Touches the KV memory that requests of these whole lengths will use. Call it straight after `reset`.

        A CPU's pool gets a page when that is first written, which an engine that has run for a while no longer pays.
        """
        if self.model.device.type != "cpu":
            return
        config = self.config
        blocks_by_request = sorted(-(-(length + config.draft_tokens) // config.block_size) for length in lengths)
        # Blocks are handed out from the first on, and without a prefix cache those just released come before them.
        if not config.enable_prefix_caching:
            blocks_by_request = blocks_by_request[-config.max_num_seqs :]
        num_blocks = sum(blocks_by_request)
        self.runner.executor.page_in(num_blocks)
        if self._speculator:
            self._speculator.page_in(num_blocks)

    def sleep(self) -> None:
        """Frees the KV pool, and moves a GPU's weights to the host. Nothing but `wake_up` may follow."""
        self.reset()
        del self.runner, self._speculator
        if self.connector:
            self.connector.stop()
        self._setup.offload_weights()

    def wake_up(self) -> None:
        """Undoes `sleep`. Raises `InputError` if the memory has been taken meanwhile."""
        runner = self._setup.new_runner()
        self._speculator = self._setup.new_speculator()
        # Only now, so that a failure above leaves no pool allocated.
        self.runner = runner
        self.reset()

    def _start(self, plan: SchedulerOutput) -> None:
        draft_ids = None
        if self._speculator:
            draft_ids = self._speculator.draft(plan, self._states, self.runner.takes_device_drafts)
        incoming_kv = self.connector.take_incoming(plan) if self.connector else ()
        pending = self.runner.start(plan, self._states, self.scheduler.running, incoming_kv, draft_ids)
        if self._speculator:
            pending = self._speculator.queue_verification(pending, self.runner)
        self._in_flight.append((pending, set()))
        if self._forks:
            self._add_forks(plan)

    def _add_forks(self, plan: SchedulerOutput) -> None:
        """Queues the forks of each request whose prompt this plan completes."""
        for chunk in plan.chunks:
            if not chunk.samples:
                continue
            parent = chunk.request
            for fork in self._forks.pop(parent, ()):
                fork.request.fork_of = parent
                self.add(fork, parent.arrival_ns)

    def _remove(self, request: Request) -> None:
        """Drops a request's state. The scheduler must have ended it, since only then is `pending` up to date."""
        state = self._states.pop(request)
        if request.pending:
            for _, ended in self._in_flight:
                ended.add(state)
        self.runner.remove_request(request)
        if self.connector and request not in self.scheduler.transfers.held:
            self.connector.forget(request)
