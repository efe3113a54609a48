"""The simulator as a back end: from settings to pools, and from those to a cluster for each run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from testbed.config.pools import Pool, Role, check_tier, pools_of
from testbed.config.settings import Settings, refuse_changed
from testbed.config.units import GIB, NS_PER_MS, NS_PER_S
from testbed.cost.overheads import with_overheads
from testbed.cost.prices import hourly_price
from testbed.cost.pricing import Pricing, price
from testbed.cost.profile import Profile
from testbed.cost.work import Work
from testbed.errors import InputError
from testbed.policy.context import PolicyContext
from testbed.policy.dispatch import seed_for
from testbed.policy.kv_cache.prefix_store import PrefixStore
from testbed.policy.oracle import OracleTrace
from testbed.policy.plugins.registry import PolicySpecs
from testbed.policy.predictor import Predictor
from testbed.policy.request import Limits
from testbed.results.metrics.drafts import draft_figures
from testbed.results.records import Period
from testbed.sim.cluster import Cluster, is_elastic
from testbed.sim.drafts import Drafting
from testbed.sim.fleet import FleetSpec
from testbed.sim.outages import planned_crashes
from testbed.sim.replica_spec import ReplicaSpec
from testbed.sim.wiring import Side, wiring_of
from testbed.studies.backends.base import BackendResult, Progress
from testbed.workload.client import Client

_NS_PER_HOUR = 3600 * NS_PER_S
_COUNTED = ("swapped_tokens", "tier_tokens", "replica_failures")


@dataclass(frozen=True)
class PricedPool:
    role: Role
    settings: Settings
    choices: PolicySpecs
    pricing: Pricing
    drafting: Drafting

    @classmethod
    def of(cls, pool: Pool, profile: Profile | None) -> "PricedPool":
        try:
            choices = PolicySpecs.of(settings := pool.settings)
            drafting = Drafting.of(settings)
            pricing = price(settings, profile, choices.chunk_by_default, drafting.proposer)
            return cls(pool.role, settings, choices, pricing, drafting)
        except InputError as error:
            raise InputError(f"{pool.flag}: {error}" if pool.flag else str(error)) from None

    @property
    def gpus_each(self) -> int:
        return int(self.pricing.hardware["count"]) // self.settings.replicas

    def context(self, seed: int, limits: Limits, future: OracleTrace | None) -> PolicyContext:
        config = self.pricing.config
        return PolicyContext(
            config, Predictor(self.pricing.cost.step_ns, config.kv_groups.window), seed, limits, future
        )

    def new_tier(self) -> PrefixStore:
        block_size = self.pricing.config.block_size
        return PrefixStore(int(self.settings.kv_tier_gib * GIB // (block_size * self.pricing.kv_bytes(1))), block_size)

    def as_json(self) -> dict[str, Any]:
        policies = {kind: choice.as_json() for kind, choice in self.choices.items()}
        sizes = {"replicas": self.settings.replicas, **self.pricing.hardware}
        deployment = None if self.settings.step_time else self.pricing.deployment
        work = deployment and asdict(Work.of(deployment))
        return {"role": self.role, **sizes, "engine": asdict(self.pricing.config), "policies": policies, "work": work}


class SimBackend:
    name = "sim"

    def __init__(self, settings: Settings, profile: Profile | None = None) -> None:
        """`profile` takes the place of the one that the settings name. Raises `InputError`."""
        if settings.backend == "sim":
            refuse_changed(settings, ["prompt_text"], "the simulator, which sees no tokens")
        self._settings = settings
        self.pools = pools = [PricedPool.of(pool, profile) for pool in pools_of(settings)]
        main = next(pool for pool in pools if pool.role != "prefill")
        self.pricing, self.choices = main.pricing, main.choices
        self.config, self.limits = main.pricing.config, asdict(main.pricing.config)
        self.kv_bytes_per_token = main.pricing.kv_bytes_per_token
        devices = dict.fromkeys(pool.pricing.hardware["device"] for pool in pools)
        self.hardware: dict[str, Any] = {
            "device": " and ".join(devices),
            "count": sum(p.pricing.hardware["count"] for p in pools),
        }
        self.warnings = list(dict.fromkeys(warning for pool in pools for warning in pool.pricing.warnings))
        self._prices = [
            hourly_price(pool.settings, pool.pricing.deployment.gpu if pool.pricing.deployment else None, set(devices))
            for pool in pools
        ]
        planned_crashes(settings, sum(pool.settings.replicas for pool in pools))
        if is_elastic(settings, [pool.settings for pool in pools]) and any(p.pricing.lockstep > 1 for p in pools):
            raise InputError(
                "Replicas that share experts cannot fail or scale one by one. Lower --expert-parallel-size."
            )
        for pool in pools:
            check_tier(pool.settings)
        if settings.kv_tier == "shared" and len({pool.settings.kv_cache_dtype for pool in pools}) > 1:
            raise InputError("--kv-tier shared needs one --kv-cache-dtype in every --pool.")

    @property
    def usd_per_hour(self) -> float | None:
        """Of the replicas at the start."""
        prices = [
            usd * pool.pricing.hardware["count"]
            for pool, (usd, _) in zip(self.pools, self._prices, strict=True)
            if usd is not None
        ]
        return sum(prices) if len(prices) == len(self.pools) else None

    def serve(self, client: Client, seed: int, progress: Progress | None = None, skip: bool = True) -> BackendResult:
        settings, pools = self._settings.replace(seed=seed), self.pools
        wants_future = any(choice.is_oracle for pool in pools for choice in pool.choices.values())
        future = client.workload.future(client.closed_loop) if wants_future else None
        limits = client.workload.tightest_limits()
        shared = pools[0].new_tier() if settings.kv_tier == "shared" else None
        context_of = [partial(pool.context, limits=limits, future=future) for pool in pools]
        replica_specs = [
            self._replica_spec(pool, own, seed, shared) for pool, own in zip(pools, context_of, strict=True)
        ]
        fleets = [[0], [1]] if settings.prefill_replicas else [list(range(len(pools)))]
        plans = [
            FleetSpec(
                [replica_specs[index] for index in own],
                pools[own[0]].choices["router"].build(context_of[own[0]](seed_for(seed, -1 - own[0]))),
                pools[own[0]].settings,
            )
            for own in fleets
        ]
        wiring = None
        if settings.prefill_replicas:
            wiring = wiring_of(settings, *(Side(pool.settings, pool.pricing) for pool in pools))
        cluster = Cluster(client, settings, plans, wiring=wiring, future=future, skip=skip, progress=progress)
        logs, periods = cluster.run(), cluster.periods()
        pool_of = {log.replica: replica_specs.index(s.replica_spec) for s in cluster.context.servers for log in s.logs}
        figures = {name: cluster.context.tally[name] for name in _COUNTED} | self._bill(periods, pool_of)
        figures |= draft_figures(cluster.context.tally, max(pool.pricing.config.draft_tokens for pool in pools))
        if links := cluster.links:
            transfer_ns = links.mean_transfer_ns
            figures["mean_kv_transfer_ms"] = None if transfer_ns is None else transfer_ns / NS_PER_MS
            figures["kv_link_utilization"] = links.utilization(max((period.end_ns for period in periods), default=0))
        described = [
            pool.as_json() | {"replica_ids": [replica for replica, own in pool_of.items() if own == index]}
            for index, pool in enumerate(pools)
        ]
        return BackendResult(logs, periods, figures, cluster.warnings, described)

    def _replica_spec(
        self, pool: PricedPool, context: Callable[[int], PolicyContext], seed: int, shared: PrefixStore | None
    ) -> ReplicaSpec:
        settings, pricing = pool.settings, pool.pricing
        return ReplicaSpec(
            pricing.config,
            with_overheads(pricing, settings, pool.drafting.cost),
            lambda replica: pool.choices.for_engine(context(seed_for(seed, replica))),
            replicas=settings.replicas,
            lockstep=pricing.lockstep,
            device=pricing.hardware["device"],
            drafting=pool.drafting,
            tier=pool.new_tier if settings.kv_tier == "host" else lambda: shared,
        )

    def _bill(self, periods: list[Period], pool_of: dict[int, int]) -> dict[str, Any]:
        """A replica's GPUs count from when it starts to load until it stops, asleep too."""
        by_state: dict[str, float] = {}
        by_pool = [0.0] * len(self.pools)
        changes: Counter[int] = Counter()
        for period in periods:
            hours = (period.end_ns - period.start_ns) * self.pools[pool_of[period.replica]].gpus_each / _NS_PER_HOUR
            by_state[period.state] = by_state.get(period.state, 0) + hours
            by_pool[pool_of[period.replica]] += hours
            if period.state != "asleep":
                changes.update({period.start_ns: 1, period.end_ns: -1})
        replicas = peak = 0
        for _, change in sorted(changes.items()):
            peak = max(peak, replicas := replicas + change)
        prices = [usd for usd, _ in self._prices if usd is not None]
        cost = sum(map(float.__mul__, by_pool, prices)) if len(prices) == len(by_pool) else None
        return {
            "gpu_hours": sum(by_pool),
            "gpu_hours_by_state": by_state,
            "peak_replicas": peak,
            "cost_usd": cost,
            "price_assumed": any(assumed for _, assumed in self._prices),
        }
