"""What a result of `vllm bench serve` says about the load that it sent."""

import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator, model_validator

from testbed.config.units import NS_PER_S
from testbed.workload.workload import Column

# Words in the names of the benchmark's back ends that do not turn a text into a text.
_OTHER_TASKS = ("embeddings", "pooling", "rerank", "systemone", "decisions", "audio")
_DATASETS_WITH_PREFIXES = ("prefix_repetition", "timed_trace", "sonnet", "generated-shared-prefix", "mooncake")
_DATASETS_WITH_IMAGES = ("random-mm", "custom_mm", "custom_image", "random-image", "image", "mmmu")
_MIN_RATE = 1e-6


class BenchLoad(BaseModel):
    """The keys of a result that describe its load.

    The dataset's keys are there only from `--metadata`, `vllm bench sweep` or SGLang's version of the benchmark.
    """

    backend: str | None = None
    request_rate: float = Field(math.inf, ge=_MIN_RATE)
    burstiness: float = Field(1, ge=0.001)
    max_concurrency: PositiveInt | None = None
    ramp_up_strategy: Literal["linear", "exponential"] | None = None
    ramp_up_start_rps: float | None = Field(None, ge=_MIN_RATE, lt=1e9)
    ramp_up_end_rps: float | None = Field(None, ge=_MIN_RATE, lt=1e9)
    best_of: PositiveInt = 1
    use_beam_search: bool = False
    probe_completed: NonNegativeInt = 0
    dataset_name: str | None = None
    random_prefix_len: NonNegativeInt = 0
    lora_modules: Any = None

    @field_validator("request_rate", mode="before")
    @classmethod
    def _read_self_timed(cls, value: Any) -> Any:
        """Reads SGLang's `trace`, for a dataset that has times, as the `inf` that vLLM leaves there."""
        return math.inf if value == "trace" else value

    @model_validator(mode="before")
    @classmethod
    def _check_task(cls, content: Any) -> Any:
        """Refuses the result of another task. It runs first, or the keys that one lacks would be reported."""
        if isinstance(content, dict):
            backend = str(content.get("backend") or content.get("endpoint_type"))
            if any(task in backend for task in _OTHER_TASKS):
                raise ValueError(f"its backend is {backend}, and only completions and chats can be simulated")
        return content

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, content: Any) -> Any:
        """Takes a null for a missing key. A null `burstiness` may be how another tool wrote infinity."""
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if value is not None or key == "burstiness"}

    @model_validator(mode="after")
    def _check_load(self) -> Self:
        if self.ramp_up_strategy and not (self.ramp_up_start_rps and self.ramp_up_end_rps):
            raise ValueError("ramp_up_strategy needs ramp_up_start_rps and ramp_up_end_rps")
        if self.best_of > 1 or self.use_beam_search:
            raise ValueError("best_of or use_beam_search gave a request several sequences. Measure again without")
        if self.dataset_name in _DATASETS_WITH_IMAGES:
            raise ValueError(f"dataset_name {self.dataset_name} has images, which are not simulated")
        if self.lora_modules:
            raise ValueError("it has lora_modules, but not which adapter each request used. Measure again without")
        return self

    @property
    def is_paced(self) -> bool:
        """Whether requests were due at times of their own, as opposed to all at once."""
        return self.request_rate < math.inf or self.ramp_up_strategy is not None

    @property
    def shared_prefix_key(self) -> str | None:
        """Names the key which shows that prompts began alike, if one does."""
        if self.random_prefix_len:
            return f"random_prefix_len {self.random_prefix_len}"
        if self.dataset_name in _DATASETS_WITH_PREFIXES:
            return f"dataset_name {self.dataset_name}"
        return None

    def draw_arrivals_ns(self, count: int) -> Column:
        """Draws arrival times by the benchmark's rule, for a result that lacks the real ones."""
        if not self.is_paced:
            return np.zeros(count, dtype=np.int64)
        gaps = np.ones(count)
        if self.burstiness < math.inf:
            gaps = np.random.default_rng(0).gamma(self.burstiness, 1 / self.burstiness, count)
        if self.ramp_up_start_rps and self.ramp_up_end_rps and self.ramp_up_strategy:
            # The rate rises with the request's number, and not with time.
            spaced = np.linspace if self.ramp_up_strategy == "linear" else np.geomspace
            gaps_s = gaps / spaced(self.ramp_up_start_rps, self.ramp_up_end_rps, count)
        else:
            # The benchmark scales its gaps to give exactly the rate.
            gaps_s = gaps / (gaps.mean() or 1) / self.request_rate
        times_s = np.cumsum(gaps_s)
        return np.rint((times_s - times_s[0]) * NS_PER_S).astype(np.int64)


def describe_error(error: ValidationError) -> str:
    """Names the first invalid key of a result, and what is wrong with it."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    if first["loc"]:
        return f"{first['loc'][0]}: {message}"
    return message
