"""Every setting, defined once. The flags, the YAML keys and the Python arguments all come from here."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from testbed.config.units import parse_duration_ns
from testbed.errors import InputError, choices_hint

SIMULATED = ("sim", "tune")
# `calibrate` takes these to describe the server whose results it fits.
PRICED = (*SIMULATED, "calibrate")
SINGLE_RUNS = ("sim", "real")
STUDIES = ("sim", "real", "tune")
# `llm` is the `testbed.LLM` class, which has an engine but no load.
ENGINES = (*STUDIES, "llm", "calibrate")
MEASURED = ("real", "llm")

DEFAULT_MODEL = "meta-llama/Llama-3.1-8B"
DEFAULT_INPUT_LEN = 512
DEFAULT_OUTPUT_LEN = 32
DEFAULT_NUM_PROMPTS = 1000
MAX_TOKENS = 100_000_000
MAX_REQUESTS = 20_000_000
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "replicas")


@dataclass(frozen=True)
class Flag:
    """Where a setting is offered, and under what other spellings."""

    group: str
    commands: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    # The tuner's range for it, if it is searched by default.
    search: tuple[int, int] | None = None


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


def _path_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _listed(value: Any) -> Any:
    """One value, a list, or text with commas, as a flat list."""
    if value is None:
        return ()
    items = value if isinstance(value, list | tuple) else [value]
    parts = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
    return [part.strip() if isinstance(part, str) else _no_bool(part) for part in parts]


Count = Annotated[int, BeforeValidator(_no_bool)]
Number = Annotated[float, BeforeValidator(_no_bool)]
PathText = Annotated[str, BeforeValidator(_path_text), Field(min_length=1)]


def _setting(default: Any, help_text: str, flag: Flag, **bounds: Any) -> Any:
    field = Field(default, description=help_text, **bounds)
    field.metadata.append(flag)
    return field


class Settings(BaseModel):
    """What the user asked for. None stands for a default that depends on other settings."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: PathText = _setting(
        DEFAULT_MODEL, "Catalog name, hub id, folder or config.json.", Flag("Deployment", ENGINES)
    )
    gpu: PathText = _setting(
        "h100", "The GPU to simulate: one that `testbed catalog` lists, or a YAML file.", Flag("Deployment", PRICED)
    )
    device: str = _setting(
        "auto", "cpu, cuda or cuda:N; auto takes a GPU if any.", Flag("Deployment", (*MEASURED, "calibrate"))
    )
    tensor_parallel_size: Count = _setting(
        1, "GPUs that share each layer.", Flag("Deployment", PRICED, ("-tp",)), ge=1, le=64
    )
    pipeline_parallel_size: Count = _setting(
        1, "Stages that share out the layers.", Flag("Deployment", PRICED, ("-pp",)), ge=1, le=64
    )
    replicas: Count = _setting(
        1, "Engines behind the router.", Flag("Deployment", PRICED, ("--data-parallel-size", "-dp")), ge=1, le=4096
    )
    enable_expert_parallel: bool | None = _setting(
        None, "Share out the experts over all GPUs, so that replicas step together.", Flag("Deployment", PRICED)
    )
    expert_parallel_size: Count | None = _setting(
        None, "Share out the experts over only this many GPUs.", Flag("Deployment", PRICED, ("-ep",)), ge=1, le=4096
    )
    gpus_per_node: Count = _setting(
        8, "GPUs joined by the fast interconnect.", Flag("Deployment", PRICED), ge=1, le=4096
    )
    network_gb_s: Number = _setting(
        50.0, "Each GPU's bandwidth to other nodes, in GB/s.", Flag("Deployment", PRICED), ge=0.01, le=1e5
    )
    quantization: Literal["none", "fp8", "fp8_block", "int8", "w4a16", "nvfp4", "mxfp4"] | None = _setting(
        None, "Format of the weights. Default: the checkpoint's.", Flag("Deployment", PRICED, ("-q",))
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3", "fp8_e5m2"] = _setting(
        "auto", "Format of the KV cache; auto is --dtype.", Flag("Deployment", PRICED)
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _setting(
        "auto",
        "Type of the weights, activations and KV; auto is the checkpoint's.",
        Flag("Deployment", ENGINES),
    )

    max_num_batched_tokens: Count | None = _setting(
        None,
        "Token budget of one step. Default: vLLM's for the device.",
        Flag("Engine", ENGINES, search=(128, 16_384)),
        ge=1,
        le=MAX_TOKENS,
    )
    max_num_seqs: Count | None = _setting(
        None,
        "Requests that may run at once. Default: vLLM's for the device.",
        Flag("Engine", ENGINES, search=(8, 1024)),
        ge=1,
        le=1_000_000,
    )
    long_prefill_token_threshold: Count = _setting(
        0,
        "Most tokens of one prompt in one step; 0 is no limit.",
        Flag("Engine", ENGINES, search=(64, 16_384)),
        ge=0,
        le=MAX_TOKENS,
    )
    max_model_len: Count | None = _setting(
        None,
        "Longest prompt plus output. Default: the lesser of the model's limit and the KV pool.",
        Flag("Engine", ENGINES),
        ge=2,
        le=MAX_TOKENS,
    )
    block_size: Count = _setting(16, "Tokens in a KV block.", Flag("Engine", ENGINES), ge=1, le=4096)
    gpu_memory_utilization: Number = _setting(
        0.9,
        "Share of the GPU's memory to use. On a CPU, the KV pool's share of 4 GiB.",
        Flag("Engine", ENGINES),
        gt=0,
        le=1,
    )
    num_blocks: Count | None = _setting(
        None, "Usable KV blocks. Default: what fits in memory.", Flag("Engine", ENGINES), ge=1, le=1 << 40
    )
    enable_prefix_caching: bool = _setting(True, "Reuse the KV of shared prefixes.", Flag("Engine", ENGINES))
    enable_chunked_prefill: bool | None = _setting(
        None,
        "Split prompts over steps. Default: on, except under prefill-first and static.",
        Flag("Engine", ENGINES),
    )
    async_scheduling: bool = _setting(True, "Plan the next step while this one runs.", Flag("Engine", ENGINES))
    enforce_eager: bool = _setting(False, "Use no CUDA graphs.", Flag("Engine", PRICED))

    scheduler: str = _setting(
        "fcfs", "fcfs, priority, prefill-first or static.", Flag("Policy", ENGINES, ("--scheduling-policy",))
    )
    preemption: str | None = _setting(
        None, "latest or lowest-priority. Default: the scheduler's own.", Flag("Policy", ENGINES)
    )
    chunking: str = _setting("budget", "How prompts are split: budget.", Flag("Policy", ENGINES))
    eviction: str = _setting("lru", "Which cached blocks go first: lru.", Flag("Policy", ENGINES))
    router: str = _setting("least-loaded", "Which replica gets a request: least-loaded.", Flag("Policy", SIMULATED))

    trace: PathText | None = _setting(None, "An Azure CSV or Mooncake JSON Lines trace.", Flag("Load", STUDIES))
    input_len: Count | None = _setting(
        None,
        f"Tokens in each prompt. Default: {DEFAULT_INPUT_LEN}.",
        Flag("Load", STUDIES),
        ge=1,
        le=MAX_TOKENS,
    )
    output_len: Count | None = _setting(
        None,
        f"Tokens in each answer. Default: {DEFAULT_OUTPUT_LEN}.",
        Flag("Load", STUDIES),
        ge=1,
        le=MAX_TOKENS,
    )
    shared_prefix_len: Count = _setting(
        0, "How many leading tokens all prompts share.", Flag("Load", STUDIES), ge=0, le=MAX_TOKENS
    )
    num_prompts: Count | None = _setting(
        None,
        f"Requests in a run. Default: the whole trace, or {DEFAULT_NUM_PROMPTS} (more when tuning).",
        Flag("Load", STUDIES),
        ge=1,
        le=MAX_REQUESTS,
    )
    request_rate: Annotated[tuple[float, ...], BeforeValidator(_listed)] = _setting(
        (),
        "Requests per second; inf is all at once, and 1,2,4 a sweep. Default: a trace's own times, or inf.",
        Flag("Load", SINGLE_RUNS),
    )
    burstiness: Number = _setting(
        1.0,
        "Shape of the Gamma gaps between arrivals: 1 is Poisson, less is burstier, inf is evenly spaced.",
        Flag("Load", STUDIES),
        ge=0.001,
    )
    max_concurrency: Count | None = _setting(
        None,
        "Most requests in flight. With a rate of inf this makes a closed loop.",
        Flag("Load", SINGLE_RUNS),
        ge=1,
        le=MAX_REQUESTS,
    )
    seed: Count = _setting(0, "Fixes everything random.", Flag("Load", ENGINES), ge=0, lt=1 << 62)

    profile: PathText | None = _setting(
        None, "Price steps with this file from `testbed calibrate`.", Flag("Simulator", SIMULATED)
    )
    step_time: str | None = _setting(
        None,
        "Every step takes this long, as in 10ms, and nothing else takes time: for checking by hand.",
        Flag("Simulator", SIMULATED),
    )
    trials: Count = _setting(24, "Configurations to try.", Flag("Tuner", ("tune",)), ge=1, le=100_000)

    slo: Annotated[tuple[str, ...], BeforeValidator(_listed)] = _setting(
        (),
        "A latency limit such as 'p99_e2e<500ms': mean, pNN or max of ttft, itl, tpot or e2e. Repeatable.",
        Flag("Output", STUDIES),
    )
    out: PathText | None = _setting("runs", "Folder in which runs are stored.", Flag("Output", STUDIES))

    @field_validator("request_rate")
    @classmethod
    def _rates_are_positive(cls, rates: tuple[float, ...]) -> tuple[float, ...]:
        if not all(rate > 0 for rate in rates):
            raise ValueError("every rate must be above 0")
        return rates

    @field_validator("step_time", mode="before")
    @classmethod
    def _is_duration(cls, value: Any) -> Any:
        if value is not None:
            parse_duration_ns(str(value))
        return value

    def but(self, **changes: Any) -> "Settings":
        """A copy with values that the caller knows to be valid."""
        return self.model_copy(update=changes)

    def as_config(self, command: str) -> dict[str, Any]:
        """The settings of a command as JSON values, which `parse_settings` reads back."""
        config = {name: _json_value(getattr(self, name)) for name, _, _ in definitions(command) if name != "out"}
        if len(config.get("request_rate", "..")) < 2:
            config["request_rate"] = next(iter(config["request_rate"]), None)
        return config


def _json_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_json_value(item) for item in value]
    return "inf" if value == math.inf else value


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def definitions(command: str | None = None) -> Iterator[tuple[str, FieldInfo, Flag]]:
    """The settings that a command takes, or all of them."""
    for name, field in Settings.model_fields.items():
        flag = next(item for item in field.metadata if isinstance(item, Flag))
        if command is None or command in flag.commands:
            yield name, field, flag


def canonical(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Turns each key, which may be a flag or an alias with or without its dashes, into a setting's name."""
    aliases = {alias.lstrip("-").replace("-", "_"): name for name, _, flag in definitions() for alias in flag.aliases}
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).strip().lstrip("-").replace("-", "_")
        name = aliases.get(name, name)
        if name in named:
            raise InputError(f"{flag_name(name)} is given twice. Keep one.")
        named[name] = value
    return named


def parse_settings(command: str, values: Mapping[str, Any]) -> Settings:
    """Raises `InputError` for a setting that is unknown, out of range, or not one of this command's."""
    values = canonical(values)
    offered = [name for name, _, _ in definitions(command)]
    for name in values:
        if name not in Settings.model_fields:
            raise InputError(f"There is no setting called {name!r}. {choices_hint(name, offered)}")
        # Every command can honour a parallel size of 1.
        if name not in offered and not (name in _PARALLEL_SIZES and str(values[name]) == "1"):
            user = "testbed.LLM" if command == "llm" else f"`testbed {command}`"
            raise InputError(f"{flag_name(name)} does not apply to {user}. Leave it out, of any --config file too.")
    if command in MEASURED and "model" not in values:
        raise InputError("--model is needed: a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.")
    try:
        return Settings(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        name, reason = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
        reason = reason.replace("Input should", "it should")
        raise InputError(f"{flag_name(name)} {str(values[name])[:80]}: {reason}.") from None
