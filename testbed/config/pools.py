"""Splits a cluster's settings into pools, each of replicas that are alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from testbed.config.engines.defaults import real_block_size
from testbed.config.groups.cluster import MAX_REPLICAS
from testbed.config.settings import Settings, definitions, flag_name, settings_where
from testbed.errors import InputError

MAX_REAL_REPLICAS = 64
Role = Literal["combined", "prefill", "decode"]
_OF_A_FLEET = settings_where(lambda flag: flag.scope == "fleet")
_OF_A_REPLICA = tuple(
    name
    for name, _, flag in definitions("sim")
    if flag.group in ("Deployment", "Engine", "Policy", "Simulator") and flag.scope == "replica"
)


@dataclass(frozen=True)
class Pool:
    role: Role
    # Its `replicas` are this pool's.
    settings: Settings
    # The flag that describes it, for messages. It is empty if there is no other pool.
    flag: str = ""


def pools_of(settings: Settings) -> list[Pool]:
    """One, one for each `--pool`, or one for prefill and one for decode. Raises `InputError`."""
    layouts = [flag_name(name) for name in ("replicas", "pool", "prefill_replicas") if settings.changed(name)]
    if len(layouts) > 1:
        raise InputError(f"{layouts[0]} and {layouts[1]} each say which replicas there are. Leave one out.")
    if settings.pool:
        if settings.autoscale != "none":
            raise InputError("--autoscale cannot tell which --pool to grow. Use --replicas with it.")
        pools = [
            _pool("combined", settings, own, _OF_A_REPLICA, f"--pool {n}") for n, own in enumerate(settings.pool, 1)
        ]
    elif settings.prefill_replicas:
        # Both sides must lay out KV in one format.
        allowed = tuple(name for name in (*_OF_A_REPLICA, *_OF_A_FLEET) if name not in ("replicas", "kv_cache_dtype"))
        prefill = settings.replace(replicas=settings.prefill_replicas, speculative_config=None)
        decode = settings.replace(replicas=settings.decode_replicas)
        drafting = tuple(name for name in allowed if name != "speculative_config")
        pools = [
            _pool("prefill", prefill, settings.prefill_config or {}, drafting, "--prefill-config"),
            _pool("decode", decode, settings.decode_config or {}, allowed, "--decode-config"),
        ]
    else:
        pools = [Pool("combined", settings)]
    if sum(pool.settings.replicas for pool in pools) > 2 * MAX_REPLICAS:
        raise InputError(f"--pool: there can be at most {2 * MAX_REPLICAS:,} replicas in all.")
    return [replace(pool, settings=_autoscaled(pool, settings)) for pool in pools]


def real_pools_of(settings: Settings) -> list[Pool]:
    """Those of `testbed real` or `testbed serve`. Raises `InputError`."""
    pools = pools_of(settings)
    offered = {name for own in ("real", "serve") for name, _, _ in definitions(own)} - {
        *settings_where(lambda flag: flag.serve_mode == "simulated")
    }
    for pool in pools:
        for name in sorted(set(filter(pool.settings.changed, _OF_A_REPLICA + _OF_A_FLEET))):
            if pool.flag and name not in offered:
                raise InputError(f"{pool.flag}: {name} is only for the simulator. Leave it out.")
        check_layout(pool.settings)
    first, last = (pool.settings.replace(block_size=real_block_size(pool.settings)) for pool in (pools[0], pools[-1]))
    for name in ("block_size", "quantization", "lora_modules"):
        if getattr(first, name) != getattr(last, name):
            raise InputError(f"{flag_name(name)} must be the same for prefill and decode, or their KV is not.")
    if settings.kv_connector == "store" and settings.kv_tier != "shared":
        raise InputError("--kv-connector store needs --kv-tier shared. Add that, or leave it out.")
    if sum(pool.settings.replicas for pool in pools) > MAX_REAL_REPLICAS:
        raise InputError(f"--replicas: each is a process, and there can be {MAX_REAL_REPLICAS} in all. Run fewer.")
    return pools


def check_layout(settings: Settings) -> None:
    """Of a real engine. Raises `InputError`."""
    if settings.distributed_executor_backend != "ray" and settings.ray_address and settings.backend != "hybrid":
        raise InputError("--ray-address does nothing without --distributed-executor-backend ray. Add that.")
    if settings.distributed_executor_backend == "ray" and settings.devices_per_replica == 1:
        raise InputError("--distributed-executor-backend ray places the workers of -tp or -pp, and there are none.")
    if settings.enable_expert_parallel and (settings.replicas > 1 or settings.tensor_parallel_size == 1):
        raise InputError(
            "--enable-expert-parallel shares experts out over the -tp devices of one replica here. Give -tp, and "
            "one replica. Only `testbed sim` shares them between replicas."
        )
    check_tier(settings)


def check_tier(settings: Settings) -> None:
    if settings.kv_tier != "none" and not settings.enable_prefix_caching:
        raise InputError("--kv-tier is a prefix cache, which --no-enable-prefix-caching forbids. Leave one out.")


def _pool(role: Role, base: Settings, given: Mapping[str, Any], allowed: tuple[str, ...], flag: str) -> Pool:
    """A key such as `scheduler.ageing_s` is a policy's parameter. A pool with a policy of its own inherits none."""
    parameters = {key: value for key, value in given.items() if "." in key}
    own = base.overridden({key: value for key, value in given.items() if "." not in key}, allowed, flag)
    if own.policy_param == base.policy_param:
        inherited = (base.policy_param or {}).items()
        parameters = {key: value for key, value in inherited if key.partition(".")[0] not in given} | parameters
    else:
        parameters = (own.policy_param or {}) | parameters
    return Pool(role, own.replace(policy_param=parameters or None), flag)


def _autoscaled(pool: Pool, study: Settings) -> Settings:
    """A run starts with at least the fewest replicas."""
    settings = pool.settings
    if settings.autoscale == "none":
        return settings
    if settings.replicas < settings.min_replicas and (study.changed("replicas") or pool.role != "combined"):
        raise InputError(
            f"--min-replicas {settings.min_replicas} is above the {settings.replicas} at the start. Lower it."
        )
    if settings.max_replicas and settings.max_replicas < max(settings.min_replicas, settings.replicas):
        raise InputError(
            f"--max-replicas {settings.max_replicas} is below --min-replicas or those at the start. Raise it."
        )
    if settings.autoscale != "queue" and (settings.autoscale_target or 0) >= 1:
        raise InputError(f"--autoscale-target is a share for --autoscale {settings.autoscale}, so it must be below 1.")
    return settings.replace(replicas=max(settings.replicas, settings.min_replicas))
