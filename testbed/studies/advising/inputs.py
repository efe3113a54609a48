"""Reads the metrics that `advise` is given, and puts their load under the deployment's settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from testbed.config.axes import axis_title, split_axes
from testbed.config.pools import pools_of
from testbed.config.settings import Settings, canonical, flag_name, parse_settings
from testbed.config.slo import PROGRAM_E2E, parse_slos
from testbed.config.speculation import Speculation, speculation_error
from testbed.cost.deployment import Deployment
from testbed.cost.profile import ConstantsProfile, read_profile
from testbed.errors import InputError
from testbed.interop.importers.metrics import Observed, read_metrics
from testbed.interop.importers.metrics.layering import refuse_conflicts, settle_duration
from testbed.json_types import Json
from testbed.studies.advising.period import Period
from testbed.studies.search.checks import require_slos
from testbed.workload.source import LoadSource

# They say which period to read, and have done their job once it is read.
_OF_THE_PERIOD = ("metrics", "metrics_model", "duration")
_OTHER_COMMANDS = (
    "Give the same --deployment, --metrics and --slo to "
    "`testbed sim --find-capacity` for this fleet's capacity, or to `testbed plan` for a cheaper fleet. "
    "Neither calibrates on the metrics."
)


def read_inputs(given: Mapping[str, Any]) -> tuple[Json, Period]:
    """Returns plain settings and the observed period. Raises `InputError`, if it can before a URL is watched."""
    given = canonical(given)
    values = {name: value for name, value in given.items() if name not in _OF_THE_PERIOD and value is not None}
    values["out"] = given.get("out", "runs")
    if not given.get("metrics"):
        raise InputError("--metrics is needed: two saved /metrics pages, a Prometheus export, or a URL to watch.")
    _check(values)
    values |= _gpu_of_profile(parse_settings("advise", values, allow_idle=True))
    observed = read_metrics(given["metrics"], given.get("duration"), given)
    settle_duration("advise", observed, dict(given))
    load = {name: value for name, value in observed.load.items() if name != "request_rate"}
    if "shared_prefix_len" in values:
        load.pop("prefix_share", None)
    settings = parse_settings("advise", load | values, allow_idle=True)
    _check_sides(settings, observed)
    notes = [*settings.deployment_warnings]
    # Metrics that have as many replicas as the deployment at some time are of them all.
    is_whole = not settings.prefill_replicas and settings.replicas <= observed.replicas
    if is_whole and settings.replicas != observed.usual_replicas:
        values["replicas"] = observed.usual_replicas
        notes.append(f"The load was on {observed.usual_replicas} replica(s) on average, so as many are simulated.")
    values = load | values | _observed_speculation(settings, observed, notes)
    period = Period.of(observed, parse_settings("advise", values), notes, given)
    return values, period


def _observed_speculation(settings: Settings, observed: Observed, notes: list[str]) -> Json:
    """Returns `speculative_config` with the metrics' acceptance rate, unless the user gave one. Raises `InputError`."""
    speculation = Speculation.of(settings)
    if speculation is None:
        return {}
    is_given = speculation.acceptance_rate is not None or speculation.measured is not None
    if not observed.drafts.draft_length:
        if is_given:
            return {}
        raise speculation_error(
            "the deployment speculates, and --metrics count no drafts. Give acceptance_rate=0.7, with your own rate."
        )
    # Where drafts were shorter than allowed, this rate still gives as many tokens a step as were observed.
    rate = observed.drafts.acceptance_rate(speculation.num_speculative_tokens)
    if is_given:
        notes.append(f"Drafts are simulated as --speculative-config says. The metrics show acceptance_rate={rate}.")
        return {}
    notes.append(
        f"Drafts are simulated with acceptance_rate={rate}, as in the metrics. Other prompts may have another."
    )
    return {"speculative_config": {**(settings.speculative_config or {}), "acceptance_rate": rate}}


def _gpu_of_profile(settings: Settings) -> Json:
    """Returns the default GPU if a profile of GPUs was measured on it and none is given. Raises `InputError`."""
    if not settings.profile or "gpu" in settings.model_fields_set or settings.device == "cpu":
        return {}
    profile = read_profile(Path(settings.profile))
    if not isinstance(profile, ConstantsProfile):
        return {}
    gpu = Deployment.of(settings).gpu
    if not any(f" on {gpu.name} at " in description for description in profile.deployments):
        raise InputError("--profile serves any GPU, and does not say which one runs now. Give --gpu.")
    return {"gpu": settings.gpu}


def _check(values: Json) -> None:
    refuse_conflicts(values)
    _, axes = split_axes(values)
    if lists := [flag_name(axis_title(axis)) for axis in axes]:
        raise InputError(f"{lists[0]} takes one value in `testbed advise`: the one that runs now.")
    if "request_rate" in values:
        raise InputError(
            "--request-rate does not apply to `testbed advise`, which takes the rate from --metrics. For another rate, "
            "use `testbed plan`."
        )
    settings = parse_settings("advise", values, allow_idle=True)
    require_slos(LoadSource(settings))
    if any(slo.metric == PROGRAM_E2E for slo in parse_slos(settings.slo)):
        raise InputError(
            "--slo: a server's metrics say nothing of programs, so `testbed advise` cannot judge program_e2e. "
            "Give that SLO and a trace to `testbed tune`."
        )
    if settings.pool:
        raise InputError(f"--pool: `testbed advise` takes replicas of one kind for each role. {_OTHER_COMMANDS}")
    if settings.prefill_replicas:
        _check_disaggregated(settings)


def _check_disaggregated(settings: Settings) -> None:
    """Refuses a disaggregated fleet that its metrics cannot calibrate."""
    prefill, decode = (pool.settings for pool in pools_of(settings))
    refused = {
        f"--engine {settings.engine}": settings.engine != "vllm",
        "sides on different GPUs": prefill.gpu != decode.gpu,
        "--pd-router": settings.changed("pd_router"),
        "a --kv-tier": settings.kv_tier != "none",
        "--autoscale in a side's config": prefill.autoscale != "none" or decode.autoscale != "none",
    }
    for what, applies in refused.items():
        if applies:
            raise InputError(f"`testbed advise` cannot match a disaggregated fleet with {what}. {_OTHER_COMMANDS}")
    if settings.changed("trials"):
        raise InputError("--trials does not apply to a disaggregated fleet, whose search ends by itself. Leave it out.")
    if "gpu" not in settings.model_fields_set and not settings.step_time:
        raise InputError("`testbed advise` cannot fit a disaggregated fleet on an unknown device. Give --gpu.")


def _check_sides(settings: Settings, observed: Observed) -> None:
    """Refuses metrics whose prefill and decode replicas are not the deployment's."""
    side = observed.prefill_side
    if side is None and settings.prefill_replicas:
        raise InputError(
            "--metrics lack one side of this disaggregated fleet. Give those of every prefill and every decode server."
        )
    if side and (settings.prefill_replicas, settings.decode_replicas) != (side.usual_replicas, observed.usual_replicas):
        raise InputError(
            "--metrics have other prefill and decode replicas than the deployment. Give those of every server, or "
            f"--prefill-replicas {side.usual_replicas} --decode-replicas {observed.usual_replicas} if that is what ran."
        )
