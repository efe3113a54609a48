"""The few physical terms by which the cost model is corrected to what a running server showed."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from testbed.config.pools import pools_of
from testbed.config.settings import Settings, json_value
from testbed.config.units import parse_duration_ns
from testbed.cost.constants import shipped_constants
from testbed.cost.deployment import Deployment
from testbed.cost.profile import ConstantsProfile, DeviceProfile, Profile, read_profile
from testbed.cost.resolved_replica import FIXED_BY_DEVICE_PROFILE
from testbed.cost.state_limits import kv_blocks
from testbed.errors import InputError
from testbed.interop.importers.measurements import Measurement
from testbed.studies.advising.period import Period
from testbed.studies.advising.summary import TITLES
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.calibration.run_fit import constants_profile
from testbed.studies.calibration.server_fit import first_guesses, server_fields, server_profile
from testbed.workload.source import LoadSource

# By a term's name, its time over the time before the fit.
Factors = Mapping[str, float]
# Nine in ten public runs are within a fifth of the cost model. No server is a half faster than it, since that is
# beyond a GPU's peak, and one that is twice as slow is another GPU or has a fault.
_PLAUSIBLE_ON_GPU = (2 / 3, 2.0)
_PLAUSIBLE_ON_PROFILED_DEVICE = (0.5, 2.0)
# The constants that each term scales. A step's fixed time is reading the weights, small kernels and the host's work.
_CONSTANTS = {
    "step": (
        *("bandwidth_slowdown", "expert_bandwidth_slowdown", "decode_attention_slowdown", "small_kernel_slowdown"),
        *("product_latency_slowdown", "attention_latency_slowdown", "expert_latency_slowdown", "quantizer_slowdown"),
        *("all_reduce_latency_slowdown", "collective_wait_us", "kernel_gap_us", "device_request_us"),
        *("host_step_us", "host_request_us", "host_prompt_us", "launch_us", "piece_launch_us"),
    ),
    "prompt_token": (
        *("compute_slowdown", "attention_compute_slowdown", "expert_compute_slowdown"),
        *("collective_slowdown", "pcie_collective_slowdown"),
    ),
    # The API server's own work is left alone, or a slow network would be taken for a limit on its throughput.
    "front_end": ("front_end_ms",),
}
# vLLM's defaults on a CPU, which its metrics do not tell.
_CPU_DEFAULTS = {"max_num_batched_tokens": 2048, "max_num_seqs": 128, "async_scheduling": False}
_SAMPLED_REQUESTS = 1000


class Term(NamedTuple):
    # The standard deviation of its factor's logarithm, before anything is observed.
    spread: float
    plausible: tuple[float, float] = (0, math.inf)


class CostModel(NamedTuple):
    """A deployment with its step times. Without a profile, those are `--step-time`."""

    settings: Settings
    profile: Profile | None

    def backend(self) -> SimBackend:
        return SimBackend(self.settings, self.profile)


class Adjustable(NamedTuple):
    """A cost model whose terms can be scaled."""

    terms: dict[str, Term]
    scaled: Callable[[Factors], CostModel]
    # What it is of, as in "an H100 SXM". An unknown device has no times but those that are fitted, and so has None.
    hardware: str | None

    @property
    def unscaled(self) -> CostModel:
        return self.scaled(dict.fromkeys(self.terms, 1.0))


def adjustable_model(settings: Settings, period: Period) -> Adjustable:
    """Returns the cost model that the settings name, with the period's KV pool. Raises `InputError`."""
    profile = read_profile(Path(settings.profile)) if settings.profile else None
    has_gpu = "gpu" in settings.model_fields_set
    if settings.device == "cpu" and (has_gpu or isinstance(profile, ConstantsProfile)):
        raise InputError("--device cpu contradicts --gpu, or a --profile of GPUs. Leave one out.")
    if settings.step_time:
        return _with_fixed_steps(settings, period)
    if isinstance(profile, DeviceProfile):
        profile = _as_deployed(profile, settings, period)
        terms = dict.fromkeys(("step", "prompt_token"), Term(0.5, _PLAUSIBLE_ON_PROFILED_DEVICE))
        return Adjustable(terms | {"front_end": Term(1)}, partial(_on_device, settings, profile), "this --profile")
    if has_gpu or profile:
        return _with_gpu_constants(settings, profile, period)
    profile = _as_deployed(_guessed_profile(settings, period), settings, period)
    return Adjustable(dict.fromkeys(TITLES, Term(1.5)), partial(_on_device, settings, profile), None)


def _with_fixed_steps(settings: Settings, period: Period) -> Adjustable:
    settings = _with_block_size(settings, period)
    settings = settings.replace(num_blocks=period.num_blocks or settings.num_blocks)
    step_ns = parse_duration_ns(settings.step_time or "")

    def scaled(factors: Factors) -> CostModel:
        return CostModel(settings.replace(step_time=f"{step_ns * factors['step'] / 1e6:.4f}ms"), None)

    return Adjustable({"step": Term(0.5, _PLAUSIBLE_ON_PROFILED_DEVICE)}, scaled, "this --step-time")


def _with_gpu_constants(settings: Settings, profile: ConstantsProfile | None, period: Period) -> Adjustable:
    settings = _with_block_size(settings, period)
    profile = profile or constants_profile(settings.engine, asdict(shipped_constants(settings.engine)))
    replica = _with_observed_pool(settings, period, profile).resolved_replica
    deployment = replica.deployment
    assert deployment
    offset = profile.kv_bytes_offset if deployment.description in profile.deployments else 0
    if settings.num_blocks:
        settings = settings.replace(num_blocks=period.num_blocks or settings.num_blocks)
    elif period.num_blocks:
        # As an offset, the pool still follows the limits, the memory's share and the KV format that a change tries.
        estimate = kv_blocks(deployment, replica.config.max_num_batched_tokens, replica.config.max_num_seqs)
        offset = round((period.num_blocks - estimate) * deployment.kv.block_bytes)
    descriptions = [deployment.description]
    # The same memory is left for a pool in another format.
    with suppress(InputError):
        descriptions.append(_decoding(settings.replace(kv_cache_dtype="fp8")).description)
    found = {"kv_bytes_offset": offset, "deployments": descriptions, "held_out": {}}
    terms = dict.fromkeys(("step", "prompt_token"), Term(0.5, _PLAUSIBLE_ON_GPU)) | {"front_end": Term(1)}
    scaled = partial(_on_gpu, settings, profile.model_copy(update=found))
    return Adjustable(terms, scaled, f"the {deployment.gpu.name}")


def _with_observed_pool(settings: Settings, period: Period, profile: Profile | None) -> SimBackend:
    return SimBackend(settings.replace(num_blocks=period.num_blocks or settings.num_blocks), profile)


def _with_block_size(settings: Settings, period: Period) -> Settings:
    """Gives the settings the observed block size, unless they come to it by themselves."""
    if period.block_size in (None, _decoding(settings).kv.block_size):
        return settings
    return settings.replace(block_size=period.block_size)


def _decoding(settings: Settings) -> Deployment:
    """Returns the deployment of the replicas that decode, whose KV pool the period has."""
    return Deployment.of(pools_of(settings)[-1].settings)


def _on_gpu(settings: Settings, profile: ConstantsProfile, factors: Factors) -> CostModel:
    constants = asdict(profile.as_constants())
    for term, names in _CONSTANTS.items():
        constants |= {name: constants[name] * factors[term] for name in names}
    return CostModel(settings, profile.model_copy(update={"constants": constants}))


def _guessed_profile(settings: Settings, period: Period) -> DeviceProfile:
    """Returns where the fit of an unknown device starts."""
    deployment = Deployment.of(settings.replace(dtype="auto"))
    workloads = [LoadSource(settings).sample(settings.seed, _SAMPLED_REQUESTS)]
    means = period.figures
    # A queue says nothing of a prompt's time.
    measured = {"mean_ttft_ms": means.get("mean_prefill_ms") or means["mean_ttft_ms"]}
    if gap_ms := means.get("mean_itl_ms") or means.get("mean_tpot_ms"):
        measured["mean_tpot_ms"] = gap_ms
    guesses = first_guesses([Measurement("", settings, lambda: workloads[0], measured)], workloads, deployment)
    fields = server_fields(settings, workloads, deployment) | {"device": "the running server's device"}
    if settings.device == "cpu":
        fields |= _CPU_DEFAULTS | {"device": "CPU"}
    return server_profile(fields, guesses)


def _as_deployed(profile: DeviceProfile, settings: Settings, period: Period) -> DeviceProfile:
    """Gives a device's profile the observed pool, and the flags whose effect the fit takes in."""
    # A device profile is of no GPU of the catalog, so that flag is still refused.
    names = [name for name in FIXED_BY_DEVICE_PROFILE if name != "gpu" and settings.changed(name)]
    block_size = period.block_size or settings.block_size or profile.block_size
    changes = {"built_in": {name: json_value(getattr(settings, name)) for name in names}, "block_size": block_size}
    if period.num_blocks:
        changes["pool_tokens"] = period.num_blocks * block_size
        changes["gpu_memory_utilization"] = settings.gpu_memory_utilization or profile.gpu_memory_utilization
    if profile.dtype == "auto":
        changes["dtype"] = settings.dtype
    return profile.model_copy(update=changes)


def _on_device(settings: Settings, profile: DeviceProfile, factors: Factors) -> CostModel:
    times = profile.times
    step = factors["step"]
    token = factors["prompt_token"]
    context = factors.get("context_token", step)
    _, one_token_ns = times.tokens[0]
    front_end_ns = times.front_end_ns * factors["front_end"]
    changes = {
        "tokens": [(size, one_token_ns * step + (time_ns - one_token_ns) * token) for size, time_ns in times.tokens],
        "sampled": [(size, time_ns * token) for size, time_ns in times.sampled],
        "prefill_pair_ns": times.prefill_pair_ns * token,
        "context_token_ns": times.context_token_ns * context,
        "chunk_context_ns": times.chunk_context_ns * context,
        "front_end_ns": front_end_ns,
        "front_end_request_ns": min(times.front_end_request_ns, front_end_ns),
    }
    return CostModel(settings, profile.model_copy(update={"times": times.model_copy(update=changes)}))
