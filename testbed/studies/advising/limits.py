"""Finds what stops a deployment from serving more: the SLO that breaks first, and the resource behind that."""

from dataclasses import replace
from typing import NamedTuple, cast

from testbed.config.settings import Settings
from testbed.results.metrics.holding import KEEPING_UP
from testbed.results.records import Records
from testbed.results.report.text import percent
from testbed.results.steps import span_duration_ns
from testbed.studies.advising.summary import Limit
from testbed.studies.backends.simulated import SimBackend, SimPool
from testbed.studies.search.probe import Probe

# A limit of the engine is named if requests wait at it for this share of the time in which any wait.
_MIN_SHARE_AT_LIMIT = 0.4
_MIN_WAITING_SHARE = 0.01
_FULL_POOL = 0.9
_MIN_PREEMPTED_SHARE = 0.02
_BUSY_LINK = 0.8


class LimitJob(NamedTuple):
    """The input of `find_limit`."""

    settings: Settings
    # A rate at which the SLOs are missed.
    rate: float
    requests: int


def find_limit(job: LimitJob) -> Limit:
    """Simulates the deployment past its capacity, and looks at what the time goes to."""
    probe = Probe("sim", job.settings)
    run = probe(job.rate, job.requests)
    missed = {name: pressure for name, pressure in run.pressures.items() if pressure > 0 and name != KEEPING_UP}
    slo = max(missed, key=missed.__getitem__, default=run.worst_limit)
    is_about_gaps = "_itl<" in slo or "_tpot<" in slo
    records = probe.last_result.records
    pools = cast(SimBackend, probe.backend).pools
    if not job.settings.prefill_replicas:
        resource, text = _resource(records, pools[0], is_about_gaps)
        return {"slo": slo, "resource": resource, "text": text}
    if (share := run.summary.get("kv_link_utilization") or 0) >= _BUSY_LINK:
        return {"slo": slo, "resource": "kv_link", "text": f"A KV link is busy for {percent(share)} of the time."}
    # Full decode replicas also make prompts queue, so the side that limits is the one whose doubling helps more.
    pool = pools[1] if is_about_gaps else min(pools, key=lambda pool: _pressure_if_doubled(job, pool))
    # Prefill replicas have the first ids.
    rows = (records.steps["replica"] < job.settings.prefill_replicas) == (pool.role == "prefill")
    records = replace(records, steps={name: column[rows] for name, column in records.steps.items()})
    resource, text = _resource(records, pool, is_about_gaps)
    return {"slo": slo, "resource": resource, "side": pool.role, "text": f"It is the {pool.role} side. {text}"}


def _pressure_if_doubled(job: LimitJob, pool: SimPool) -> float:
    settings = job.settings.replace(**{f"{pool.role}_replicas": 2 * pool.settings.replicas})
    run = Probe("sim", settings)(job.rate, job.requests)
    return max(run.limit_pressures, default=run.pressure)


def _resource(records: Records, pool: SimPool, is_about_gaps: bool) -> tuple[str, str]:
    config = pool.resolved_replica.config
    steps = records.steps
    busy_ns = span_duration_ns(*(steps[name].astype(float) for name in ("steps", "duration_ns", "growth_ns")))
    waiting_ns = busy_ns * (steps["waiting"] > 0)
    preempted_share = float((records.requests["preemptions"] > 0).mean())
    if preempted_share >= _MIN_PREEMPTED_SHARE and pool.role != "prefill":
        return "kv_cache", f"The KV pool fills up, and {percent(preempted_share)} of requests are preempted."
    if not is_about_gaps and waiting_ns.sum() > _MIN_WAITING_SHARE * busy_ns.sum():
        budget = config.max_num_batched_tokens
        seqs = config.max_num_seqs
        limits = {
            "max_num_seqs": (steps["running"] >= seqs, f"a place within --max-num-seqs {seqs}"),
            "kv_cache": (steps["used_blocks"] >= _FULL_POOL * config.num_blocks, "room in the KV pool"),
            "max_num_batched_tokens": (
                steps["prefill_tokens"].astype(int) + steps["decode_tokens"] >= budget,
                f"room in steps that fill --max-num-batched-tokens {budget}",
            ),
        }
        for resource, (rows, name) in limits.items():
            if waiting_ns @ rows >= _MIN_SHARE_AT_LIMIT * waiting_ns.sum():
                return resource, f"Requests queue for {name}."
    if pool.role == "decode":
        return "decode", "Its steps slow as batches grow."
    prefill_share = float(busy_ns @ (steps["prefill_tokens"] > 0) / max(1, busy_ns.sum()))
    longest = int(steps["prefill_tokens"].max(initial=0))
    if prefill_share > 0.5 or (is_about_gaps and prefill_share > 0.1):
        return "prefill", f"Steps with prompts, of up to {longest:,} tokens, take {percent(prefill_share)} of the time."
    return "decode", f"Steps that only decode take {percent(1 - prefill_share)} of the time, and slow as batches grow."
