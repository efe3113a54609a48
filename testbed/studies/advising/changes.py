"""Searches for the best change to what runs now: first its settings, and then the number of replicas."""

import math
from collections.abc import Sequence
from pathlib import Path

from testbed.config.engines.deploy_rule import can_deploy, deploy_rule
from testbed.config.engines.registry import engine_profile
from testbed.config.settings import FLAGS, Settings, json_value
from testbed.config.slo import parse_slos
from testbed.cost.resolved_replica import ResolvedReplica
from testbed.cost.state_limits import kv_blocks
from testbed.errors import InputError
from testbed.json_types import Json
from testbed.studies.advising.summary import OtherChange
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.runs import Reporter
from testbed.studies.search.journal import Journal
from testbed.studies.tuning.capacities import Capacities
from testbed.studies.tuning.dimensions import BUDGET, CAP, DEFAULT_SEARCH, SEQS
from testbed.studies.tuning.jobs import ErrorSide
from testbed.studies.tuning.space import without_search
from testbed.studies.tuning.summary import CapacityEstimate, TuningSummary
from testbed.studies.tuning.trials import TrialJob
from testbed.studies.tuning.tuner import Tuner
from testbed.workload.source import LoadSource

# The model's error is far above the noise of longer runs.
TRIAL_REQUESTS = 2000
PRECISION = 0.035
_SEEDS = 2
# Those that servers' front ends offer, and that need nothing from the clients.
_ROUTERS = ("round-robin", "least-loaded")
_ROUTERS_BY_LOAD_ALONE = (*_ROUTERS, "fewest-requests", "power-of-two")
# What a search tries first.
_USUAL_SEQS = 256
_BUDGETS = (8192, 2048)
_BUDGETS_FOR_GAPS = (512, 256, 2048)
_SIZING_TRIES = 3
# A fleet that must grow by more than this has the wrong hardware for its SLOs.
_MAX_GROWTH = 32
_SAMPLED_REQUESTS = 200


class ChangeSearch:
    """Tunes a calibrated deployment, with what runs now as the baseline. All jobs go to one journal."""

    def __init__(
        self, settings: Settings, journal: Journal, folder: Path, report: Reporter | None, has_assumed_prefix: bool
    ) -> None:
        self._has_assumed_prefix = has_assumed_prefix
        self._settings = settings.replace(num_prompts=settings.num_prompts or TRIAL_REQUESTS)
        self._replica = SimBackend(settings).resolved_replica
        self._journal = journal
        self._folder = folder
        self._report = report
        # The configurations that `best_settings` has simulated.
        self.num_trials = 0

    def best_settings(self) -> TuningSummary:
        """Searches the batch limits, and whichever other settings can help this deployment."""
        settings = self._settings
        choices = other_choices(settings, self._replica)
        # One system prompt hits on any replica, so another router would seem to lose none of the hits.
        if self._has_assumed_prefix and settings.router not in _ROUTERS_BY_LOAD_ALONE:
            choices.pop("router", None)
        running = {name: getattr(settings, name) for name in DEFAULT_SEARCH if name in settings.model_fields_set}
        running |= {name: values[0] for name, values in choices.items()}
        best = self._tune(self._values() | choices | {"running_config": running}, self._first_tries(choices))
        self.num_trials = len(best["trials"])
        return best

    def running_capacity(self) -> CapacityEstimate | None:
        """Finds the capacity of what runs now, for when the search ends without it."""
        settings = self._settings
        requests = settings.num_prompts or TRIAL_REQUESTS
        job = TrialJob("sim", without_search(settings), requests, PRECISION, error_side=ErrorSide(settings.model_error))
        sides = 0 if settings.model_error == 0 else 2
        (capacities,) = Capacities.find([job], self._journal, [{}] * _SEEDS, requests, sides)
        return None if capacities.error else capacities.estimate

    def resized(self, best: TuningSummary, rate: float, at_most: float = math.inf) -> TuningSummary | None:
        """Returns the best settings on about the fewest replicas that safely serve `rate`, if `at_most` do."""
        replicas = self._settings.replicas
        at_most = min(at_most, _MAX_GROWTH * replicas)
        # Ranks that share experts come and go together.
        group = self._replica.lockstep
        least = group
        answer = best
        for _ in range(_SIZING_TRIES):
            if not answer["request_rate"]:
                return None
            replicas = max(least, group * math.ceil(replicas * rate / answer["request_rate"] / group))
            if replicas > at_most:
                return None
            answer = self._confirmed(best, {"replicas": replicas})
            if (answer["request_rate"] or 0) >= rate:
                return answer
            least = replicas + group
        return None

    def changes_in(self, resized: TuningSummary) -> Json:
        """Returns the value `from` and `to` of each setting that `resized` may change."""
        return {"replicas": {"from": self._settings.replicas, "to": int((resized["config"] or {}).get("replicas", 1))}}

    def with_fp8_kv(self, best: TuningSummary) -> OtherChange | None:
        """Returns what FP8 KV adds to the best settings, if it can be priced and clearly adds something."""
        deployment = self._replica.deployment
        if deployment is None or deployment.fp8_kv or self._settings.num_blocks or self._settings.step_time:
            return None
        change = {"kv_cache_dtype": "fp8"}
        try:
            answer = self._confirmed(best, change)
        except InputError:
            return None
        capacity = best["capacity"]
        if not (answer["feasible"] and capacity and (answer["request_rate"] or 0) > capacity["rate"]):
            return None
        return other_change(change, answer, alters_output=True)

    def _first_tries(self, choices: dict[str, list[object]]) -> list[Json]:
        """Returns the usual mends all at once, since one limit hides the gain from lifting another."""
        config = self._replica.config
        mends: Json = {name: values[-1] for name, values in choices.items()}
        mends |= {SEQS: max(_USUAL_SEQS, config.max_num_seqs), CAP: 0}
        limits_gaps = any(slo.metric in ("itl", "tpot") for slo in parse_slos(self._settings.slo))
        budgets = _BUDGETS_FOR_GAPS if limits_gaps else _BUDGETS
        return [mends | {BUDGET: budget} for budget in (config.max_num_batched_tokens, *budgets)]

    def _confirmed(self, best: TuningSummary, change: Json) -> TuningSummary:
        """Finds the safe rate of the best settings with one more change."""
        values = self._values() | (best["config"] or {}) | change | {"trials": 1}
        if values.get("replicas", 1) == 1 and not self._settings.prefill_replicas:
            values.pop("router", None)
        return self._tune(values)

    def _values(self) -> Json:
        settings = self._settings
        names = [name for name in FLAGS if name in settings.model_fields_set and "tune" in FLAGS[name].commands]
        values = {name: json_value(getattr(settings, name)) for name in names if name != "running_config"}
        return {name: value for name, value in values.items() if value is not None}

    def _tune(self, values: Json, first_tries: Sequence[Json] = ()) -> TuningSummary:
        summary, _ = Tuner(values, self._report, first_tries).run_in(self._journal, self._folder)
        return summary


def other_change(values: Json, answer: TuningSummary, alters_output: bool = False) -> OtherChange:
    return {
        "values": values,
        "alters_output": alters_output,
        "request_rate": answer["request_rate"],
        "capacity": answer["capacity"],
    }


def other_choices(settings: Settings, replica: ResolvedReplica) -> dict[str, list[object]]:
    """Returns the values to try for settings beside the batch limits. The first of each is what runs now."""
    choices: dict[str, list[object]] = {}
    engine = engine_profile(settings)
    config = replica.config
    shares_prefixes = any(LoadSource(settings).workload(None, settings.seed, _SAMPLED_REQUESTS).prefixes or ())
    if shares_prefixes and not settings.enable_prefix_caching:
        choices["enable_prefix_caching"] = [False, True]
    if settings.replicas > 1:
        routers = [settings.router, *_ROUTERS]
        # Only the router that an export starts is offered, and it cannot pick among a server's ranks.
        if shares_prefixes and settings.ranks_per_engine == 1 and can_deploy(settings.engine):
            routers.append(deploy_rule(settings.engine).cache_router)
        choices["router"] = list(dict.fromkeys(routers))
    if settings.enable_chunked_prefill is False:
        choices["enable_chunked_prefill"] = [False, True]
    deployment = replica.deployment
    # Only the model of a GPU knows its memory, and what the host's work costs.
    if deployment is None:
        return choices
    if settings.enforce_eager and not settings.step_time:
        choices["enforce_eager"] = [True, False]
    if settings.async_scheduling is False and engine.has_async_scheduling and not settings.step_time:
        choices["async_scheduling"] = [False, True]
    usual_share = engine.defaults(settings).gpu_memory_utilization
    if settings.num_blocks:
        # A larger budget leaves less room.
        room = int(0.9 * kv_blocks(deployment, config.max_num_batched_tokens, config.max_num_seqs))
        if room > 1.2 * settings.num_blocks and not settings.step_time:
            choices["num_blocks"] = [settings.num_blocks, room]
    elif replica.gpu_memory_utilization < usual_share - 0.05:
        choices["gpu_memory_utilization"] = [replica.gpu_memory_utilization, usual_share]
    return choices
