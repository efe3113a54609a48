"""The engine: the shared scheduler plans steps, and the runner computes them."""

import copy
import time
from collections import Counter, deque
from collections.abc import Callable

from testbed.config.limits import GIB, resolve_limits
from testbed.config.settings import Settings
from testbed.cost.learned_steps import LearnedSteps
from testbed.errors import InputError
from testbed.policy.context import PolicyContext
from testbed.policy.keys import TokenKeys
from testbed.policy.plan import Outcome, Plan
from testbed.policy.predictor import Predictor
from testbed.policy.registry import Choices, Policies
from testbed.policy.request import NO_LIMITS, Limits, Request
from testbed.policy.scheduler import Scheduler
from testbed.real.device import Device
from testbed.real.generation import FIXED_LENGTH, Generation
from testbed.real.models.loader import load_model, locate
from testbed.real.runner import Runner, Slice
from testbed.real.sampling import Sampler

_WARM_UP_PROMPTS = (1, 40, 300)


def choices_for_engine(settings: Settings) -> Choices:
    """Raises `InputError`."""
    choices = Choices.of(settings)
    for kind, choice in choices.items():
        if choice.is_oracle:
            raise InputError(
                f"--{kind} {choice.name} is an oracle: it reads the future, so only `testbed sim` runs it."
            )
    return choices


class Engine:
    def __init__(self, settings: Settings, attention_backend: str | None = None) -> None:
        """Loads the model. The attention back end follows the device unless one is named."""
        self._settings = settings
        self.warnings: list[str] = []
        self.choices = choices_for_engine(settings)
        self._device = device = Device.named(settings.device)
        self.folder = locate(settings.model)
        self.model = load_model(
            self.folder, dtype=settings.dtype, device=device.torch_device, attention_backend=attention_backend
        )
        self.hardware = device.describe() | {"dtype": str(self.model.dtype).removeprefix("torch.")}
        self.config = resolve_limits(
            settings,
            model_limit=self.model.config.max_position_embeddings,
            defaults=device.default_limits,
            chunk_by_default=self.choices.chunk_by_default,
            blocks_that_fit=self._blocks_that_fit,
            block_bytes=settings.block_size * self.model.kv_bytes_per_token,
            warnings=self.warnings,
        )
        pool_bytes = settings.replicas * self.config.num_blocks * settings.block_size * self.model.kv_bytes_per_token
        if pool_bytes > (device.pool_bytes(1.0, 0) if device.is_gpu else device.memory_bytes):
            raise InputError(f"--num-blocks asks for {pool_bytes / GIB:,.1f} GiB, more than the device has. Lower it.")
        self._runner = Runner(self.model, self.config.num_blocks, self.config.block_size)
        self._step_times = LearnedSteps()
        self.reset()

    def sibling(self) -> "Engine":
        """Another replica on this device. It shares the weights, and has its own KV pool and scheduler."""
        other = copy.copy(self)
        other._runner = Runner(self.model, self.config.num_blocks, self.config.block_size)
        other.reset()
        return other

    def context(self, seed: int, limits: Limits) -> PolicyContext:
        return PolicyContext(self.config, Predictor(self._step_times.step_ns), seed, limits)

    def reset(self, seed: int | None = None, limits: Limits = NO_LIMITS, policies: Policies | None = None) -> None:
        """Drops every request, empties the prefix cache, and starts the policies afresh."""
        seed = self._settings.seed if seed is None else seed
        self.tally: Counter[str] = Counter()
        policies = policies or self.choices.for_engine(self.context(seed, limits))
        self.scheduler = Scheduler(self.config, policies, physical=True, tally=self.tally)
        self._sampler = Sampler(self.model.device, self._settings.seed)
        self._generations: dict[Request, Generation] = {}
        # The slices of each plan in flight.
        self._batches: deque[list[Slice]] = deque()

    def add(self, generation: Generation, now_ns: int) -> bool:
        """Returns False if the request is rejected."""
        if not self.scheduler.add(generation.request, now_ns):
            return False
        generation.generator = self._sampler.generator_for(generation.params)
        self._generations[generation.request] = generation
        return True

    def abort(self, request: Request, now_ns: int) -> None:
        self.scheduler.abort(request, now_ns)
        del self._generations[request]

    def step(self, now_ns: int, clock_ns: Callable[[], int]) -> tuple[Plan, int, list[Request]]:
        """Takes one turn, while `scheduler.has_work`. Returns the plan it ran, when that ended, and who finished."""
        scheduler = self.scheduler
        while plan := scheduler.next_plan(now_ns):
            self._batches.append(
                [
                    Slice(
                        self._generations[c.request],
                        c.start,
                        c.start + c.tokens,
                        c.request.tables[0].block_ids,
                        c.samples,
                    )
                    for c in scheduler.batch(plan)
                ]
            )
        plan = scheduler.in_flight[0]
        self._runner.copy(plan.copies)
        began_ns = time.perf_counter_ns()
        sampled = self._runner.run(self._batches.popleft(), self._sampler)
        self._step_times.observe(plan, time.perf_counter_ns() - began_ns)
        eos_token_ids = self.model.config.eos_token_ids
        stopped = [generation.request for generation, token_id in sampled if generation.append(token_id, eos_token_ids)]
        end_ns = max(clock_ns(), now_ns + 1)
        finished = scheduler.complete(plan, Outcome(stopped), end_ns)
        for request in finished:
            del self._generations[request]
        return plan, end_ns, finished

    def warm_up(self) -> None:
        """Runs prefill and decode steps, so that compiling kernels is no part of any measurement.

        The second round gives the policies' predictor its first step times.
        """
        for _ in range(2):
            self._step_times = LearnedSteps()
            self.reset(policies=Policies())
            for index, length in enumerate(_WARM_UP_PROMPTS):
                token_ids = [index] * min(length, self.config.max_model_len - 1)
                request = Request(index, len(token_ids), 3 + index, TokenKeys(token_ids))
                self.add(Generation(request, token_ids, FIXED_LENGTH), 0)
                self.step(0, lambda: 0)
            while self.scheduler.has_work:
                self.step(0, lambda: 0)
        self.reset()

    def _blocks_that_fit(self, budget: int, seqs: int) -> int:
        sizes = self.model.config
        # A generous guess at the widest layer's activations, and at the sampler's copies of the logits.
        activations = budget * (8 * sizes.hidden_size + 4 * sizes.intermediate_size) * 4 + seqs * sizes.vocab_size * 32
        pool_bytes = self._device.pool_bytes(self._settings.gpu_memory_utilization, activations)
        return pool_bytes // (self._settings.replicas * self._settings.block_size * self.model.kv_bytes_per_token)
