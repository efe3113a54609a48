"""Fills in the engine's limits that the user left open. A default yields; only explicit conflicts are refused."""

from bisect import bisect_left
from collections.abc import Callable

from testbed.config.distributions import MAX_TOKENS
from testbed.config.engine import EngineConfig, KVGroups
from testbed.config.engines.defaults import EngineDefaults
from testbed.config.groups.engine import PRESETS
from testbed.config.settings import Settings, flag_name
from testbed.config.slo import ASSUMED_ITL_NS, ASSUMED_TTFT_NS, parse_slos
from testbed.config.speculation import Speculation
from testbed.config.units import GIB, NS_PER_MS
from testbed.errors import InputError

_ONE_GROUP = KVGroups()
_PRESET_LIMITS = (
    ("scheduler", "ttft_s", ("ttft",), ASSUMED_TTFT_NS),
    ("chunking", "limit_s", ("itl", "tpot"), ASSUMED_ITL_NS),
)


def resolve_limits(
    settings: Settings,
    *,
    model_limit: int | None,
    engine_defaults: EngineDefaults,
    batch_limits: tuple[int, int],
    chunk_by_default: bool,
    blocks_that_fit: Callable[[int, int], int],
    block_bytes: float,
    warnings: list[str],
    kv_groups: KVGroups = _ONE_GROUP,
) -> EngineConfig:
    """`blocks_that_fit` takes a token budget and a number of sequences. Notices go to `warnings`."""
    in_effect = engine_defaults.overridden_by(settings)
    chunked = _chunking(settings, chunk_by_default, warnings)
    warnings += _assumed_limits(settings)
    budget = settings.max_num_batched_tokens or max(batch_limits[0], settings.max_num_seqs or 0)
    seqs = settings.max_num_seqs or min(batch_limits[1], budget)
    if seqs > budget:
        warnings.append(
            f"--max-num-seqs {seqs} is above the token budget of {budget}, which vLLM would refuse. "
            f"At most {budget} requests advance in a step."
        )
    length = settings.max_model_len
    if length and model_limit and length > model_limit:
        raise InputError(f"--max-model-len {length} is above the model's limit of {model_limit}. Lower it.")

    def pool_blocks(budget: int) -> int:
        return settings.num_blocks or blocks_that_fit(budget, seqs)

    def pool_tokens(budget: int) -> int:
        """The longest request that the pool holds."""
        return kv_groups.longest_request(pool_blocks(budget), budget, in_effect.block_size, MAX_TOKENS)

    longest = length or model_limit or MAX_TOKENS
    if not chunked and budget < longest:
        if settings.max_num_batched_tokens is None:
            # A larger budget needs more memory for activations, which shrinks the pool.
            room = bisect_left(range(longest + 1), True, budget, key=lambda tokens: pool_tokens(tokens) < tokens)
            if (raised := length or room - 1) > budget:
                budget = raised
                warnings.append(f"Without chunked prefill a prompt must fit one step: the budget is now {budget}.")
        elif length:
            raise InputError(
                f"Without chunked prefill, --max-num-batched-tokens {budget} must be at least "
                f"--max-model-len {length}. Raise the first or lower the second."
            )
        else:
            warnings.append(f"Without chunked prefill a prompt must fit one step: --max-model-len is {budget}.")
        longest = min(longest, budget)

    pool = pool_tokens(budget)
    if pool < 2:
        raise InputError(
            f"No memory is left for the KV cache beside {budget} tokens and {seqs} sequences a step. Lower "
            "--max-num-batched-tokens or --max-num-seqs, or give the model more memory."
        )
    if length and length > pool:
        raise InputError(
            f"--max-model-len {length} is above the {pool} tokens that the KV pool holds. "
            "Lower it, or enlarge the pool: see --gpu-memory-utilization, --num-blocks and --tensor-parallel-size."
        )
    if pool < longest:
        warnings.append(f"The KV pool holds only {pool} tokens, so that is --max-model-len.")
    if settings.num_blocks and settings.gpu_memory_utilization:
        warnings.append("--num-blocks sizes the KV pool, in place of --gpu-memory-utilization.")
    return EngineConfig(
        max_num_batched_tokens=budget,
        max_num_seqs=seqs,
        max_model_len=min(longest, pool),
        num_blocks=pool_blocks(budget),
        block_size=in_effect.block_size,
        long_prefill_token_threshold=settings.long_prefill_token_threshold,
        enable_prefix_caching=settings.enable_prefix_caching,
        enable_chunked_prefill=chunked,
        async_scheduling=in_effect.async_scheduling,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        kv_groups=kv_groups,
        swap_blocks=int(settings.swap_space * GIB // block_bytes) if settings.preemption_mode == "swap" else 0,
        draft_tokens=speculation.num_speculative_tokens if (speculation := Speculation.of(settings)) else 0,
        max_loras=adapter_slots(settings),
    )


def adapter_slots(settings: Settings) -> int:
    if settings.lora_modules and settings.enable_lora is False:
        raise InputError("--lora-modules adds adapters, which --no-enable-lora forbids. Leave one out.")
    return min(settings.max_loras, len(settings.lora_modules or ()))


def _assumed_limits(settings: Settings) -> list[str]:
    """Warns where a preset's policies have no limit to go by. Tenants may bring their own."""
    if settings.preset == "none" or settings.tenant:
        return []
    known = {*(slo.metric for slo in parse_slos(settings.slo)), *(settings.policy_param or ())}
    return [
        f"--preset {settings.preset} has no {metrics[0].upper()} limit to go by, so it aims at {ns // NS_PER_MS:,} ms. "
        f"Give one in an SLO, or as --policy-param {kind}.{parameter}=SECONDS."
        for kind, parameter, metrics, ns in _PRESET_LIMITS
        if getattr(settings, kind) == PRESETS[settings.preset][kind] and not known & {f"{kind}.{parameter}", *metrics}
    ]


def _chunking(settings: Settings, by_default: bool, warnings: list[str]) -> bool:
    splitters = [flag_name(name) for name in ("long_prefill_token_threshold", "chunking") if settings.changed(name)]
    if not splitters:
        return by_default if settings.enable_chunked_prefill is None else settings.enable_chunked_prefill
    if PRESETS.get(settings.preset, {}).get("chunking") == settings.chunking:
        splitters = [f"--preset {settings.preset}"]
    if settings.enable_chunked_prefill is False:
        raise InputError(f"{splitters[0]} splits prompts, which --no-enable-chunked-prefill forbids.")
    if settings.enable_chunked_prefill is None and not by_default:
        warnings.append(f"{splitters[0]} turned chunked prefill on.")
    return True
