"""Names what limits a run: the resource of which more would make its requests faster."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.config.units import NS_PER_MS
from testbed.dashboards.focus import Focus, focus_of
from testbed.dashboards.run_records import RunRecords
from testbed.dashboards.waits import (
    BATCH_LIMITS,
    RUNNING_STEP,
    Resource,
    WaitCause,
    admission_limits,
    elapsed_ns,
    waits_ns,
)
from testbed.results.metrics.holding import MAX_LOST_SHARE
from testbed.results.report.text import percent

# Waiting is named once it takes this share of the time.
_MIN_WAIT_SHARE = 0.1
# A limit on the batch is named only if a larger batch would share this much of the steps' time. Doubling it then
# gets about a sixth more done. Below that the device is saturated, and the queue would only move.
_MIN_SHARED_TIME = 0.28
# A replica that works for this share of the time has none to spare.
_FULL_UTILIZATION = 0.8
# With this share of requests preempted, the p99 is one of them.
_MIN_PREEMPTED_SHARE = 0.01
# With disaggregation, one pool decides the TTFT and the other the gaps between tokens.
_UNRELATED_ROLE = {"ttft": "decode", "tpot": "prefill", "itl": "prefill"}
# For each pool's index, how much each row of its steps counts.
_StepWeights = Mapping[int, NDArray[Any]]


class Bottleneck(NamedTuple):
    resource: Resource
    explanation: str


def find_bottleneck(records: RunRecords) -> Bottleneck:
    """Looks at lost requests first, then at what requests wait for longest, and then at the steps."""
    lost_share = (~records.completed).mean()
    if lost_share >= MAX_LOST_SHARE:
        return Bottleneck("other", f"{percent(lost_share)} of requests get no answer: {_loss_reason(records)}")
    if records.run.is_remote:
        return Bottleneck("other", _explain_remote_run(records))
    focus = focus_of(records)
    return _bottleneck_in_waiting(records, focus) or _bottleneck_in_steps(records, focus)


def _loss_reason(records: RunRecords) -> str:
    for warning in records.run.summary["warnings"]:
        if "were rejected: " in warning or " failed: " in warning:
            _, _, reason = warning.partition(": ")
            return reason
    return "lost."


def _explain_remote_run(records: RunRecords) -> str:
    """Says what little can be seen from outside a server."""
    requests = records.requests

    def total_until_ns(column: str) -> float:
        return float((requests[column] - requests["due_ns"])[records.completed].sum(dtype=float))

    total_ns = total_until_ns("finish_ns")
    ttft_ns = total_until_ns("first_token_ns")
    in_client_ns = total_until_ns("sent_ns")
    subject = "The backlog keeps growing, and requests" if records.run.summary["steady"] is False else "Requests"
    text = f"{subject} spend {percent(ttft_ns / total_ns)} of their time before the first token"
    if in_client_ns > _MIN_WAIT_SHARE * total_ns:
        text += f", and {percent(in_client_ns / total_ns)} before they even leave the client"
    return f"{text}."


def _bottleneck_in_waiting(records: RunRecords, focus: Focus) -> Bottleneck | None:
    """Names what the requests in focus wait for, or returns None if their waiting hardly matters."""
    waits = waits_ns(records, focus)
    waited_ns = sum(waits.values())
    wait_share = min(1, waited_ns / max(1, focus.total_ns(focus.start_column, focus.end_column)))
    if _misses_only_by_waiting(focus, waited_ns):
        min_shared = _MIN_SHARED_TIME
    elif wait_share > _MIN_WAIT_SHARE:
        # A larger batch makes steps longer, which takes back much of a short wait.
        min_shared = max(_MIN_SHARED_TIME, _MIN_WAIT_SHARE / wait_share)
    else:
        return None
    cause = _root_cause(records, focus, waits, min_shared)
    return Bottleneck(cause.resource, f"{focus.opening.format(percent(wait_share))} waiting, mostly {cause.phrase}.")


def _bottleneck_in_steps(records: RunRecords, focus: Focus) -> Bottleneck:
    """Names what the steps of the requests in focus spend their time on."""
    weights = _steps_running_in(records, focus)
    resource, explanation = _step_bottleneck(records, weights)
    if records.run.summary["steady"] is False:
        return Bottleneck(resource, f"The engine falls behind, and ever more requests run at once: {explanation}.")
    if focus.slo:
        return Bottleneck(resource, f"{focus.title} misses its limit because steps are too long: {explanation}.")
    if _is_saturated(records, weights):
        text = f"The {_device(records)} is saturated, and requests share long steps: {explanation}."
    else:
        text = f"Requests hardly wait, so the length of steps sets their latency: {explanation}."
    preempted_share = (records.requests["preemptions"] > 0).mean()
    if preempted_share >= _MIN_PREEMPTED_SHARE:
        text += f" The tail also suffers from a full KV cache, which preempts {percent(preempted_share)} of requests."
    return Bottleneck(resource, text)


def _misses_only_by_waiting(focus: Focus, waited_ns: float) -> bool:
    """Says whether the requests in focus would meet their SLO if they did not wait."""
    if focus.slo is None or not waited_ns:
        return False
    if focus.metric == "itl":
        stalled_ns = focus.requests["max_gap_ns"][focus.requests["preemptions"] > 0]
        return focus.slo.quantile == 1 and bool((stalled_ns > focus.slo.limit_ns).any())
    latency_ns = float(np.nansum(focus.requests[f"{focus.metric}_ms"])) * NS_PER_MS
    total_ns = focus.total_ns(focus.start_column, focus.end_column)
    return latency_ns * (1 - waited_ns / total_ns) <= focus.slo.limit_ns * focus.count


def _root_cause(records: RunRecords, focus: Focus, waits: Mapping[WaitCause, float], min_shared: float) -> WaitCause:
    """Follows the longest wait to the resource behind it. A queue forms at a limit whatever it is that is slow."""
    cause = max(waits, key=lambda cause: waits[cause])
    if cause.resource == "client":
        cause = _cause_behind_client(records, cause)
    if records.prefill_replicas:
        cause = _cause_behind_prefill(records, focus, waits, cause)
    if cause == RUNNING_STEP:
        resource, explanation = _step_bottleneck(records, _steps_waited_for(records, focus, "sent_ns", "admitted_ns"))
        return WaitCause(resource, f"{cause.phrase}: {explanation}")
    if cause.resource not in (*BATCH_LIMITS, "client"):
        return cause
    congested = _congested_steps(records, focus, cause)
    shared = _shared_by_a_larger_batch(records, cause, congested)
    if shared >= min_shared:
        return cause
    resource, explanation = _step_bottleneck(records, congested)
    if shared >= _MIN_SHARED_TIME or resource == "overhead":
        return WaitCause(resource, f"behind slow steps: {explanation}")
    return WaitCause(resource, f"because the {_device(records)} is saturated: {explanation}")


def _cause_behind_client(records: RunRecords, client: WaitCause) -> WaitCause:
    """Looks for a limit of the engine that is mostly reached. More clients would then gain nothing."""
    for pool_index, (_, steps, _) in enumerate(records.by_pool):
        times_ns = elapsed_ns(records, pool_index)
        half_ns = times_ns.sum() / 2
        has_queue = steps["waiting"] > 0
        for cause, rows in admission_limits(records, pool_index):
            if times_ns[rows & has_queue].sum() > half_ns:
                return cause
            # With no queue, the policies hold nothing back.
            if cause.resource != "other" and times_ns[rows].sum() > half_ns:
                return client._replace(phrase=f"{client.phrase}, and more would wait {cause.phrase}")
    return client


def _cause_behind_prefill(
    records: RunRecords, focus: Focus, waits: Mapping[WaitCause, float], cause: WaitCause
) -> WaitCause:
    """Blames the KV link or the decode replicas if they are what holds up the prefill replicas or the clients.

    A request keeps its prefill replica's blocks, and its client, while it waits for either.
    """
    downstream = [
        other for other in waits if other.resource == "kv_link" or records.pools[other.pool_index]["role"] == "decode"
    ]
    may_be_held_up = cause == RUNNING_STEP or cause.resource in ("kv_cache", "client")
    if cause in downstream or not may_be_held_up:
        return cause
    released_at = "finish_ns" if cause.resource == "client" else "first_token_ns"
    if sum(waits[other] for other in downstream) > focus.total_ns("admitted_ns", released_at) / 2:
        return max(downstream, key=lambda other: waits[other])
    return cause


def _utilization(records: RunRecords, pool_index: int) -> float:
    replicas = len(records.pools[pool_index]["replica_ids"])
    return float(elapsed_ns(records, pool_index).sum() / (records.end_ns * replicas))


def _is_saturated(records: RunRecords, weights: _StepWeights) -> bool:
    """Says whether some pool is hardly ever idle, and would gain little from larger batches."""
    for pool_index, row_weights in weights.items():
        _, steps, busy_ns = records.by_pool[pool_index]
        counts = row_weights * steps["weight"]
        shares_little = counts @ records.step_times[pool_index].shared < _MIN_SHARED_TIME * (counts @ busy_ns)
        if shares_little and _utilization(records, pool_index) > _FULL_UTILIZATION:
            return True
    return False


def _congested_steps(records: RunRecords, focus: Focus, cause: WaitCause) -> _StepWeights:
    """Picks the steps, of one pool, during which the queue in question stood."""
    if cause.resource == "client":
        weights = _steps_waited_for(records, focus, "due_ns", "sent_ns")
        busiest = max(weights, key=lambda pool_index: _utilization(records, pool_index))
        return {busiest: weights[busiest]}
    return {cause.pool_index: records.by_pool[cause.pool_index].steps["waiting"] > 0}


def _shared_by_a_larger_batch(records: RunRecords, cause: WaitCause, congested: _StepWeights) -> float:
    """Returns the share of the steps' time that more requests would share. Twice the batch saves half of it."""
    ((pool_index, row_weights),) = congested.items()
    pool, steps, busy_ns = records.by_pool[pool_index]
    step_times = records.step_times[pool_index]
    # More clients would also put idle replicas or stages to work.
    runs_in_parallel = len(records.pool_of) > 1 or pool["engine"]["pipeline_parallel_size"] > 1
    if cause.resource == "client" and runs_in_parallel and _utilization(records, pool_index) < _FULL_UTILIZATION:
        return 1.0
    counts = row_weights * steps["weight"]
    total_ns = counts @ busy_ns
    if not total_ns:
        return 1.0
    shared_ns = counts @ step_times.shared
    if cause.resource == "kv_cache":
        # Twice the cache would save all of this, and only half of what is shared.
        shared_ns += 2 * _recomputed_share(records) * (counts @ step_times.compute)
    return float(shared_ns / total_ns)


def _recomputed_share(records: RunRecords) -> float:
    """Returns the share of computed prompt tokens that had been in the cache, and were preempted or evicted."""
    computed = float(records.steps["prefill_tokens"] @ records.steps["weight"])
    reusable = np.maximum(records.requests["cached_tokens"], records.history_tokens())
    needed = float((records.requests["input_tokens"] - reusable).sum())
    return max(0, 1 - needed / max(1, computed))


def _steps_running_in(records: RunRecords, focus: Focus) -> _StepWeights:
    """Weighs steps by how many of the requests in focus ran in them."""
    start = "admitted_ns" if focus.includes_queue else "first_token_ns"
    weights = {}
    for pool_index, (pool, steps, busy_ns) in enumerate(records.by_pool):
        if pool["role"] == _UNRELATED_ROLE.get(focus.metric):
            continue
        in_flight = focus.count_between(start, focus.end_column, steps["start_ns"] + busy_ns // 2)
        weights[pool_index] = np.minimum(steps["running"], in_flight)
        if focus.slo and focus.metric == "itl" and focus.slo.quantile:
            # Only steps longer than the limit make gaps that miss it.
            weights[pool_index] *= busy_ns > focus.slo.limit_ns * steps["steps"]
    return weights


def _steps_waited_for(records: RunRecords, focus: Focus, start: str, end: str) -> _StepWeights:
    """Weighs steps by how many of the requests in focus were between those two columns as the step ended."""
    weights = {}
    for pool_index, (pool, steps, busy_ns) in enumerate(records.by_pool):
        # A request's first admission never waits for a decode replica.
        if pool["role"] != "decode" or end != "admitted_ns":
            weights[pool_index] = focus.count_between(start, end, steps["start_ns"] + busy_ns - 1)
    return weights


def _step_bottleneck(records: RunRecords, weights: _StepWeights) -> Bottleneck:
    """Names the resource that takes most of the time of the weighed steps. The explanation is only a clause."""
    if not any(row_weights.any() for row_weights in weights.values()):
        weights = {pool_index: steps["running"] for pool_index, (_, steps, _) in enumerate(records.by_pool)}
    spent_ns: dict[Resource, float] = {"compute": 0, "bandwidth": 0, "overhead": 0}
    with_prefill_ns = 0.0
    for pool_index, row_weights in weights.items():
        _, steps, busy_ns = records.by_pool[pool_index]
        counts = row_weights * steps["weight"]
        with_prefill_ns += (counts * (steps["prefill_tokens"] > 0)) @ busy_ns
        for resource in spent_ns:
            spent_ns[resource] += counts @ getattr(records.step_times[pool_index], resource)
    total_ns = max(1, sum(spent_ns.values()))
    if with_prefill_ns > total_ns / 2:
        phase = f"{percent(with_prefill_ns / total_ns)} of step time goes to steps with prefill"
    else:
        phase = f"{percent(1 - with_prefill_ns / total_ns)} of step time goes to steps that only decode"
    if records.run.config.get("step_time"):
        return Bottleneck("other", phase)
    resource = max(spent_ns, key=lambda resource: spent_ns[resource])
    names = {
        "compute": f"the {_device(records)}'s compute (arithmetic)",
        "bandwidth": f"the {_device(records)}'s memory bandwidth",
        "overhead": "overhead: the host, kernel launches and any traffic between GPUs",
    }
    share = percent(spent_ns[resource] / total_ns)
    return Bottleneck(resource, f"{phase}, and {share} is bound by {names[resource]}")


def _device(records: RunRecords) -> str:
    return "CPU" if records.pools[0]["device"].endswith("CPU") else "GPU"
