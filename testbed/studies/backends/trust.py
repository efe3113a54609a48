"""How far a simulated result can be trusted: its error band, and what no measurement has checked."""

from typing import Any

from testbed.config.settings import Settings
from testbed.cost.constants import shipped_fit
from testbed.cost.deployment import Deployment
from testbed.cost.pricing import Pricing
from testbed.cost.profile import ConstantsProfile, DeviceProfile, Profile
from testbed.cost.step_cost import FixedStep
from testbed.results.records import Records
from testbed.studies.backends.simulated import SimBackend

BAND_KEYS = ("mean_ttft_ms", "mean_tpot_ms")
_FEWEST_FOR_A_BAND = 10


def assess(
    backend: SimBackend, settings: Settings, records: Records, summary: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The `error_band` and `unvalidated` entries of a summary, and warnings. The band is for means alone."""
    priced = [pool for pool in backend.pools if not isinstance(pool.pricing.cost, FixedStep)]
    if not priced:
        return {"error_band": None, "unvalidated": []}, []
    mechanisms = _unmeasured_mechanisms(settings, summary)
    coverage, factors = (0, {}) if mechanisms else _band_factors(backend.pricing, records)
    band = {key: [summary[key] * factor for factor in factors[key]] for key in factors if summary[key]}
    outside = list(dict.fromkeys(name for pool in priced for name in _outside(pool.pricing, pool.settings, records)))
    latencies = "percentiles and ITL" if factors else "all latencies"
    if mechanisms:
        latencies += f", since no measured run has {' or '.join(mechanisms)}"
    unvalidated = [latencies, "goodput and SLO verdicts", *outside]
    warnings = [f"Outside the calibrated range, so the error may be larger: {'; '.join(outside)}."] if outside else []
    if _in_step(settings, records, summary):
        band.pop("mean_ttft_ms", None)
        warnings.append(
            "With equal lengths the clients stay in step. If real ones drift apart, their TTFT may be much lower. "
            "Unless your lengths are equal, give --output-len a range, as in 900-1100."
        )
    return {"error_band": {"coverage": coverage, **band} if band else None, "unvalidated": unvalidated}, warnings


def shipped_or_own_band(pricing: Pricing) -> dict[str, list[float]] | None:
    """The band's factors for a deployment, whatever its load. It is None if there are none for both means."""
    factors = {} if isinstance(pricing.cost, FixedStep) else _band_factors(pricing, None)[1]
    return factors if len(factors) == len(BAND_KEYS) else None


def _in_step(settings: Settings, records: Records, summary: dict[str, Any]) -> bool:
    """Whether the clients of a closed loop all get their answers, and so send again, together."""
    wanted = records.requests["wanted_tokens"]
    closed = summary["request_rate"] is None and 1 < (settings.max_concurrency or 0) < len(wanted)
    return closed and wanted.min() == wanted.max() > 1


def _unmeasured_mechanisms(settings: Settings, summary: dict[str, Any]) -> list[str]:
    """The band says nothing of a run whose latencies these have a hand in."""
    mechanisms = {
        "disaggregation": settings.prefill_replicas,
        "speculation": summary["draft_tokens"],
        "LoRA adapters": settings.lora_modules,
        "swapping": summary["swapped_tokens"],
        "a second KV tier": summary["tier_tokens"],
        "replicas that come and go": set(summary["gpu_hours_by_state"]) - {"serving"} or summary["replica_failures"],
        "retries": summary["retries"],
    }
    return [name for name, used in mechanisms.items() if used]


def _outside(pricing: Pricing, settings: Settings, records: Records) -> list[str]:
    if isinstance(pricing.profile, DeviceProfile):
        return _outside_profile(pricing.profile, records)
    return _outside_measured_runs(pricing.deployment, pricing, settings, records) if pricing.deployment else []


def _band_factors(pricing: Pricing, records: Records | None) -> tuple[float, dict[str, list[float]]]:
    """The share of runs left out of the fit whose measured mean was within these factors of the prediction."""
    profile = pricing.profile
    if profile is None or _unseen_by_constants(pricing, records):
        band = shipped_fit()["band"]
        return band["coverage"], {key: band[key] for key in BAND_KEYS}
    errors = {key: profile.held_out.get(key, {}) for key in BAND_KEYS}
    return 0.9, {
        key: [1 / (1 + error["p90"]), 1 / (1 - error["p90"])]
        for key, error in errors.items()
        if error.get("count", 0) >= _FEWEST_FOR_A_BAND and 0 <= error.get("p90", 1) < 1
    }


def _unseen_by_constants(pricing: Pricing, records: Records | None) -> bool:
    profile, pair = pricing.profile, pricing.deployment and pricing.deployment.pair
    if not isinstance(profile, ConstantsProfile):
        return False
    return pair not in profile.deployments or records is None or bool(_outside_profile(profile, records))


def _outside_profile(profile: Profile, records: Records) -> list[str]:
    phrases = {
        "tokens": "steps of over {:,} tokens",
        "sequences": "over {:,} sequences",
        "context": "contexts over {:,}",
    }
    return [
        phrases[name].format(most)
        for name, seen in records.largest.items()
        if (most := profile.measured_up_to.get(name)) and seen > 1.25 * most
    ]


def _outside_measured_runs(deployment: Deployment, pricing: Pricing, settings: Settings, records: Records) -> list[str]:
    known, model, gpu, largest = shipped_fit()["range"], deployment.model, deployment.gpu, records.largest
    budget, form = pricing.config.max_num_batched_tokens, deployment.expert_format
    least_budget, most_budget = known["budget"]
    widened = form.name != "none" and not form.quantizes_activations and form.name != "mxfp4"
    # Its tables are of one dense model in 16 bits, and its other curves are the L40S's.
    borrowed = gpu.key == "rtx_4090" and (form.name != "none" or model.experts is not None)
    conditions = {
        "a deployment or load that --profile was not fitted to": _unseen_by_constants(pricing, records),
        f"quantised weights or experts on the {gpu.name}": borrowed,
        f"the {gpu.name}": gpu.borrows_curves or gpu.key not in known["gpus"],
        f"{form.name} weights": form.name not in known["formats"] or widened,
        "a model this small": model.num_layers * model.hidden_size < known["least_layers_times_hidden"] / 2,
        "latent attention": model.use_mla,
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
