"""Replays recorded vLLM scheduling cases through the production scheduler."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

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
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.plugins.registry import Policies
from testbed.policy.preemption.lowest_priority import LowestPriority
from testbed.policy.request import Request
from testbed.policy.schedulers.priority import Priority

Step = dict[str, Any]


class _Config(BaseModel):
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


class _Request(BaseModel):
    id: str
    arrival_step: NonNegativeInt
    priority: int = 0
    cache_salt: str | None = None
    prompt: list[tuple[int, PositiveInt]] = Field(min_length=1)
    output: tuple[int, PositiveInt]


class RecordedCase(BaseModel):
    """One line of a case file. `steps` are vLLM's decisions, if they were recorded."""

    name: str
    config: _Config
    requests: list[_Request]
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
    case: RecordedCase
    steps: list[Step]

    @property
    def first_difference(self) -> int | None:
        """The first step that is not as recorded. The order within a batch counts."""
        if self.case.steps is None:
            return None
        for index, (ours, recorded) in enumerate(zip(self.steps, self.case.steps, strict=False)):
            if ours != recorded or list(ours["scheduled"]) != list(recorded["scheduled"]):
                return index
        return None if len(self.steps) == len(self.case.steps) else min(len(self.steps), len(self.case.steps))


def read_cases(path: Path) -> list[RecordedCase]:
    """Reads JSON Lines, gzipped or not. Raises `InputError` with the line of any fault."""
    text = as_text(read_bytes(path, "")[0], path, "")
    cases = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                cases.append(RecordedCase.model_validate_json(line))
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "not a scheduling case"
            raise InputError(f"{path}, line {number}: {where}: {fault['msg']}") from error
    if not cases:
        raise InputError(f"{path}: it holds no cases. Each line should be one JSON object.")
    return cases


def replay(case: RecordedCase, policies: Policies | None = None) -> Verdict:
    """Runs a case to its end, under the policy that it names unless others are given."""
    named = Policies(Priority(), LowestPriority()) if case.config.policy == "priority" else Policies()
    return Verdict(case, list(_steps(case, policies or named)))


def _steps(case: RecordedCase, policies: Policies) -> Iterator[Step]:
    config = EngineConfig(**case.config.model_dump(exclude={"policy"}))
    scheduler = Scheduler(config, policies, physical=True)
    specs = case.requests
    tokens = [[first + i for first, count in spec.prompt for i in range(count)] for spec in specs]
    prompt_lengths = [len(prompt) for prompt in tokens]
    # A key never covers a token that has not come in, so the whole output can be there from the start.
    for sequence, spec in zip(tokens, specs, strict=True):
        sequence += range(spec.output[0], spec.output[0] + min(spec.output[1], config.max_model_len))
    unborn = sorted(range(len(specs)), key=lambda index: (specs[index].arrival_step, index), reverse=True)
    previous: SchedulerOutput | None = None
    turn = 0
    while unborn or scheduler.has_work:
        while unborn and specs[unborn[-1]].arrival_step <= turn:
            index = unborn.pop()
            spec = specs[index]
            keys = TokenKeys(tokens[index], spec.cache_salt)
            scheduler.add(Request(index, prompt_lengths[index], spec.output[1], keys, spec.priority), turn)
        plan = scheduler.schedule(turn)
        scheduled = {specs[chunk.request.id].id: chunk.tokens for chunk in scheduler.batch(plan)}
        due, previous = (previous, plan) if config.async_scheduling else (plan, None)
        finished = scheduler.update_from_output(due, ModelRunnerOutput(), turn) if due and due.tokens else []
        yield {
            "scheduled": scheduled,
            "preempted": [specs[request.id].id for request in plan.preempted],
            "cached": {specs[chunk.request.id].id: chunk.start for chunk in plan.admitted},
            "finished": [specs[request.id].id for request in finished],
            "free_blocks": scheduler.pool.free,
        }
        turn += 1
