"""From settings to all that the simulator needs: the engine's limits and a cost model."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from testbed.config.engine import EngineConfig
from testbed.config.limits import resolve_limits
from testbed.config.settings import Settings, flag_name, json_value, settings_where
from testbed.config.units import parse_duration_ns
from testbed.cost.constants import Constants, shipped_constants
from testbed.cost.deployment import Deployment
from testbed.cost.encoder_memory import encoder_budget
from testbed.cost.fitting_layout import fitting_advice, with_room_for_kv
from testbed.cost.gpu_factors import on_gpu, shipped_gpu_factors
from testbed.cost.gpus import GPUS
from testbed.cost.host_effects import ApiServerCost, Spread
from testbed.cost.measured_steps import MeasuredSteps
from testbed.cost.memory import WeightsDoNotFitError
from testbed.cost.profile import ConstantsProfile, DeviceProfile, Profile, read_profile
from testbed.cost.proposer import NO_PROPOSER, ProposerSpec
from testbed.cost.roofline import Roofline
from testbed.cost.state_limits import kv_blocks, paging_notices, seqs_with_state, state_pool_of
from testbed.cost.step_cost import FixedStep, StepCost
from testbed.errors import InputError

if TYPE_CHECKING:
    from testbed.cost.layers.encoder import EncoderCost

# What a device profile has built in, and so cannot vary.
FIXED_BY_DEVICE_PROFILE = settings_where(lambda flag: flag.fixed_by_device_profile)


@dataclass(frozen=True)
class ResolvedReplica:
    """One replica as the simulator needs it: its resolved limits, its cost model and its hardware."""

    config: EngineConfig
    gpu_memory_utilization: float
    cost: StepCost
    kv_bytes_per_token: int
    hardware: dict[str, Any]
    warnings: list[str]
    profile: Profile | None
    # None under a device profile.
    deployment: Deployment | None = None
    # Both are zero under `--step-time`. A device profile has no spread, and of the first only a time for each request.
    api_server: ApiServerCost = field(default_factory=ApiServerCost)
    spread: Spread = field(default_factory=Spread)

    @property
    def lockstep(self) -> int:
        """How many replicas share one set of experts."""
        return self.deployment.lockstep if self.deployment else 1

    @property
    def state_bytes_per_request(self) -> int:
        """On one GPU. With plain attention it is 0."""
        return self.deployment.kv.state_bytes if self.deployment else 0

    def kv_bytes(self, tokens: int) -> int:
        """Returns the KV cache and the state of a whole request, over all layers and GPUs."""
        if self.deployment:
            return self.deployment.kv.request_bytes(tokens)
        return tokens * self.kv_bytes_per_token

    def encoder_cost(self) -> "EncoderCost | None":
        """Returns the cost of images, which take no time under `--step-time`. Raises `InputError`."""
        from testbed.cost.layers.encoder import EncoderCost

        deployment = self.deployment
        if deployment is None or isinstance(self.profile, DeviceProfile):
            raise InputError("--profile holds no times of a vision tower, so it cannot price images. Leave it out.")
        if deployment.model.vision is None:
            raise InputError("The load has images, which a pool with language_model_only cannot take. Leave that out.")
        if deployment.settings.step_time:
            return None
        return EncoderCost(deployment, deployment.model.vision, constants_of(deployment, self.profile))


def resolve_replica(
    settings: Settings, profile: Profile | None, chunk_by_default: bool, proposer: ProposerSpec = NO_PROPOSER
) -> ResolvedReplica:
    """Resolves limits and builds a cost model. Raises `InputError` for what cannot work or cannot be priced."""
    if settings.profile and settings.step_time:
        raise InputError("--profile and --step-time each say how long steps take. Leave one out.")
    if profile is None and settings.profile:
        profile = read_profile(Path(settings.profile))
    if isinstance(profile, DeviceProfile):
        return _on_profiled_device(settings, profile, chunk_by_default)
    notices: list[str] = []
    deployment = with_room_for_kv(Deployment.of(settings, proposer), notices)
    try:
        return _on_gpus(deployment, profile, chunk_by_default, notices)
    except WeightsDoNotFitError as error:
        raise InputError(f"{error} {fitting_advice(deployment)}") from None


def _on_gpus(
    deployment: Deployment, profile: ConstantsProfile | None, chunk_by_default: bool, notices: list[str]
) -> ResolvedReplica:
    settings = deployment.settings
    gpu = deployment.gpu
    kv = deployment.kv
    notices += paging_notices(deployment)
    in_effect = settings
    if kv.block_size != deployment.engine_settings.block_size:
        in_effect = in_effect.replace(block_size=kv.block_size)
    if kv.has_prefix_caching != settings.enable_prefix_caching:
        in_effect = in_effect.replace(enable_prefix_caching=kv.has_prefix_caching)
    config, warnings = _limits_on_gpus(deployment, in_effect, chunk_by_default, profile)
    if kv.is_recurrent:
        seqs = seqs_with_state(deployment, config, notices)
        if seqs < config.max_num_seqs:
            in_effect = in_effect.replace(max_num_seqs=seqs)
            config, warnings = _limits_on_gpus(deployment, in_effect, chunk_by_default, profile)
        slots = state_pool_of(deployment, config).slots
        config = replace(config, kv_groups=replace(config.kv_groups, state_slots=slots))
    replica = ResolvedReplica(
        config=replace(config, encoder_budget=encoder_budget(deployment, config.max_num_batched_tokens)),
        gpu_memory_utilization=deployment.engine_settings.gpu_memory_utilization,
        cost=_step_cost(deployment, config, profile),
        kv_bytes_per_token=deployment.kv.bytes_per_token,
        hardware={"device": gpu.name, "count": deployment.tp * deployment.pp * settings.replicas},
        warnings=notices + warnings + _deployment_warnings(deployment),
        profile=profile,
        deployment=deployment,
    )
    if settings.step_time:
        return replica
    constants = constants_of(deployment, profile)
    return replace(replica, api_server=ApiServerCost.of(constants), spread=Spread.of(constants))


def _limits_on_gpus(
    deployment: Deployment, settings: Settings, chunk_by_default: bool, profile: ConstantsProfile | None
) -> tuple[EngineConfig, list[str]]:
    """Returns the limits and their warnings, under `settings` that the model's cache may have overridden."""
    gpu = deployment.gpu
    warnings: list[str] = []
    config = resolve_limits(
        settings,
        model_limit=deployment.model.max_len,
        engine_defaults=deployment.engine_settings,
        batch_limits=deployment.engine_profile.batch_limits(gpu.name, gpu.memory_bytes),
        chunk_by_default=chunk_by_default,
        blocks_that_fit=partial(_blocks_that_fit, deployment, profile),
        block_bytes=deployment.kv.block_bytes,
        warnings=warnings,
        kv_groups=deployment.kv.groups,
    )
    max_blocks = _blocks_that_fit(deployment, profile, config.max_num_batched_tokens, config.max_num_seqs)
    if config.num_blocks > 1.1 * max_blocks:
        warnings.append(f"--num-blocks is above the {max_blocks} blocks that the GPU has room for.")
    return config, warnings


def _blocks_that_fit(deployment: Deployment, profile: ConstantsProfile | None, budget: int, seqs: int) -> int:
    """Returns the estimate of the pool, corrected by what the profile saw of this deployment's."""
    blocks = kv_blocks(deployment, budget, seqs)
    if profile and deployment.description in profile.deployments:
        return max(0, blocks + round(profile.kv_bytes_offset / deployment.kv.block_bytes))
    return blocks


def _step_cost(deployment: Deployment, config: EngineConfig, profile: ConstantsProfile | None) -> StepCost:
    if step_time := deployment.settings.step_time:
        return FixedStep(parse_duration_ns(step_time))
    return Roofline(deployment, config, constants_of(deployment, profile))


def constants_of(deployment: Deployment, profile: ConstantsProfile | None) -> Constants:
    """Returns the profile's constants, or else the engine's shipped ones, on this GPU. Raises `InputError`."""
    settings = deployment.settings
    if profile is None:
        return on_gpu(shipped_constants(settings.engine), deployment.gpu, shipped_gpu_factors())
    if profile.engine != settings.engine:
        raise InputError(
            f"--profile was fitted to --engine {profile.engine}, and says nothing of {settings.engine}. Give that "
            "--engine, or calibrate on runs of this one."
        )
    return on_gpu(profile.as_constants(), deployment.gpu, profile.gpu_factors)


def _deployment_warnings(deployment: Deployment) -> list[str]:
    settings = deployment.settings
    gpu = deployment.gpu
    warnings = deployment.model.warnings
    if deployment.model.quantization and not deployment.precision.is_declared:
        warnings.append(
            f"--quantization {settings.quantization} is not what {settings.model} declares: "
            "these figures are for another checkpoint of that model."
        )
    if gpu.borrows_curves:
        warnings.append(
            f"{gpu.name} has no kernel measurements: its curves are borrowed from the {GPUS[gpu.key].name}."
        )
    return warnings


def with_profile_defaults(settings: Settings) -> Settings:
    """Returns the settings with a device profile's model and way of scheduling, where they give none."""
    profile = read_profile(Path(settings.profile)) if settings.profile else None
    if not isinstance(profile, DeviceProfile):
        return settings
    if "model" not in settings.model_fields_set and profile.model != settings.model:
        settings = settings.replace(model=profile.model)
    if settings.async_scheduling is None and not profile.async_scheduling:
        settings = settings.replace(async_scheduling=False)
    return settings


def _check_profile_applies(settings: Settings, profile: DeviceProfile) -> None:
    """Refuses settings that differ from those that the profile was measured with."""
    defaults = Settings()
    measured = f"--profile holds the step times of {profile.model} in {profile.dtype} on {profile.device}"
    for name in FIXED_BY_DEVICE_PROFILE:
        value = getattr(settings, name)
        if value != getattr(defaults, name) and json_value(value) != profile.built_in.get(name):
            raise InputError(f"{measured}, so {flag_name(name)} cannot apply. Leave it out.")
    if "model" in settings.model_fields_set and _model_name(settings.model) != _model_name(profile.model):
        raise InputError(f"{measured}, not of --model {settings.model}. Calibrate for that model.")
    if settings.dtype not in ("auto", profile.dtype):
        raise InputError(f"{measured}, not in --dtype {settings.dtype}. Calibrate with that type.")
    if settings.profile and settings.changed("engine_version"):
        raise InputError(f"{measured}, with that engine's defaults, so --engine-version cannot apply. Leave it out.")


def _on_profiled_device(settings: Settings, profile: DeviceProfile, chunk_by_default: bool) -> ResolvedReplica:
    _check_profile_applies(settings, profile)
    engine_settings = profile.engine_defaults.overridden_by(settings)
    pool_tokens = profile.pool_tokens_at(engine_settings.gpu_memory_utilization)
    warnings: list[str] = []
    config = resolve_limits(
        settings,
        model_limit=profile.model_limit,
        engine_defaults=engine_settings,
        batch_limits=(profile.max_num_batched_tokens, profile.max_num_seqs),
        chunk_by_default=chunk_by_default,
        blocks_that_fit=lambda budget, seqs: int(pool_tokens // engine_settings.block_size),
        block_bytes=profile.kv_bytes_per_token * engine_settings.block_size,
        warnings=warnings,
    )
    return ResolvedReplica(
        config=config,
        gpu_memory_utilization=engine_settings.gpu_memory_utilization,
        cost=MeasuredSteps(profile.times),
        kv_bytes_per_token=profile.kv_bytes_per_token,
        hardware={
            "device": profile.device,
            "count": settings.replicas * settings.tensor_parallel_size * settings.pipeline_parallel_size,
        },
        warnings=warnings,
        profile=profile,
        api_server=ApiServerCost(request_ns=profile.times.front_end_request_ns),
    )


def _model_name(model: str) -> str:
    """Returns what a model's hub id, folder and config.json have in common."""
    path = PurePath(model)
    if path.name == "config.json":
        path = path.parent
    return path.name.lower()
