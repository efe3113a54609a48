"""Replays recorded vLLM scheduling cases through the production scheduler."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from testbed.config.engine import EngineConfig
from testbed.config.tables import as_text, read_bytes
from testbed.errors import InputError
from testbed.json_types import Json
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.plugins.registry import Policies
from testbed.policy.preemption.lowest_priority import LowestPriority
from testbed.policy.request import Request
from testbed.policy.schedulers.priority import Priority

# One step's decisions, as a case file has them.
Step = Json


class _RecordedConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    max_num_batched_tokens: PositiveInt
    max_num_seqs: PositiveInt
    long_prefill_token_threshold: NonNegativeInt
    block_size: PositiveInt
    num_blocks: PositiveInt
    max_model_len: PositiveInt
    enable_prefix_caching: bool
    enable_chunked_prefill: bool
    policy: Literal["fcfs", "priority"]
    async_scheduling: bool = False


class _RecordedRequest(BaseModel):
    id: str
    arrival_step: NonNegativeInt
    priority: int = 0
    cache_salt: str | None = None
    # Each pair is a first token id and a count of consecutive ids.
    prompt: list[tuple[int, PositiveInt]] = Field(min_length=1)
    output: tuple[int, PositiveInt]


class RecordedCase(BaseModel):
    """One line of a case file. `steps` are vLLM's decisions, if they were recorded."""

    name: str
    config: _RecordedConfig
    requests: list[_RecordedRequest]
    steps: list[Step] | None = None

    @model_validator(mode="after")
    def _every_request_can_end(self) -> Self:
        config = self.config
        if config.num_blocks * config.block_size < config.max_model_len:
            raise ValueError("the pool must hold max_model_len tokens")
        if not config.enable_chunked_prefill and config.max_num_batched_tokens < config.max_model_len:
            raise ValueError("without chunked prefill the budget must hold max_model_len tokens")
        if any(sum(count for _, count in request.prompt) >= config.max_model_len for request in self.requests):
            raise ValueError("every prompt must be shorter than max_model_len")
        return self


@dataclass(frozen=True)
class Verdict:
    """A case, and the steps that our scheduler took on it."""

    case: RecordedCase
    steps: list[Step]

    @property
    def first_difference(self) -> int | None:
        """The first step that is not as recorded. The order within a batch counts."""
        recorded_steps = self.case.steps
        if recorded_steps is None:
            return None
        for index, (step, recorded) in enumerate(zip(self.steps, recorded_steps, strict=False)):
            if step != recorded or list(step["scheduled"]) != list(recorded["scheduled"]):
                return index
        if len(self.steps) == len(recorded_steps):
            return None
        return min(len(self.steps), len(recorded_steps))


def read_cases(path: Path) -> list[RecordedCase]:
    """Reads JSON Lines, gzipped or not. Raises `InputError` with the line of any error."""
    text = as_text(read_bytes(path, "")[0], path, "")
    cases = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            cases.append(RecordedCase.model_validate_json(line))
        except ValidationError as error:
            detail = error.errors()[0]
            where = ".".join(map(str, detail["loc"])) or "not a scheduling case"
            raise InputError(f"{path}, line {number}: {where}: {detail['msg']}") from error
    if not cases:
        raise InputError(f"{path}: it holds no cases. Each line should be one JSON object.")
    return cases


def replay(case: RecordedCase, policies: Policies | None = None) -> Verdict:
    """Runs a case to its end, under the policy that it names unless others are given."""
    named = Policies(Priority(), LowestPriority()) if case.config.policy == "priority" else Policies()
    return Verdict(case, list(_steps(case, policies or named)))


def _steps(case: RecordedCase, policies: Policies) -> Iterator[Step]:
    """Yields each step's decisions, in the form in which vLLM's are recorded."""
    config = EngineConfig(**case.config.model_dump(exclude={"policy"}))
    scheduler = Scheduler(config, policies, physical=True)
    recorded = case.requests
    arrivals = deque(sorted(range(len(recorded)), key=lambda index: recorded[index].arrival_step))
    in_flight: SchedulerOutput | None = None
    step = 0
    while arrivals or scheduler.has_work:
        while arrivals and recorded[arrivals[0]].arrival_step <= step:
            index = arrivals.popleft()
            scheduler.add(_new_request(index, recorded[index], config.max_model_len), step)
        plan = scheduler.schedule(step)
        scheduled = {recorded[chunk.request.id].id: chunk.tokens for chunk in scheduler.batch(plan)}
        executed: SchedulerOutput | None = plan
        if config.async_scheduling:
            # A step's output comes in once the next one has been scheduled.
            executed = in_flight
            in_flight = plan
        finished: Sequence[Request] = ()
        if executed and executed.tokens:
            finished = scheduler.update_from_output(executed, ModelRunnerOutput(), step)
        yield {
            "scheduled": scheduled,
            "preempted": [recorded[request.id].id for request in plan.preempted],
            "cached": {recorded[chunk.request.id].id: chunk.start for chunk in plan.admitted},
            "finished": [recorded[request.id].id for request in finished],
            "free_blocks": scheduler.pool.free,
        }
        step += 1


def _new_request(index: int, recorded: _RecordedRequest, max_model_len: int) -> Request:
    prompt: list[int] = []
    for first_token, count in recorded.prompt:
        prompt += range(first_token, first_token + count)
    first_token, output_len = recorded.output
    # A key never covers a token that has not come in, so the whole output can be there from the start.
    tokens = [*prompt, *range(first_token, first_token + min(output_len, max_model_len))]
    return Request(index, len(prompt), output_len, TokenKeys(tokens, recorded.cache_salt), recorded.priority)
