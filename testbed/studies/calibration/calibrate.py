"""Makes a cost profile, from this device or from measured runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from testbed.config.engines.defaults import TESTBED_DEFAULTS
from testbed.config.settings import Settings, definitions, flag_name, settings_where
from testbed.config.speculation import Speculation
from testbed.cost.formats import FORMAT_SETTINGS
from testbed.cost.pricing import FIXED_BY_DEVICE_PROFILE
from testbed.cost.profile import DeviceProfile, Profile
from testbed.errors import InputError
from testbed.interop.importers.bench_measurements import bench_measurements
from testbed.interop.importers.bench_results import read_bench_results
from testbed.interop.importers.bench_server import check_one_deployment, server_settings
from testbed.interop.importers.measured_speculation import speculation_notes
from testbed.interop.importers.measurements import Measurement
from testbed.interop.importers.serving_table import is_serving_table, read_serving_table
from testbed.results.run import Run
from testbed.results.storage.store import find_runs
from testbed.studies.backends.base import RealBackend
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.calibration.run_fit import fit_constants, fit_live_server, fit_server
from testbed.studies.calibration.step_fit import fit_steps
from testbed.studies.runs import Reporter

_ALL_SETTINGS = [name for name, _, _ in definitions("calibrate")]
_SURVEY_SETTINGS = settings_where(lambda flag: flag.shapes_survey)
_NOT_OF_THE_ENGINE = [
    name
    for name in (*FIXED_BY_DEVICE_PROFILE, "replicas", "speculative_config", "engine_version")
    if name not in FORMAT_SETTINGS
]
# With these a run's steps hold work that a profile has no term for, and that the simulator adds by itself.
_EXTRA_WORK = settings_where(lambda flag: flag.adds_step_work)


def calibrate(settings: Settings, sources: Sequence[Path], report: Reporter | None = None) -> tuple[Profile, list[str]]:
    """The profile and any warnings. With no `sources` it times a server or the real engine. Raises `InputError`."""
    if settings.url and not sources:
        _refuse(settings, ("device", "load_format"), "--url")
        return _from_server(settings, report)
    _refuse(settings, _SURVEY_SETTINGS, "--from" if sources else "the real engine, only to --url")
    if not sources:
        _refuse(settings, _NOT_OF_THE_ENGINE, "timing the real engine")
        return _from_engine(settings, report), []
    for source in sources:
        if not source.exists():
            raise InputError(f"--from {source}: No such file or directory.")
    kinds = {_kind(source) for source in sources}
    if len(kinds) > 1:
        raise InputError(f"--from takes one kind of measurement at a time, not {' and '.join(sorted(kinds))}.")
    if kinds == {"benchmark results"}:
        _refuse(settings, ("device", "seed", "load_format"), "fitting benchmark results")
        return _from_bench_results(settings, sources, report)
    _refuse(settings, _ALL_SETTINGS, f"fitting {min(kinds)}, which hold their own settings")
    if kinds == {"stored runs"}:
        return _from_runs(sources)
    rows = [row for source in sources for row in read_serving_table(source)]
    faults = [_fault(row) for _, row in rows]
    usable = [row for (_, row), fault in zip(rows, faults, strict=True) if isinstance(row, Measurement) and not fault]
    warnings = [f"Left out {name}: {fault}" for (name, _), fault in zip(rows, faults, strict=True) if fault]
    if not usable:
        raise InputError(f"--from {sources[0]}: no row has usable measurements. {' '.join(warnings[:1])}")
    warnings += dict.fromkeys(warning for row in usable for warning in row.warnings)
    return fit_constants(usable, report), warnings


def _fault(row: Measurement | InputError) -> str | None:
    """Why a row cannot be fitted."""
    if isinstance(row, InputError):
        return str(row)
    if row.labels["engine"] != "vllm-v1":
        return "the constants are those of vLLM V1."
    if row.settings.step_time or row.settings.profile:
        return "its step_time or profile takes the place of the constants."
    try:
        SimBackend(row.settings)
    except InputError as error:
        return str(error)
    return None if row.measured else "it has no measurements."


def _kind(source: Path) -> str:
    if source.is_dir() or source.name == "run.json":
        return "stored runs"
    is_json = source.suffix.lower() in (".json", ".jsonl")
    return "benchmark results" if is_json and not is_serving_table(source) else "tables"


def _refuse(settings: Settings, names: Iterable[str], job: str) -> None:
    for name in names:
        harmless = Settings.model_fields[name].default == getattr(settings, name) == 1
        if name in settings.model_fields_set and not harmless:
            raise InputError(f"{flag_name(name)} does not apply to {job}. Leave it out.")


def _from_engine(settings: Settings, report: Reporter | None) -> DeviceProfile:
    if "model" not in settings.model_fields_set:
        raise InputError("--model is needed to time the real engine, or --from to fit measured runs.")
    backend = RealBackend(settings)
    from testbed.real.bench.step_survey import SURVEY_S, survey_steps

    progress = (lambda seconds: report("Seconds", seconds, SURVEY_S)) if report else None
    with backend.engine.serving():
        log, longest = survey_steps(backend.engine, settings.seed, progress)
    facts = {"config": settings.as_config("real"), "engine": asdict(backend.config), "hardware": backend.hardware}
    return _device_profile(log.table(), facts, backend.kv_bytes_per_token, longest, "designed batches")


def _from_server(settings: Settings, report: Reporter | None) -> tuple[Profile, list[str]]:
    from testbed.studies.backends.remote import RemoteBackend
    from testbed.studies.calibration.live_server import live_server_settings
    from testbed.studies.calibration.server_survey import Survey

    on_known_gpu = "gpu" in settings.model_fields_set
    if not on_known_gpu:
        _refuse(settings, FIXED_BY_DEVICE_PROFILE, "a server whose --gpu is not given")
    remote = RemoteBackend(settings)
    settings = live_server_settings(settings, remote.server)
    measurements = (survey := Survey(remote, settings, report)).run()
    profile = (
        fit_constants(measurements, report)
        if on_known_gpu
        else fit_live_server(measurements, report, remote.hardware["device"])
    )
    return profile, [*remote.warnings, *survey.warnings, *_notes_on_use(profile, measurements)]


def _from_runs(sources: Sequence[Path]) -> tuple[DeviceProfile, list[str]]:
    runs: list[Run] = []
    unfit: list[str] = []
    warnings: list[str] = []
    for source in sources:
        found, faults = find_runs(source if source.is_dir() else source.parent)
        warnings += [f"Left out: {fault}" for fault in faults]
        for run in found:
            if run.backend != "real" or run.is_remote:
                continue
            if extra := _extra_work(run):
                unfit.append(f"Left out {run.path}: its steps include the time of {extra}.")
            else:
                runs.append(run)
    if unfit and not runs:
        raise InputError(f"--from {sources[0]}: no run has plain steps to fit. {unfit[0]}")
    if not runs:
        raise InputError(
            f"--from {sources[0]}: there is no run of `testbed real`. "
            "Simulated runs, and those of --url, cannot be fitted."
        )
    if any(run.info["hardware"]["count"] > 1 for run in runs):
        raise InputError("--from: a profile is of one device, and some of these runs had several. Leave those out.")
    setups = {f"{run.config['model']} on {run.info['hardware']}" for run in runs}
    if len(setups) > 1:
        raise InputError(
            f"--from: a profile is of one model on one device, but these are of {' and '.join(sorted(setups))}."
        )
    for name in ("enforce_eager", "attention_backend"):
        if len({run.config.get(name) for run in runs}) > 1:
            raise InputError(f"--from: these runs differ in {flag_name(name)}, and so in speed. Give those of one.")
    steps = {name: np.concatenate([run.steps[name] for run in runs]) for name in runs[0].steps}
    longest = max(int((run.requests.input_tokens + run.requests.output_tokens).max()) for run in runs)
    kv_bytes = runs[0].summary["kv_bytes_per_token"]
    return _device_profile(steps, runs[0].info, kv_bytes, longest, f"{len(runs)} runs"), warnings + unfit


def _extra_work(run: Run) -> str | None:
    """Names what a run's steps did beside the model's pass."""
    flags = [flag_name(name) for name in _EXTRA_WORK if run.config.get(name)]
    if run.summary.get("swapped_tokens"):
        flags.append("--preemption-mode swap")
    if run.config.get("kv_tier", "none") != "none":
        flags.append("--kv-tier")
    return " and ".join(flags) or None


def _device_profile(
    steps: Mapping[str, Any], facts: Mapping[str, Any], kv_bytes_per_token: int, longest: int, origin: str
) -> DeviceProfile:
    """`facts` has a run's `config`, `engine` and `hardware`."""
    times, held_out = fit_steps(steps)
    config, engine = facts["config"], facts["engine"]
    default_utilization = TESTBED_DEFAULTS.gpu_memory_utilization
    share = default_utilization / (config["gpu_memory_utilization"] or default_utilization)
    formats = "".join(
        f", with {flag_name(name)} {own}" for name in FORMAT_SETTINGS if (own := facts["hardware"].get(name))
    )
    return DeviceProfile(
        fitted_to=f"{len(steps['steps']):,} steps of {origin}{formats}",
        held_out=held_out,
        model=config["model"],
        dtype=facts["hardware"]["dtype"],
        device=facts["hardware"]["device"],
        times=times,
        async_scheduling=engine["async_scheduling"],
        block_size=engine["block_size"],
        kv_bytes_per_token=kv_bytes_per_token,
        max_num_batched_tokens=engine["max_num_batched_tokens"],
        max_num_seqs=engine["max_num_seqs"],
        model_limit=engine["max_model_len"],
        pool_tokens=round(engine["num_blocks"] * engine["block_size"] * share),
        measured_up_to={"tokens": times.tokens[-1][0], "sequences": times.sampled[-1][0], "context": longest},
    )


def _from_bench_results(
    settings: Settings, sources: Sequence[Path], report: Reporter | None
) -> tuple[Profile, list[str]]:
    results = [(source.name, result) for source in sources for result in read_bench_results(source)]
    if not any(result.mean_tpot_ms for _, result in results):
        raise InputError("--from: no result has a mean_tpot_ms, so decoding cannot be fitted. Measure longer answers.")
    if "model" not in settings.model_fields_set:
        models = {result.tokenizer_id or result.model_id for _, result in results}
        if len(models) > 1 or not all(models):
            raise InputError("--from: the results do not name one model. Say which it was with --model.")
        settings = settings.replace(model=models.pop())
    on_known_gpu = "gpu" in settings.model_fields_set
    if not on_known_gpu:
        _refuse(settings, FIXED_BY_DEVICE_PROFILE, "a server whose --gpu is not given")
        check_one_deployment([result for _, result in results])
    measurements: list[Measurement] = []
    warnings: list[str] = []
    for name, result in results:
        server = server_settings(name, result, settings, warnings)
        # A setting that cannot be simulated would otherwise drop its result from the fit without a word.
        Speculation.simulated(server)
        if on_known_gpu:
            SimBackend(server)
        measurements += bench_measurements(name, result, server, warnings)
    profile = fit_constants(measurements, report) if on_known_gpu else fit_server(measurements, report)
    return profile, [*dict.fromkeys(warnings), *_notes_on_use(profile, measurements)]


def _notes_on_use(profile: Profile, measurements: Sequence[Measurement]) -> list[str]:
    """Names the flags that a simulation of the measured server needs beside the profile."""
    notes = speculation_notes([measurement.settings for measurement in measurements])
    replicas = measurements[0].settings.replicas
    if isinstance(profile, DeviceProfile) and replicas > 1:
        notes.append(f"The profile is of one of the server's replicas. To simulate all, add --replicas {replicas}.")
    return notes
