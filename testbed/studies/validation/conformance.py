"""The check that a policy's author runs: random small engines and loads, with the invariants held throughout."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from testbed.config.engine import EngineConfig, KVGroups
from testbed.config.settings import Settings, parse_settings
from testbed.config.units import NS_PER_MS
from testbed.cost.measured_steps import MeasuredSteps
from testbed.cost.profile import StepTimes
from testbed.errors import InputError, PolicyError
from testbed.policy.context import PolicyContext
from testbed.policy.plugins.built_in import KINDS
from testbed.policy.plugins.guard import Guard
from testbed.policy.plugins.registry import Policies, PolicySpecs
from testbed.policy.predictor import Predictor
from testbed.policy.request import Limits
from testbed.results.records import ABORTED, Records, collect
from testbed.sim.cluster import Cluster
from testbed.sim.fleet import FleetSpec
from testbed.sim.replica_spec import ReplicaSpec
from testbed.studies.backends.base import workload_info
from testbed.workload.client import Client
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

CASES = 60
_LONGEST = 128
_CLUSTERS: list[dict[str, Any]] = [
    {},
    {"replicas": 3},
    {"replicas": 3, "mtbf": "2s", "cold_start": "200ms", "retries": 1},
]
_RERUNS = 30
_COST = MeasuredSteps(
    StepTimes(tokens=[(1, 4e6), (256, 60e6)], sampled=[(1, 1e5)], context_token_ns=2e3, prefill_pair_ns=100)
)


@dataclass(frozen=True)
class Case:
    seed: int
    config: EngineConfig
    workload: Workload
    settings: Settings


def check_policy(*, cases: int = CASES, **settings: Any) -> list[str]:
    """Checks the policies that the keyword arguments name, as in `scheduler="mine.py:Mine"`, with `policy_param`.

    Returns what held. Raises `PolicyError` at the first fault, and `InputError` for a bad argument.
    """
    for name in settings:
        if name not in (*KINDS, "policy_param"):
            raise InputError(f"The check takes only policies and their parameters, not {name}.")
    choices = PolicySpecs.of(parse_settings("sim", settings))
    named = [choice for kind, choice in choices.items() if kind in settings]
    if not named:
        raise InputError("Name a policy to check, as in --scheduler mine.py:Mine.")
    labels = " with ".join(f"--{choice.kind} {choice.name}" for choice in named)
    for case in _cases(cases):
        try:
            ours = _run(case, choices)
            skipping_matters = _differ(ours, _run(case, choices, single_steps=True))
            # Two runs of a random policy can agree by chance, so skipping is blamed only after many.
            if any(_differ(ours, _run(case, choices)) for _ in range(_RERUNS if skipping_matters else 1)):
                raise PolicyError(f"{labels}: one seed gave two results. Take random numbers from context.seed.")
            if skipping_matters:
                raise PolicyError(f"{labels}: skipping steps changed the result. Remove `skips_steps = True`.")
        except PolicyError as error:
            raise PolicyError(f"{error} This was case {case.seed}: {case.config}") from error
    return [
        f"In {cases} random cases with preemption, eviction, aborts and replica failures:",
        "every answer was a valid one, and nothing that a policy may only read was changed",
        "every request ended exactly once, and every block came back",
        "one seed gave one result, with skipped steps and with single ones",
    ]


def _cases(count: int) -> Iterator[Case]:
    for seed in range(count):
        rng = random.Random(seed)
        block_size, chunked = rng.choice([1, 4, 16]), rng.random() < 0.8
        budget = rng.choice([8, 32, _LONGEST]) if chunked else _LONGEST
        groups = KVGroups(1, 1, 24) if rng.random() < 0.15 else KVGroups()
        config = EngineConfig(
            max_num_batched_tokens=budget,
            max_num_seqs=rng.choice([1, 4, 16]),
            max_model_len=_LONGEST,
            num_blocks=rng.choice([1, 2, 3, 12]) * groups.blocks_for(_LONGEST, budget, block_size),
            block_size=block_size,
            enable_chunked_prefill=chunked,
            async_scheduling=rng.random() < 0.6,
            pipeline_parallel_size=rng.choice([1, 1, 1, 2]),
            kv_groups=groups,
            swap_blocks=rng.choice([0, 0, 64]),
        )
        tenants = [
            "name=chat priority=0 turns=1-3 turn_len=1-12 think_time=0s-200ms output_len=1-20 slo=p99_ttft<200ms",
            "name=batch priority=1 num_prefixes=3 max_tokens=48 slo=p90_e2e<2s,p99_itl<12ms",
        ]
        load = {"input_len": "1-70", "output_len": "1-60", "shared_prefix_len": 24, "tenant": tenants}
        cluster = rng.choice(_CLUSTERS)
        settings = parse_settings("sim", load | cluster | {"seed": seed})
        workload = LoadSource(settings).workload(rng.choice([5, 20, 200]), seed, 40)
        aborts_ms = np.array([rng.randint(0, 300) if rng.random() < 0.1 else -1 for _ in range(len(workload))])
        yield Case(seed, config, replace(workload, abort_after_ns=aborts_ms * NS_PER_MS), settings)


def _run(case: Case, choices: PolicySpecs, single_steps: bool = False) -> Records:
    client = Client(case.workload)
    future = case.workload.future(False)
    predictor = Predictor(_COST.step_ns, case.config.kv_groups.window)
    context = PolicyContext(case.config, predictor, case.seed, Limits(itl_ns=12 * NS_PER_MS), future)

    def policies(replica: int) -> Policies:
        made = choices.for_engine(context)
        for policy in made:
            if isinstance(policy, Guard):
                policy.thorough = True
        if single_steps:
            setattr(made.scheduler, "skips_steps", False)  # noqa: B010
        return made

    replica_spec = ReplicaSpec(case.config, _COST, policies, case.settings.replicas)
    plan = FleetSpec([replica_spec], choices["router"].build(context), case.settings)
    cluster = Cluster(client, case.settings, [plan], future=future, skip=not single_steps)
    records = collect(cluster.run(), workload_info(client))
    for scheduler in (own for server in cluster.context.servers for own in server.engine.schedulers):
        if faults := scheduler.integrity_errors() or ["blocks are still held"] * (
            scheduler.pool.free < case.config.num_blocks
        ):
            raise PolicyError(f"After the run, {faults[0]}.")
    requests = records.requests
    if (requests["output_tokens"] > requests["wanted_tokens"])[requests["ending"] < ABORTED].any():
        raise PolicyError("A request got more tokens than it asked for.")
    return records


def _differ(ours: Records, theirs: Records) -> bool:
    return any(not np.array_equal(values, theirs.requests[name]) for name, values in ours.requests.items())
