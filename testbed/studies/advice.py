"""Advice in the forms that people use: settings for `--config`, and a `vllm serve` line."""

import shlex
from pathlib import Path
from typing import Any

from testbed.config.launch import filled, without_keys
from testbed.config.settings import Settings, flag_name
from testbed.cost.catalog import hub_id
from testbed.policy.loading import file_of
from testbed.studies.runs import with_absolute_paths

# Of a study, and not of what it found.
_OF_THE_STUDY = ("request_rate", "num_prompts", "seed", "trim", "ray_address")
_SPELLED_OUT = ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold", "max_model_len", "block_size")
_SWITCHES = ("enable_prefix_caching", "enable_chunked_prefill", "async_scheduling")
# vLLM's policies, by the scheduler's name.
_VLLM_PREEMPTION = {"fcfs": "latest", "priority": "lowest-priority"}


def advised_config(settings: Settings, command: str, always: tuple[str, ...] = ()) -> dict[str, Any]:
    """What differs from the defaults, and the model and `always` in any case. A trace keeps its length."""
    defaults, config = Settings().as_config(command), with_absolute_paths(settings).as_config(command)
    left_out = [name for name in _OF_THE_STUDY if not (name == "num_prompts" and settings.trace)]
    left_out += ["model"] * bool(settings.launch and "model" not in settings.model_fields_set)
    return {
        name: value
        for name, value in config.items()
        if name not in left_out and (value != defaults[name] or (name in ("model", *always) and value is not None))
    }


def own_command(summary: dict[str, Any], config_file: str) -> str:
    """The line that runs a study's advice on the back end that confirmed it."""
    return shlex.join(["testbed", "sim" if summary.get("backend", "sim") == "sim" else "real", "--config", config_file])


def launch_command(settings: Settings) -> str:
    return without_keys(shlex.join(filled(settings, settings.port)), settings)


def vllm_command(settings: Settings, engine: dict[str, Any]) -> tuple[str, list[str]]:
    """The line for one replica, with every setting spelled out since vLLM's defaults change, and what it cannot say."""
    words = ["vllm", "serve", hub_id(settings.model).removesuffix("/config.json")]
    for name in _SPELLED_OUT:
        words += [flag_name(name), str(engine[name])]
    words += ["--gpu-memory-utilization", str(settings.gpu_memory_utilization)]
    words += [flag_name(name if engine[name] else f"no_{name}") for name in _SWITCHES]
    words += ["--tensor-parallel-size", str(settings.tensor_parallel_size)]
    words += ["--pipeline-parallel-size", str(settings.pipeline_parallel_size)]
    for name in ("dtype", "kv_cache_dtype"):
        words += [flag_name(name), getattr(settings, name)] * settings.changed(name)
    words += ["--enforce-eager"] * settings.enforce_eager
    words += ["--quantization", "fp8"] * (settings.quantization == "fp8")
    if settings.num_blocks:
        # vLLM keeps one block for itself.
        words += ["--num-gpu-blocks-override", str(settings.num_blocks + 1)]
    experts_shared = settings.enable_expert_parallel or (settings.expert_parallel_size or 1) > 1
    words += ["--enable-expert-parallel"] * bool(experts_shared)
    words += ["--data-parallel-size", str(settings.replicas)] * (settings.replicas > 1)
    words += ["--scheduling-policy", "priority" if settings.scheduler == "priority" else "fcfs"]
    return shlex.join(words), _notes(settings)


def _notes(settings: Settings) -> list[str]:
    preemption = _VLLM_PREEMPTION.get(str(settings.scheduler))
    lacking = [
        name for name in ("chunking", "eviction", "router", "preemption_mode", "policy_param") if settings.changed(name)
    ]
    lacking += ["scheduler"] * (preemption is None) + ["preemption"] * (settings.preemption not in (None, preemption))
    notes = [
        f"vLLM has no {flag_name(name)} {_text(getattr(settings, name))}, so it will do otherwise." for name in lacking
    ]
    if settings.quantization not in (None, "none", "fp8"):
        notes.append(f"Give vLLM a checkpoint that is quantised to {settings.quantization}.")
    apart = (
        "speculative_config",
        "kv_tier",
        "prefill_replicas",
        "pool",
        "autoscale",
        "max_queue",
        "rate_limit",
        "lora_modules",
        "max_loras",
    )
    return notes + [
        f"The line leaves out {flag_name(name)}, which is set up apart." for name in apart if settings.changed(name)
    ]


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={each}" for key, each in value.items())
    return getattr(value, "__name__", None) or (Path(value).name if file_of(value) else value)
