"""The simulator as a back end: from settings to pools, and from those to a cluster for each run."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING

from testbed.config.engines.registry import engine_profile
from testbed.config.pools import Pool, Role, check_tier, pools_of
from testbed.config.settings import Settings, refuse_changed
from testbed.config.units import GIB, NS_PER_MS
from testbed.cost.overheads import OverheadCost
from testbed.cost.prices import hourly_price
from testbed.cost.profile import Profile
from testbed.cost.resolved_replica import ResolvedReplica, resolve_replica
from testbed.cost.scaled import ScaledCost
from testbed.cost.step_cost import StepCost
from testbed.cost.work import Work
from testbed.errors import InputError
from testbed.json_types import Json
from testbed.policy.admission.prefill_balance import PrefillBalance
from testbed.policy.context import PolicyContext
from testbed.policy.dispatch import seed_for
from testbed.policy.kv_cache.prefix_store import PrefixStore
from testbed.policy.oracle import OracleTrace
from testbed.policy.plugins.registry import Policies, PolicySpecs
from testbed.policy.predictor import Predictor
from testbed.policy.recording import PolicyRecorder, RecordedPoints
from testbed.policy.request import Limits
from testbed.results.metrics.drafts import draft_figures
from testbed.results.migrations import migration_figures
from testbed.results.records import Period
from testbed.results.replica_log import ReplicaLog
from testbed.sim.cluster import Cluster, is_elastic
from testbed.sim.drafts import Drafting
from testbed.sim.fleet import FleetSpec
from testbed.sim.outages import planned_crashes
from testbed.sim.replica_spec import ReplicaSpec
from testbed.studies.backends.base import BackendResult, Progress, held_figures, hours_of
from testbed.studies.backends.prompt_budget import resolve_for_load
from testbed.workload.client import Client

if TYPE_CHECKING:
    from testbed.cost.layers.encoder import EncoderCost
    from testbed.sim.migration import LinksBetween

_COUNTED = ("swapped_tokens", "tier_tokens", "replica_failures")
_COUNTED_WITH_IMAGES = ("encoded_images", "encoder_steps", "encoder_cache_hits")


@dataclass(frozen=True)
class SimPool:
    """One kind of replica, with its policies and its cost model."""

    role: Role
    settings: Settings
    choices: PolicySpecs
    resolved_replica: ResolvedReplica
    drafting: Drafting

    @classmethod
    def of(cls, pool: Pool, profile: Profile | None) -> "SimPool":
        """Raises `InputError`, which names the flag that the pool came from."""
        try:
            choices = PolicySpecs.of(pool.settings)
            drafting = Drafting.of(pool.settings)
            resolved_replica = resolve_for_load(
                pool, lambda settings: resolve_replica(settings, profile, choices.chunk_by_default, drafting.proposer)
            )
            return cls(pool.role, pool.settings, choices, resolved_replica, drafting)
        except InputError as error:
            raise InputError(f"{pool.flag}: {error}" if pool.flag else str(error)) from None

    @property
    def gpus(self) -> int:
        return int(self.resolved_replica.hardware["count"])

    @property
    def gpus_per_replica(self) -> int:
        return self.gpus // self.settings.replicas

    def policy_context(self, seed: int, cost: StepCost, limits: Limits, future: OracleTrace | None) -> PolicyContext:
        """Returns what the pool's policies are given. They predict steps by `cost`."""
        config = self.resolved_replica.config
        overrun = self.resolved_replica.spread.overrun
        predictor = Predictor(cost.step_ns, config.kv_groups.window, lambda: overrun)
        return PolicyContext(config, predictor, seed, limits, future)

    def new_tier(self) -> PrefixStore:
        """Returns an empty second KV tier of `--kv-tier-gib`."""
        block_size = self.resolved_replica.config.block_size
        block_bytes = block_size * self.resolved_replica.kv_bytes(1)
        return PrefixStore(int(self.settings.kv_tier_gib * GIB // block_bytes), block_size)

    def new_balance(self) -> PrefillBalance | None:
        """Returns the rule of `--attn-dp-balance` for one engine, if that is on."""
        settings = self.settings
        if not settings.attn_dp_balance:
            return None
        return PrefillBalance(settings.attn_dp_timeout_iters, settings.attn_dp_batching_wait_iters)

    def as_json(self, replica_ids: list[int]) -> Json:
        """Describes the pool for `run.json`."""
        work = None
        if self.resolved_replica.deployment and not self.settings.step_time:
            work = asdict(Work.of(self.resolved_replica.deployment))
        return {
            "role": self.role,
            "replicas": self.settings.replicas,
            **self.resolved_replica.hardware,
            "engine": asdict(self.resolved_replica.config),
            "policies": {kind: policy.as_json() for kind, policy in self.choices.items()},
            "work": work,
            "lockstep": self.resolved_replica.lockstep,
            "replica_ids": replica_ids,
        }


def _pool_warnings(pools: list[SimPool]) -> list[str]:
    """Returns each pool's warnings once. One that concerns only the prefill or the decode side says which."""
    warnings = []
    for pool in pools:
        for warning in pool.resolved_replica.warnings:
            is_general = all(warning in other.resolved_replica.warnings for other in pools)
            if is_general or pool.role not in ("prefill", "decode"):
                warnings.append(warning)
            else:
                warnings.append(f"{pool.role.capitalize()} replicas: {warning}")
    return list(dict.fromkeys(warnings))


class SimBackend:
    """Simulates runs of one deployment."""

    name = "sim"

    def __init__(self, settings: Settings, profile: Profile | None = None) -> None:
        """`profile` takes the place of the one that the settings name. Raises `InputError`."""
        if settings.backend == "sim":
            refuse_changed(settings, ["prompt_text"], "the simulator, which sees no tokens")
        self._settings = settings
        self.pools = pools = [SimPool.of(pool, profile) for pool in pools_of(settings)]
        decoding_pool = next(pool for pool in pools if pool.role != "prefill")
        self.resolved_replica = decoding_pool.resolved_replica
        self.choices = decoding_pool.choices
        self.config = self.resolved_replica.config
        self.limits = asdict(self.config)
        self.kv_bytes_per_token = self.resolved_replica.kv_bytes_per_token
        devices = dict.fromkeys(pool.resolved_replica.hardware["device"] for pool in pools)
        self.hardware: Json = {"device": " and ".join(devices), "count": sum(pool.gpus for pool in pools)}
        self.warnings = _pool_warnings(pools)

        # For each pool, the price of a GPU for an hour.
        self._gpu_prices: list[float | None] = []
        self._is_price_assumed = False
        for pool in pools:
            gpu = pool.resolved_replica.deployment.gpu if pool.resolved_replica.deployment else None
            usd, is_assumed = hourly_price(pool.settings, gpu, set(devices))
            self._gpu_prices.append(usd)
            self._is_price_assumed |= is_assumed
        _check_cluster(settings, pools)
        self._time_factors: tuple[float, float] | None = None

    def scaled(self, step_factor: float, front_end_factor: float) -> "SimBackend":
        """Returns the same deployment, with steps and a front end that take so many times as long as predicted."""
        backend = copy.copy(self)
        backend._time_factors = (step_factor, front_end_factor)
        return backend

    @property
    def usd_per_hour(self) -> float | None:
        """The price of the replicas at the start, or None if some GPU has no price."""
        return self._cost_usd([pool.gpus for pool in self.pools])

    def serve(self, client: Client, seed: int, progress: Progress | None = None, skip: bool = True) -> BackendResult:
        """Simulates a run. Without `skip`, every decode step is simulated by itself."""
        settings = self._settings.replace(seed=seed)
        pools = self.pools
        future = None
        if any(policy.is_oracle for pool in pools for policy in pool.choices.values()):
            future = client.workload.future(client.closed_loop)
        limits = client.workload.tightest_limits()
        shared_tier = pools[0].new_tier() if settings.kv_tier == "shared" else None
        contexts = []
        specs = []
        # With the id of their replica, which has several if it restarts.
        recorders: list[tuple[int, PolicyRecorder]] = []
        for pool in pools:
            encoder = pool.resolved_replica.encoder_cost() if client.workload.images else None
            predicted_cost = self._whole_cost(pool.resolved_replica.cost, encoder)
            contexts.append(partial(pool.policy_context, cost=predicted_cost, limits=limits, future=future))
            cost = self._whole_cost(pool.drafting.step_cost(pool.resolved_replica, pool.settings), encoder)
            spec = _replica_spec(pool, contexts[-1], seed, shared_tier, cost, recorders)
            specs.append(self._with_scaled_api_server(spec))

        def fleet_spec(first: int, replica_specs: list[ReplicaSpec]) -> FleetSpec:
            # A fleet has the policies of its first pool. Replicas take their seeds from 0 up, and fleets from -1 down.
            context = contexts[first](seed_for(seed, -1 - first))
            policies = pools[first].choices.for_fleet(context, only_decodes=pools[first].role == "decode")
            recorders.append((-1 - first, policies.recorder))
            return FleetSpec(replica_specs, policies, pools[first].settings)

        if settings.prefill_replicas:
            from testbed.sim.kv_links import Side, kv_links_of

            fleets = [fleet_spec(index, [spec]) for index, spec in enumerate(specs)]
            kv_links = kv_links_of(settings, *(Side(pool.settings, pool.resolved_replica) for pool in pools))
        else:
            fleets = [fleet_spec(0, specs)]
            kv_links = None
        cluster = Cluster(
            client,
            settings,
            fleets,
            kv_links=kv_links,
            migration_links=self._migration_links(specs),
            future=future,
            skip=skip,
            progress=progress,
        )
        logs = cluster.run()
        result = self._result(cluster, logs, specs)
        if client.workload.images:
            result.figures.update({name: cluster.context.tally[name] for name in _COUNTED_WITH_IMAGES})
        return result._replace(recorded=[RecordedPoints(replica, recorder.points()) for replica, recorder in recorders])

    def _migration_links(self, specs: list[ReplicaSpec]) -> "LinksBetween | None":
        """Returns the links between the replicas of any two pools, if there is a migration policy."""
        if self._settings.migration == "none":
            return None
        from testbed.sim.kv_links import Side, kv_links_of

        sides = [Side(pool.settings, pool.resolved_replica) for pool in self.pools]
        side_of = dict(zip(specs, sides, strict=True))
        return cache(
            lambda source, target: kv_links_of(self._settings, side_of[source], side_of[target], all_sides=sides)
        )

    def _whole_cost(self, cost: StepCost, encoder: "EncoderCost | None") -> StepCost:
        """Adds the time of encoding images to a pool's steps, and scales them. Other runs are spared the calls."""
        if encoder:
            cost = OverheadCost(cost, encoder=encoder)
        if self._time_factors:
            cost = ScaledCost(cost, *self._time_factors)
        return cost

    def _with_scaled_api_server(self, spec: ReplicaSpec) -> ReplicaSpec:
        if not self._time_factors:
            return spec
        _, factor = self._time_factors
        return replace(spec, api_server=spec.api_server.scaled(factor))

    def _result(self, cluster: Cluster, logs: list[ReplicaLog], specs: list[ReplicaSpec]) -> BackendResult:
        periods = cluster.periods()
        pool_of_replica = {}
        for server in cluster.context.servers:
            for log in server.logs:
                pool_of_replica[log.replica] = specs.index(server.replica_spec)
        tally = cluster.context.tally
        figures: Json = {name: tally[name] for name in _COUNTED}
        figures |= self._bill(periods, pool_of_replica)
        figures |= draft_figures(tally, max(pool.resolved_replica.config.draft_tokens for pool in self.pools))
        if self._settings.migration != "none":
            figures |= migration_figures([request for log in logs for request in log.migrated], tally)
        if links := cluster.links:
            transfer_ns = links.mean_transfer_ns
            figures["mean_kv_transfer_ms"] = None if transfer_ns is None else transfer_ns / NS_PER_MS
            figures["kv_link_utilization"] = links.utilization(max((period.end_ns for period in periods), default=0))
        pools = [
            pool.as_json([replica for replica in pool_of_replica if pool_of_replica[replica] == index])
            for index, pool in enumerate(self.pools)
        ]
        return BackendResult(logs, periods, figures, cluster.warnings, pools, prefill_ends=cluster.prefill_ends)

    def _bill(self, periods: list[Period], pool_of_replica: dict[int, int]) -> Json:
        """Adds up GPU hours and their cost. A replica counts from when it starts to load until it stops, asleep too."""
        hours = [hours_of(period, self.pools[pool_of_replica[period.replica]].gpus_per_replica) for period in periods]
        hours_by_pool = [0.0] * len(self.pools)
        for period, period_hours in zip(periods, hours, strict=True):
            hours_by_pool[pool_of_replica[period.replica]] += period_hours
        return {
            **held_figures(periods, hours),
            "cost_usd": self._cost_usd(hours_by_pool),
            "price_assumed": self._is_price_assumed,
        }

    def _cost_usd(self, gpu_hours_by_pool: Sequence[float]) -> float | None:
        prices = [usd for usd in self._gpu_prices if usd is not None]
        if len(prices) < len(self.pools):
            return None
        return sum(hours * usd for hours, usd in zip(gpu_hours_by_pool, prices, strict=True))


def _check_cluster(settings: Settings, pools: list[SimPool]) -> None:
    """Raises `InputError` for failures, scaling or a KV tier that these pools cannot have."""
    planned_crashes(settings, sum(pool.settings.replicas for pool in pools))
    shares_experts = any(pool.resolved_replica.lockstep > 1 for pool in pools)
    if shares_experts and is_elastic(settings, [pool.settings for pool in pools]):
        raise InputError(
            "Replicas that share experts cannot fail or scale one by one. Leave out --attn-dp-size, or lower "
            "--expert-parallel-size."
        )
    if shares_experts and settings.migration != "none":
        raise InputError(
            "--migration cannot move requests between replicas that share experts. Leave out --attn-dp-size, or lower "
            "--expert-parallel-size."
        )
    for pool in pools:
        check_tier(pool.settings)
    if settings.kv_tier == "shared" and len({pool.settings.kv_cache_dtype for pool in pools}) > 1:
        raise InputError("--kv-tier shared needs one --kv-cache-dtype in every --pool.")


def _replica_spec(
    pool: SimPool,
    context: Callable[[int], PolicyContext],
    seed: int,
    shared_tier: PrefixStore | None,
    cost: StepCost,
    recorders: list[tuple[int, PolicyRecorder]],
) -> ReplicaSpec:
    """Returns what a pool's replicas are made from. `context` gives the policies' context for a seed.

    Each replica that starts adds its id and its policies' recorder to `recorders`.
    """

    def new_policies(replica: int) -> Policies:
        policies = pool.choices.for_engine(context(seed_for(seed, replica)))
        recorders.append((replica, policies.recorder))
        return policies

    settings = pool.settings
    resolved_replica = pool.resolved_replica
    return ReplicaSpec(
        resolved_replica.config,
        cost,
        new_policies,
        replicas=settings.replicas,
        lockstep=resolved_replica.lockstep,
        balance=pool.new_balance,
        device=resolved_replica.hardware["device"],
        drafting=pool.drafting,
        tier=pool.new_tier if settings.kv_tier == "host" else lambda: shared_tier,
        api_server=resolved_replica.api_server,
        has_api_server_per_rank=engine_profile(settings).has_api_server_per_rank,
        spread=resolved_replica.spread,
        predictor=context(seed).predictor,
    )
