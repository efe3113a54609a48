"""Finds what the metrics state outright and the deployment contradicts. A fit could hide any of it in a step's time."""

from collections.abc import Iterator

from testbed.config.pools import pools_of
from testbed.config.settings import Settings
from testbed.config.speculation import Speculation
from testbed.config.units import GIB
from testbed.cost.deployment import Deployment
from testbed.cost.memory import plan_memory
from testbed.results.report.text import percent
from testbed.studies.advising.period import Period

# What differs, and how to mend it if the metrics are the right ones.
Contradiction = tuple[str, str]
# The weights' size is an estimate, so a pool may seem to overfill a GPU by this share of its memory.
_MEMORY_SLACK = 0.05
_MAX_CONNECTOR_SHARE = 0.05


def contradictions(period: Period, settings: Settings) -> list[Contradiction]:
    """Returns the ways in which the server that wrote the metrics cannot be the one that the settings describe."""
    if period.engine != settings.engine:
        difference = f"The metrics are {period.engine}'s, and the deployment runs {settings.engine}."
        return [(difference, f"If it runs {period.engine}, give its own launch line, or --engine {period.engine}.")]
    pools = pools_of(settings)
    decoding = pools[-1].settings
    hit_rate = period.figures.get("hit_rate")
    if period.prefill_cache_config is None:
        found = [*_in_cache_config(period.cache_config, hit_rate, decoding)]
    else:
        found = [*_in_cache_config(period.prefill_cache_config, hit_rate, pools[0].settings)]
        found += _in_cache_config(period.cache_config, None, decoding)
    return list(dict.fromkeys([*found, *_in_counters(period, decoding), *_in_pool_size(period, decoding)]))


def _in_cache_config(labels: dict[str, str], hit_rate: float | None, settings: Settings) -> Iterator[Contradiction]:
    if labels.get("enable_prefix_caching") == "False" and settings.enable_prefix_caching:
        yield "The server has prefix caching off, and the deployment has it on.", _mend("--no-enable-prefix-caching")
    caches_prefixes = labels.get("enable_prefix_caching") == "True" or hit_rate
    if caches_prefixes and not settings.enable_prefix_caching:
        yield "The server has prefix caching on, and the deployment has it off.", _mend("--enable-prefix-caching")

    dtype = labels.get("cache_dtype", "")
    if dtype.startswith("fp8") and not Deployment.of(settings).fp8_kv:
        yield "The server's KV cache is FP8, and the deployment's is not.", _mend("--kv-cache-dtype fp8")
    elif dtype and not dtype.startswith("fp8") and settings.kv_cache_dtype.startswith("fp8"):
        yield f"The server's KV cache is {dtype}, and the deployment's is FP8.", _mend("--kv-cache-dtype auto")


def _in_counters(period: Period, settings: Settings) -> Iterator[Contradiction]:
    speculation = Speculation.of(settings)
    if period.draft_length and not speculation:
        yield (
            "The server speculates, and the deployment does not.",
            _mend(f"--speculative-config 'method=METHOD num_speculative_tokens={period.draft_length}'"),
        )
    elif period.draft_length and speculation and period.draft_length > speculation.num_speculative_tokens:
        yield (
            f"The server drafts {period.draft_length} tokens, and the deployment {speculation.num_speculative_tokens}.",
            _mend(f"--speculative-config num_speculative_tokens={period.draft_length}"),
        )
    if period.connector_share > _MAX_CONNECTOR_SHARE and settings.kv_tier == "none":
        yield (
            f"{percent(period.connector_share)} of prompt tokens came through a KV connector, which is not simulated.",
            "For a server that offloads KV, give --kv-tier. For a disaggregated fleet, give both sides' metrics.",
        )


def _in_pool_size(period: Period, settings: Settings) -> Iterator[Contradiction]:
    """Yields a pool that cannot fit beside the weights. A small one proves nothing, since a GPU may be shared."""
    if not period.num_blocks or "gpu" not in settings.model_fields_set or settings.step_time:
        return
    deployment = Deployment.of(settings)
    if period.block_size != deployment.kv.block_size:
        deployment = Deployment.of(settings.replace(block_size=period.block_size))
    pool_bytes = period.num_blocks * deployment.kv.block_bytes
    room_bytes = deployment.gpu.memory_bytes - plan_memory(deployment, budget=1, seqs=1).weights
    if pool_bytes - room_bytes > _MEMORY_SLACK * deployment.gpu.memory_bytes:
        yield (
            f"The server's KV pool would take {pool_bytes / GIB:.0f} GiB of each GPU, and the {deployment.gpu.name} "
            f"has {room_bytes / GIB:.0f} GiB beside the weights.",
            "The server has another GPU, parallel size, KV format, weight format or model than the deployment says.",
        )


def _mend(flag: str) -> str:
    return f"If they are this server's metrics, give {flag}."
