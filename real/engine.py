"""The engine: the shared scheduler plans steps, and the runner computes them."""

from collections import deque
from collections.abc import Callable

from testbed.config.limits import GIB, resolve_limits
from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.policy.keys import TokenKeys
from testbed.policy.plan import Outcome, Plan
from testbed.policy.registry import Policies
from testbed.policy.request import Request
from testbed.policy.scheduler import Scheduler
from testbed.real.device import Device
from testbed.real.generation import FIXED_LENGTH, Generation
from testbed.real.models.loader import load_model, locate
from testbed.real.runner import Runner, Slice
from testbed.real.sampling import Sampler

_WARM_UP_PROMPTS = (1, 40, 300)


class Engine:
    def __init__(self, settings: Settings, attention_backend: str | None = None) -> None:
        """Loads the model. The attention back end follows the device unless one is named."""
        self._settings = settings
        self.warnings: list[str] = []
        chunk_by_default = Policies.of(settings).scheduler.default_chunked_prefill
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
            chunk_by_default=chunk_by_default,
            blocks_that_fit=self._blocks_that_fit,
            warnings=self.warnings,
        )
        pool_bytes = self.config.num_blocks * settings.block_size * self.model.kv_bytes_per_token
        if pool_bytes > (device.pool_bytes(1.0, 0) if device.is_gpu else device.memory_bytes):
            raise InputError(f"--num-blocks asks for {pool_bytes / GIB:,.1f} GiB, more than the device has. Lower it.")
        self._runner = Runner(self.model, self.config.num_blocks, self.config.block_size)
        self.reset()

    def reset(self) -> None:
        """Drops every request and empties the prefix cache."""
        self.scheduler = Scheduler(self.config, Policies.of(self._settings), physical=True)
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
        sampled = self._runner.run(self._batches.popleft(), self._sampler)
        eos_token_ids = self.model.config.eos_token_ids
        stopped = [generation.request for generation, token_id in sampled if generation.append(token_id, eos_token_ids)]
        end_ns = max(clock_ns(), now_ns + 1)
        finished = scheduler.complete(plan, Outcome(stopped), end_ns)
        for request in finished:
            del self._generations[request]
        return plan, end_ns, finished

    def warm_up(self) -> None:
        """Runs prefill and decode steps, so that compiling kernels is no part of any measurement."""
        for index, length in enumerate(_WARM_UP_PROMPTS):
            token_ids = [index] * min(length, self.config.max_model_len - 1)
            self.add(
                Generation(Request(index, len(token_ids), 3 + index, TokenKeys(token_ids)), token_ids, FIXED_LENGTH),
                0,
            )
        while self.scheduler.has_work:
            self.step(0, lambda: 0)
        self.reset()

    def _blocks_that_fit(self, budget: int, seqs: int) -> int:
        sizes = self.model.config
        # A generous guess at the widest layer's activations, and at the sampler's copies of the logits.
        activations = budget * (8 * sizes.hidden_size + 4 * sizes.intermediate_size) * 4 + seqs * sizes.vocab_size * 32
        pool_bytes = self._device.pool_bytes(self._settings.gpu_memory_utilization, activations)
        return pool_bytes // (self._settings.block_size * self.model.kv_bytes_per_token)
