"""One engine's limits. The settings of its policies are in `testbed/policy/settings.py`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationInfo

from testbed.config.distributions import MAX_TOKENS
from testbed.config.engines.registry import DEFAULT_ENGINE, ENGINE_NAMES, known_engine, load_profile
from testbed.config.engines.vllm_releases import NEWEST_VLLM, version_text
from testbed.config.fields import (
    ENGINES,
    MEASURED,
    PRICED,
    STUDIES,
    Adapters,
    Count,
    Flag,
    Group,
    Number,
    PathText,
    setting,
)

_WITH_ADAPTERS = (*STUDIES, "llm", "serve")
AttentionBackendName = Literal[
    "auto", "triton", "triton_tma", "torch_flash", "cudnn", "flash_attn", "flashinfer", "cpu", "reference"
]
_VLLM_BACKEND_NAMES = {"triton_attn": "triton", "cpu_attn": "cpu"}


def _attention_backend(value: Any) -> Any:
    """Returns our name for a back end, or None for auto. As in vLLM, case does not matter."""
    if not isinstance(value, str):
        return value
    name = value.lower()
    if name == "auto":
        return None
    return _VLLM_BACKEND_NAMES.get(name, name)


def _known_release(value: Any, info: ValidationInfo) -> str:
    return load_profile(info.data.get("engine", DEFAULT_ENGINE)).parse_release(value)


class EngineSettings(Group):
    """Batch and cache limits, adapters, and the choice of each policy."""

    engine: Annotated[str, BeforeValidator(known_engine)] = setting(
        DEFAULT_ENGINE,
        f"The engine whose policies and default limits apply: {', '.join(ENGINE_NAMES)}. A simulation also takes its "
        "memory rule, and advice its flags.",
        Flag("Engine", (*STUDIES, "llm", "serve"), scope="cluster"),
    )
    engine_version: Annotated[str, BeforeValidator(_known_release)] = setting(
        version_text(NEWEST_VLLM),
        "The release of --engine whose defaults, memory rule and flags apply. Another engine's default is its newest.",
        Flag("Engine", (*PRICED, "serve"), metavar="VERSION", serve_mode="simulated", importable=True),
    )
    max_num_batched_tokens: Count | None = setting(
        None,
        "Token budget of one step. Default: the engine's for the device.",
        Flag("Engine", ENGINES, search=(128, 16_384), importable=True, resolved_by_engine=True),
        ge=1,
        le=MAX_TOKENS,
    )
    max_num_seqs: Count | None = setting(
        None,
        "Requests that may run at once. Default: the engine's for the device.",
        Flag("Engine", ENGINES, search=(4, 1024), importable=True, resolved_by_engine=True),
        ge=1,
        le=1_000_000,
    )
    long_prefill_token_threshold: Count = setting(
        0,
        "Most tokens of one prompt in one step; 0 is no limit.",
        Flag("Engine", ENGINES, search=(64, 16_384), importable=True, resolved_by_engine=True),
        ge=0,
        le=MAX_TOKENS,
    )
    max_model_len: Count | None = setting(
        None,
        "Longest prompt plus output. Default: the lesser of the model's limit and the KV pool.",
        Flag("Engine", ENGINES, importable=True),
        ge=2,
        le=MAX_TOKENS,
    )
    block_size: Count | None = setting(
        None,
        "Tokens in a KV block. Default: the engine's in a simulation (64 for vLLM), and 16 on the real engine.",
        Flag("Engine", ENGINES, search=(16, 128), importable=True, search_doubles=True, resolved_by_engine=True),
        ge=1,
        le=4096,
    )
    gpu_memory_utilization: Number | None = setting(
        None,
        "Share of the GPU's memory to use. In a simulation it is the engine's own fraction: SGLang's "
        "--mem-fraction-static, or TensorRT-LLM's free_gpu_memory_fraction. On a CPU, the KV pool's share of 4 GiB. "
        "Default: the engine's in a simulation, which is 1 for vLLM, and 0.9 on the real engine.",
        Flag("Engine", ENGINES, search=(0.7, 0.95), importable=True),
        gt=0,
        le=1,
    )
    num_blocks: Count | None = setting(
        None, "Usable KV blocks. Default: what fits in memory.", Flag("Engine", ENGINES), ge=1, le=1 << 40
    )
    enable_prefix_caching: bool = setting(
        True, "Reuse the KV of shared prefixes.", Flag("Engine", ENGINES, importable=True)
    )
    enable_chunked_prefill: bool | None = setting(
        None,
        "Split prompts over steps. Default: on, except in TensorRT-LLM and under prefill-first, orca and static.",
        Flag("Engine", ENGINES, importable=True),
    )
    async_scheduling: bool | None = setting(
        None,
        "Plan the next step while this one runs. Default: on, except in vLLM before 0.14.",
        Flag("Engine", ENGINES, importable=True, resolved_by_engine=True),
    )
    attn_dp_balance: bool = setting(
        False,
        "Hold prompts back until every data-parallel rank has one, as TensorRT-LLM's enable_balance does.",
        Flag("Engine", PRICED, fixed_by_device_profile=True),
    )
    attn_dp_timeout_iters: Count = setting(
        50,
        "Steps after which held prompts go ahead although some rank has none.",
        Flag("Engine", PRICED, needs=("attn_dp_balance",)),
        ge=1,
        le=1_000_000,
    )
    attn_dp_batching_wait_iters: Count = setting(
        10,
        "Further steps for which prompts are held once every rank has one.",
        Flag("Engine", PRICED, needs=("attn_dp_balance",)),
        ge=0,
        le=1_000_000,
    )
    enforce_eager: bool = setting(
        False,
        "Launch kernels one by one: no CUDA graphs, and nothing compiled whole.",
        Flag("Engine", ENGINES, importable=True, fixed_by_device_profile=True),
    )
    max_cudagraph_capture_size: Count | None = setting(
        None,
        "The largest batch that has a CUDA graph: in tokens for vLLM, and in decoding requests for SGLang and "
        "TensorRT-LLM. Default: the engine's.",
        Flag("Engine", (*PRICED, "serve"), serve_mode="simulated", importable=True, fixed_by_device_profile=True),
        ge=1,
        le=MAX_TOKENS,
    )
    language_model_only: bool = setting(
        False,
        "Load only the decoder of a multimodal model, which leaves more memory for the KV cache and takes no images.",
        Flag("Engine", (*PRICED, "serve"), serve_mode="simulated", importable=True),
    )
    attention_backend: Annotated[AttentionBackendName | None, BeforeValidator(_attention_backend)] = setting(
        None,
        "Which kernels to use. On a GPU the default, auto, measures which are fastest for prefill and for decode. "
        "vLLM's spellings work too.",
        Flag("Engine", (*MEASURED, "serve"), serve_mode="real"),
    )
    num_threads: Count | None = setting(
        None,
        "The most threads that the engine computes with on a CPU, over all its ranks and replicas. Default: one for "
        "each core that CPU affinity, the container's quota and OMP_NUM_THREADS allow.",
        Flag("Engine", (*MEASURED, "calibrate", "serve"), serve_mode="real", scope="cluster", describes_backend=True),
        ge=1,
        le=4096,
    )
    torch_profile: PathText | None = setting(
        None,
        "Write a trace of the engine's work here, for Perfetto.",
        Flag("Engine", MEASURED, metavar="FILE", adds_step_work=True),
    )
    lora_modules: Adapters | None = setting(
        None,
        "A PEFT adapter that requests may name, as in sql=adapters/sql, or sql=16 to make one up of that rank. "
        "Repeatable.",
        Flag(
            "Engine",
            _WITH_ADAPTERS,
            metavar="NAME=PATH",
            repeatable=True,
            fixed_by_device_profile=True,
            adds_step_work=True,
        ),
    )
    max_loras: Count = setting(
        1,
        "Adapters that may run at once.",
        Flag("Engine", _WITH_ADAPTERS, search=(1, 16), needs=("lora_modules",)),
        ge=1,
        le=1024,
    )
    max_lora_rank: Count | None = setting(
        None,
        "Refuse an adapter above this rank. Default: none is refused.",
        Flag("Engine", (*MEASURED, "serve"), needs=("lora_modules",)),
        ge=1,
    )
    enable_lora: bool | None = setting(
        None, "vLLM's switch, which --lora-modules implies.", Flag("Engine", _WITH_ADAPTERS, needs=("lora_modules",))
    )
