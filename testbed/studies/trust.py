"""How far a simulated result can be trusted: its error band, and what no measurement has checked."""

from typing import Any

from testbed.config.settings import Settings
from testbed.cost.constants import shipped_fit
from testbed.cost.deployment import Deployment
from testbed.cost.pricing import Pricing
from testbed.cost.profile import ConstantsProfile, DeviceProfile
from testbed.cost.step_cost import FixedStep
from testbed.results.records import Records

BAND_KEYS = ("mean_ttft_ms", "mean_tpot_ms")
_FEWEST_FOR_A_BAND = 10


def assess(
    pricing: Pricing, settings: Settings, records: Records, summary: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The `error_band` and `unvalidated` entries of a summary, and warnings. The band is for means alone."""
    if isinstance(pricing.cost, FixedStep):
        return {"error_band": None, "unvalidated": []}, []
    coverage, factors = _band_factors(pricing)
    band = {key: [summary[key] * factor for factor in factors[key]] for key in factors if summary[key]}
    if isinstance(pricing.profile, DeviceProfile):
        outside = _outside_profile(pricing.profile, records)
    else:
        outside = _outside_measured_runs(pricing.deployment, pricing, settings, records) if pricing.deployment else []
    unvalidated = ["percentiles and ITL" if factors else "all latencies", "goodput and SLO verdicts", *outside]
    warnings = [f"Outside the calibrated range, so the error may be larger: {'; '.join(outside)}."] if outside else []
    return {"error_band": {"coverage": coverage, **band} if band else None, "unvalidated": unvalidated}, warnings


def _band_factors(pricing: Pricing) -> tuple[float, dict[str, list[float]]]:
    """The share of runs left out of the fit whose measured mean was within these factors of the prediction."""
    profile, pair = pricing.profile, pricing.deployment and pricing.deployment.pair
    if profile is None or (isinstance(profile, ConstantsProfile) and pair not in profile.deployments):
        band = shipped_fit()["band"]
        return band["coverage"], {key: band[key] for key in BAND_KEYS}
    errors = {key: profile.held_out.get(key, {}) for key in BAND_KEYS}
    return 0.9, {
        key: [1 / (1 + error["p90"]), 1 / (1 - error["p90"])]
        for key, error in errors.items()
        if error.get("count", 0) >= _FEWEST_FOR_A_BAND and 0 <= error.get("p90", 1) < 1
    }


def _largest(records: Records) -> dict[str, int]:
    steps, requests = records.steps, records.requests
    return {
        "tokens": int((steps["prefill_tokens"].astype(int) + steps["decode_tokens"]).max(initial=0)),
        "sequences": int(steps["running"].max(initial=0)),
        "context": int((requests["input_tokens"] + requests["output_tokens"]).max()),
    }


def _outside_profile(profile: DeviceProfile, records: Records) -> list[str]:
    phrases = {
        "tokens": "steps of over {:,} tokens",
        "sequences": "over {:,} sequences",
        "context": "contexts over {:,}",
    }
    return [
        phrases[name].format(most)
        for name, seen in _largest(records).items()
        if (most := profile.measured_up_to.get(name)) and seen > 1.25 * most
    ]


def _outside_measured_runs(deployment: Deployment, pricing: Pricing, settings: Settings, records: Records) -> list[str]:
    known, model, gpu, largest = shipped_fit()["range"], deployment.model, deployment.gpu, _largest(records)
    budget, form = pricing.config.max_num_batched_tokens, deployment.expert_format
    least_budget, most_budget = known["budget"]
    widened = form.name != "none" and not form.quantizes_activations and form.name != "mxfp4"
    profile = pricing.profile
    conditions = {
        "a model or GPU that --profile was not fitted to": isinstance(profile, ConstantsProfile)
        and deployment.pair not in profile.deployments,
        f"the {gpu.name}": gpu.borrows_curves or gpu.key not in known["gpus"],
        f"{form.name} weights": form.name not in known["formats"] or widened,
        "a model this small": model.layers * model.hidden < known["least_layers_times_hidden"] / 2,
        "latent attention": model.latent is not None,
        "pipeline parallelism": deployment.pp > 1,
        "experts shared between replicas": deployment.lockstep > 1,
        "traffic between nodes": deployment.tp * deployment.pp * deployment.lockstep > settings.gpus_per_node,
        "tensor parallelism over PCIe": deployment.tp > 1 and gpu.interconnect_gb_s < 100,
        "running without CUDA graphs": settings.enforce_eager,
        f"a token budget under {least_budget:,}": budget < least_budget,
        f"steps of over {most_budget:,} tokens": largest["tokens"] > most_budget,
        f"over {known['sequences']:,} sequences at once": largest["sequences"] > known["sequences"],
        f"contexts over {known['context']:,} tokens": largest["context"] > known["context"],
    }
    return [name for name, applies in conditions.items() if applies]
