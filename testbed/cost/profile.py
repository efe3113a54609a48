"""Cost profiles: what `testbed calibrate` writes and `--profile` reads. A profile is one JSON file."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from testbed.config.engines.defaults import TESTBED_DEFAULTS, EngineDefaults
from testbed.config.engines.registry import DEFAULT_ENGINE
from testbed.config.files import read_mapping, writing
from testbed.cost.constants import Constants, shipped_constants
from testbed.cost.gpu_factors import SCALED
from testbed.errors import InputError

FORMAT_VERSION = 1
Positive = Annotated[float, Field(gt=0, le=1e7)]
LogError = Annotated[float, Field(ge=0, le=100)]
Size = Annotated[float, Field(gt=0, le=1e13)]
FigureKey = Annotated[str, Field(pattern=r"^((mean|median|p90|p99)_(ttft|tpot|itl|e2el)_ms|output_throughput)$")]
Time = Annotated[float, Field(ge=0, le=1e13)]
# A size, and the nanoseconds that it takes.
Curve = Annotated[list[tuple[PositiveInt, Time]], Field(min_length=1)]
# Constants that the first profiles lack, each with the one that scaled its time there.
_SPLIT_FROM = {
    "attention_compute_slowdown": "compute_slowdown",
    "product_latency_slowdown": "bandwidth_slowdown",
    "quantizer_slowdown": "bandwidth_slowdown",
    "all_reduce_latency_slowdown": "collective_slowdown",
    "pcie_collective_slowdown": "collective_slowdown",
    "biased_router_skew": "expert_skew",
}


class Evidence(BaseModel):
    """What a calibration found out about one figure's error. An error is the log of measured over predicted."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # The runs that were predicted by a fit without them, and the root mean square and the p90 of their errors' size.
    runs: PositiveInt
    rms: LogError
    p90: LogError
    # The standard deviation that the fit's own doubt gives a prediction: of the measured loads, and of others.
    fit_std: LogError = 0
    fit_std_elsewhere: LogError = 0


class LoadShape(BaseModel):
    """The sizes by which one load on a deployment is like another."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # As `Deployment.description` gives it. A device profile has one deployment, and no name for it.
    deployment: str = ""
    # Whatever else gives its steps other costs, such as running without CUDA graphs.
    modes: tuple[str, ...] = ()
    # Means over the requests. The context is that halfway through an answer.
    prompt_tokens: Size
    context_tokens: Size
    # The mean batch of one replica.
    sequences: Size
    # The most prompt tokens that a step usually has.
    chunk_tokens: Size


class _Profile(BaseModel):
    """What both kinds of profile have."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    format_version: int = FORMAT_VERSION
    # What it was fitted to, in words.
    fitted_to: str = ""
    # For each figure: `count`, and the `median` and `p90` of the relative error, on points left out of the fit.
    held_out: dict[str, dict[str, float]] = {}
    # The largest of each that was measured: `tokens` and `sequences` in a step, and a request's `context`.
    measured_up_to: dict[str, int] = {}
    # What its error band is made of: the evidence on each figure, and the loads that it comes from.
    evidence: dict[FigureKey, Evidence] = {}
    loads: list[LoadShape] = Field(default=[], max_length=1000)


class ConstantsProfile(_Profile):
    """The GPU cost model with its constants refitted. It serves one engine, on any model and GPU."""

    kind: Literal["constants"] = "constants"
    engine: str = DEFAULT_ENGINE
    constants: dict[str, Positive]
    # The GPUs' factors that the constants were fitted beside. It keeps them, so that a later release's do not move it.
    gpu_factors: dict[str, dict[str, Positive]] = {}
    # The deployments that were measured. Its held-out error says nothing of others.
    deployments: list[str] = []
    # What a running server's KV pool had beyond the estimate, on one GPU. It holds only for `deployments`.
    kv_bytes_offset: int = 0

    def as_constants(self) -> Constants:
        """Returns its constants. One that it lacks is the one that covered that part in its fit, or is as shipped."""
        split = {name: self.constants[whole] for name, whole in _SPLIT_FROM.items() if whole in self.constants}
        return Constants(**(asdict(shipped_constants(self.engine)) | split | self.constants))

    @model_validator(mode="after")
    def _constants_are_known(self) -> Self:
        if unknown := set(self.constants) - {constant.name for constant in fields(Constants)}:
            raise ValueError(f"there is no constant called {unknown.pop()}")
        if unknown := {part for factors in self.gpu_factors.values() for part in factors} - set(SCALED):
            raise ValueError(f"a GPU has no factor called {unknown.pop()}")
        return self


class StepTimes(BaseModel):
    """Measured terms, whose sum is a step's time."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # By the tokens in the step, and by the positions that sample.
    tokens: Curve
    sampled: Curve
    # For each token that a decode attends to, and each query-key pair of a prompt.
    context_token_ns: Time
    prefill_pair_ns: Time
    # For each cached token that a chunk of a prompt reads again. A small budget cuts a prompt into many chunks.
    chunk_context_ns: Time = 0
    front_end_ns: Time = 0
    # The part of that for which the API server takes no other request.
    front_end_request_ns: Time = 0

    @model_validator(mode="after")
    def _sizes_rise(self) -> Self:
        for curve in (self.tokens, self.sampled):
            sizes = [size for size, _ in curve]
            if sizes != sorted(set(sizes)):
                raise ValueError("a curve's sizes must rise")
        return self


class DeviceProfile(_Profile):
    """Step times of one model on one engine and device, whatever the device is."""

    kind: Literal["device"] = "device"
    model: str
    dtype: str
    device: str
    times: StepTimes
    kv_bytes_per_token: PositiveInt
    # The engine's defaults, and its pool at the default memory utilisation.
    async_scheduling: bool = TESTBED_DEFAULTS.async_scheduling
    block_size: PositiveInt = TESTBED_DEFAULTS.block_size
    gpu_memory_utilization: float = Field(default=TESTBED_DEFAULTS.gpu_memory_utilization, gt=0, le=1)
    max_num_batched_tokens: PositiveInt
    max_num_seqs: PositiveInt
    model_limit: PositiveInt | None
    pool_tokens: PositiveInt
    # Known if the real engine was timed on a GPU.
    gpu_memory_bytes: PositiveInt | None = None
    # Settings such as the parallel sizes that the measured server had, so that the times already hold their effect.
    built_in: dict[str, Any] = {}

    @property
    def engine_defaults(self) -> EngineDefaults:
        return EngineDefaults(self.block_size, self.gpu_memory_utilization, self.async_scheduling)

    def pool_tokens_at(self, utilization: float) -> float:
        """Returns the pool at another `--gpu-memory-utilization`.

        On a GPU the weights take the same at any, so the pool gains or loses all of the difference.
        """
        if self.gpu_memory_bytes is None:
            return self.pool_tokens * (utilization / self.gpu_memory_utilization)
        more_bytes = (utilization - self.gpu_memory_utilization) * self.gpu_memory_bytes
        return max(0.0, self.pool_tokens + more_bytes / self.kv_bytes_per_token)


Profile = ConstantsProfile | DeviceProfile


def read_profile(path: Path) -> Profile:
    """Reads a profile. Raises `InputError` if it is missing, damaged, or from a newer release."""
    content: dict[str, Any] = read_mapping(path, "--profile")
    version = content.get("format_version")
    if not isinstance(version, int) or content.get("kind") not in ("constants", "device"):
        raise InputError(f"--profile {path}: this is not a profile. `testbed calibrate` writes one.")
    if version > FORMAT_VERSION:
        raise InputError(f"--profile {path} has format {version}, from a newer release. Upgrade testbed.")
    try:
        return TypeAdapter(Annotated[Profile, Field(discriminator="kind")]).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][1:]))
        raise InputError(f"--profile {path} is damaged: {where}: {first['msg']}.") from None


def write_profile(profile: Profile, path: Path) -> None:
    with writing(path) as file:
        file.write(profile.model_dump_json(indent=1) + "\n")
