"""Makes a device's profile from steps of the real engine: those of designed batches, or those of stored runs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np

from testbed.config.engines.defaults import TESTBED_DEFAULTS
from testbed.config.settings import Settings, flag_name, settings_where
from testbed.cost.formats import FORMAT_SETTINGS
from testbed.cost.profile import DeviceProfile
from testbed.errors import InputError
from testbed.results.run import Run
from testbed.results.storage.store import find_runs
from testbed.studies.backends.real import RealBackend
from testbed.studies.calibration.step_fit import fit_steps
from testbed.studies.runs import Reporter

# With these a run's steps hold work that a profile has no term for, and that the simulator adds by itself.
_EXTRA_WORK = settings_where(lambda flag: flag.adds_step_work)


def profile_engine(settings: Settings, report: Reporter | None) -> DeviceProfile:
    """Loads the model, and times designed batches on it. Raises `InputError`."""
    if "model" not in settings.model_fields_set:
        raise InputError("--model is needed to time the real engine, or --from to fit measured runs.")
    return profile_backend(RealBackend(settings), settings, report)


def profile_backend(
    backend: RealBackend, settings: Settings, report: Reporter | None, max_rounds: int | None = None
) -> DeviceProfile:
    """Times designed batches on a model that is already loaded, with the `settings` that it was loaded by."""
    from testbed.real.bench.step_survey import SURVEY_S, survey_steps

    progress = (lambda seconds: report("Seconds", seconds, SURVEY_S)) if report else None
    with backend.engine.serving():
        log, longest = survey_steps(backend.engine, settings.seed, progress, max_rounds)
    run_info = {"config": settings.as_config("real"), "engine": asdict(backend.config), "hardware": backend.hardware}
    return _device_profile(log.table(), run_info, backend.kv_bytes_per_token, longest, "designed batches")


def profile_stored_runs(sources: Sequence[Path]) -> tuple[DeviceProfile, list[str]]:
    """Fits the steps of stored runs. Also returns warnings of the runs that it left out. Raises `InputError`."""
    measured: list[Run] = []
    warnings: list[str] = []
    for source in sources:
        found, errors = find_runs(source if source.is_dir() else source.parent)
        measured += [run for run in found if run.backend == "real" and not run.is_remote]
        warnings += [f"Left out: {error}" for error in errors]
    if not measured:
        raise InputError(
            f"--from {sources[0]}: there is no run of `testbed real`. "
            "Simulated runs, and those of --url, cannot be fitted."
        )

    runs: list[Run] = []
    left_out: list[str] = []
    for run in measured:
        if extra_work := _extra_work(run):
            left_out.append(f"Left out {run.path}: its steps include the time of {extra_work}.")
        else:
            runs.append(run)
    if not runs:
        raise InputError(f"--from {sources[0]}: no run has plain steps to fit. {left_out[0]}")
    _check_one_setup(runs)

    steps = {name: np.concatenate([run.steps[name] for run in runs]) for name in runs[0].steps}
    longest = max(int((run.requests.input_tokens + run.requests.output_tokens).max()) for run in runs)
    kv_bytes_per_token = cast(int, runs[0].summary["kv_bytes_per_token"])
    profile = _device_profile(steps, runs[0].info, kv_bytes_per_token, longest, f"{len(runs)} runs")
    return profile, warnings + left_out


def _check_one_setup(runs: list[Run]) -> None:
    """Raises `InputError` unless all runs had one model, one device and the same kernels."""
    if any(run.info["hardware"]["count"] > 1 for run in runs):
        raise InputError("--from: a profile is of one device, and some of these runs had several. Leave those out.")
    setups = {f"{run.config['model']} on {_identity(run.info['hardware'])}" for run in runs}
    if len(setups) > 1:
        raise InputError(
            f"--from: a profile is of one model on one device, but these are of {' and '.join(sorted(setups))}."
        )
    for name in ("enforce_eager", "attention_backend"):
        if len({run.config.get(name) for run in runs}) > 1:
            raise InputError(f"--from: these runs differ in {flag_name(name)}, and so in speed. Give those of one.")


def _identity(hardware: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the engine's choices, whose measured gains differ from start to start, and what older runs lack."""
    return {key: value for key, value in hardware.items() if key not in ("kernels", "gpu_memory_bytes")}


def _extra_work(run: Run) -> str | None:
    """Names what a run's steps did beside the model's pass."""
    flags = [flag_name(name) for name in _EXTRA_WORK if run.config.get(name)]
    if run.summary.get("swapped_tokens"):
        flags.append("--preemption-mode swap")
    if run.config.get("kv_tier", "none") != "none":
        flags.append("--kv-tier")
    return " and ".join(flags) or None


def _device_profile(
    steps: Mapping[str, Any], run_info: Mapping[str, Any], kv_bytes_per_token: int, longest_context: int, origin: str
) -> DeviceProfile:
    """Fits `steps`. `run_info` has a run's `config`, `engine` and `hardware`, and `origin` says where they are from."""
    times, held_out = fit_steps(steps)
    config = run_info["config"]
    engine = run_info["engine"]
    hardware = run_info["hardware"]
    default_utilization = TESTBED_DEFAULTS.gpu_memory_utilization
    formats = "".join(f", with {flag_name(name)} {hardware[name]}" for name in FORMAT_SETTINGS if hardware.get(name))
    max_tokens, _ = times.tokens[-1]
    max_sequences, _ = times.sampled[-1]
    as_measured = DeviceProfile(
        fitted_to=f"{len(steps['steps']):,} steps of {origin}{formats}",
        held_out=held_out,
        model=config["model"],
        dtype=hardware["dtype"],
        device=hardware["device"],
        times=times,
        async_scheduling=engine["async_scheduling"],
        block_size=engine["block_size"],
        kv_bytes_per_token=kv_bytes_per_token,
        max_num_batched_tokens=engine["max_num_batched_tokens"],
        max_num_seqs=engine["max_num_seqs"],
        model_limit=engine["max_model_len"],
        gpu_memory_utilization=config["gpu_memory_utilization"] or default_utilization,
        pool_tokens=engine["num_blocks"] * engine["block_size"],
        gpu_memory_bytes=hardware.get("gpu_memory_bytes"),
        measured_up_to={"tokens": max_tokens, "sequences": max_sequences, "context": longest_context},
    )
    # A profile holds the size of the pool at the default utilisation.
    pool_tokens = max(1, round(as_measured.pool_tokens_at(default_utilization)))
    return as_measured.model_copy(update={"gpu_memory_utilization": default_utilization, "pool_tokens": pool_tokens})
