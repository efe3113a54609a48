"""Makes a cost profile, from this device or from measured runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from testbed.config.settings import Settings, definitions, flag_name, settings_where
from testbed.config.speculation import Speculation
from testbed.cost.deployment import Deployment
from testbed.cost.formats import FORMAT_SETTINGS
from testbed.cost.profile import DeviceProfile, Profile
from testbed.cost.resolved_replica import FIXED_BY_DEVICE_PROFILE
from testbed.errors import InputError
from testbed.interop.importers.bench_measurements import bench_measurements
from testbed.interop.importers.bench_results import BenchResult, read_bench_results
from testbed.interop.importers.bench_server import check_one_deployment, recorded_settings, server_settings
from testbed.interop.importers.measured_speculation import speculation_notes
from testbed.interop.importers.measurements import Measurement
from testbed.interop.importers.row_settings import VLLM_V0
from testbed.interop.importers.serving_table import is_serving_table, read_serving_table
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.calibration.candidate_runs import usual_settings
from testbed.studies.calibration.device_profile import profile_engine, profile_stored_runs
from testbed.studies.calibration.next_runs import NextRun
from testbed.studies.calibration.run_fit import Fitted, first_runs, fit_constants
from testbed.studies.calibration.server_fit import fit_live_server, fit_server
from testbed.studies.runs import Reporter

_ALL_SETTINGS = [name for name, _, _ in definitions("calibrate")]
_REAL_ENGINE_SETTINGS = ("device", "load_format", "num_threads")
_SURVEY_SETTINGS = settings_where(lambda flag: flag.shapes_survey)
_SIMULATOR_SETTINGS = [
    name
    for name in (*FIXED_BY_DEVICE_PROFILE, "replicas", "speculative_config", "engine_version")
    if name not in FORMAT_SETTINGS
]
_BATCH_LIMITS = ("max_num_batched_tokens", "max_num_seqs")
# The kinds of file that `--from` takes.
_STORED = "stored runs"
_RESULTS = "benchmark results"
_TABLES = "tables"

# Results of `vllm bench serve`, each with its name.
Results = Sequence[tuple[str, BenchResult]]


def calibrate(settings: Settings, sources: Sequence[Path], report: Reporter | None = None) -> tuple[Profile, list[str]]:
    """Returns a profile, and any warnings. Raises `InputError`."""
    fitted, warnings = fit_profile(settings, sources, report)
    return fitted.profile, warnings


def fit_profile(settings: Settings, sources: Sequence[Path], report: Reporter | None) -> tuple[Fitted, list[str]]:
    """Fits the files in `sources` and the server at `--url`, or else times the real engine. Raises `InputError`."""
    by_kind: dict[str, list[Path]] = {}
    for source in sources:
        if not source.exists():
            raise InputError(f"--from {source}: No such file or directory.")
        by_kind.setdefault(_source_kind(source), []).append(source)
    if settings.url and by_kind.keys() <= {_RESULTS}:
        _refuse(settings, _REAL_ENGINE_SETTINGS, "--url")
        return _from_server(settings, _read_results(sources), report)
    if sources:
        _refuse(settings, _SURVEY_SETTINGS, "--from")
        return _from_files(settings, by_kind, report)
    _refuse(settings, _SURVEY_SETTINGS, "the real engine, only to --url")
    _refuse(settings, _SIMULATOR_SETTINGS, "timing the real engine")
    return Fitted(profile_engine(settings, report)), []


def has_nothing_to_fit(settings: Settings, sources: Sequence[Path]) -> bool:
    """Says whether the flags describe a deployment on a simulated GPU, and give no measurement of it."""
    return "gpu" in settings.model_fields_set and not (sources or settings.url)


def runs_to_start_with(settings: Settings) -> list[NextRun]:
    """Names the first runs to measure on a deployment. Raises `InputError`."""
    if "model" not in settings.model_fields_set:
        raise InputError("--gpu needs --model to name runs to measure, or --from or --url to fit some.")
    idle = [name for name in _SURVEY_SETTINGS if name not in ("input_len", "output_len")]
    _refuse(settings, (*idle, *_REAL_ENGINE_SETTINGS, "seed"), "naming runs to measure")
    return first_runs(settings)


def _from_files(
    settings: Settings, by_kind: dict[str, list[Path]], report: Reporter | None
) -> tuple[Fitted, list[str]]:
    if _STORED in by_kind and len(by_kind) > 1:
        raise InputError(f"--from takes {_STORED} by themselves, not {' and '.join(sorted(by_kind))}.")
    if by_kind.keys() == {_RESULTS}:
        _refuse(settings, (*_REAL_ENGINE_SETTINGS, "seed"), f"fitting {_RESULTS}")
        return _from_bench_results(settings, _read_results(by_kind[_RESULTS]), report)
    kind = _STORED if _STORED in by_kind else _TABLES
    _refuse(settings, _ALL_SETTINGS, f"fitting {kind}, which hold their own settings")
    if kind == _STORED:
        profile, warnings = profile_stored_runs(by_kind[_STORED])
        return Fitted(profile), warnings
    return _from_tables(by_kind[_TABLES], _read_results(by_kind.get(_RESULTS, [])), report)


def _source_kind(source: Path) -> str:
    if source.is_dir() or source.name == "run.json":
        return _STORED
    if source.suffix.lower() in (".json", ".jsonl") and not is_serving_table(source):
        return _RESULTS
    return _TABLES


def _refuse(settings: Settings, names: Iterable[str], job: str) -> None:
    """Raises `InputError` if any of these settings is given, except for a count that is given as its default of 1."""
    for name in names:
        harmless = Settings.model_fields[name].default == getattr(settings, name) == 1
        if name in settings.model_fields_set and not harmless:
            raise InputError(f"{flag_name(name)} does not apply to {job}. Leave it out.")


def _from_tables(sources: Sequence[Path], results: Results, report: Reporter | None) -> tuple[Fitted, list[str]]:
    usable: list[Measurement] = []
    warnings: list[str] = []
    for source in sources:
        for name, row in read_serving_table(source):
            if isinstance(row, InputError):
                warnings.append(f"Left out {name}: {row}")
            elif reason := _why_unusable(row):
                warnings.append(f"Left out {name}: {reason}")
            else:
                usable.append(row)
    if not usable:
        raise InputError(f"--from {sources[0]}: no row has usable measurements. {' '.join(warnings[:1])}")
    warnings += dict.fromkeys(warning for row in usable for warning in row.warnings)
    if results:
        deployments = {Deployment.of(row.settings).description for row in usable}
        if len(deployments) > 1:
            raise InputError(
                f"--from: {results[0][0]} does not say which of the table's {len(deployments)} deployments it is of. "
                "Add it to the table as a row, or give only the rows of its deployment."
            )
    usable += _further_measurements(results, usable, warnings)
    return fit_constants(usable, report), warnings


def _why_unusable(row: Measurement) -> str | None:
    """Says why a table's row cannot be fitted, or returns None if it can."""
    if row.labels["engine"] == VLLM_V0:
        return "the constants are those of vLLM V1."
    if row.settings.step_time or row.settings.profile:
        return "its step_time or profile takes the place of the constants."
    try:
        SimBackend(row.settings)
    except InputError as error:
        return str(error)
    if not row.measured:
        return "it has no measurements."
    return None


def _from_server(settings: Settings, results: Results, report: Reporter | None) -> tuple[Fitted, list[str]]:
    from testbed.studies.backends.remote import RemoteBackend
    from testbed.studies.calibration.live_server import live_server_settings, server_defaults
    from testbed.studies.calibration.server_survey import ServerCalibration

    on_known_gpu = "gpu" in settings.model_fields_set
    if not on_known_gpu:
        _refuse(settings, FIXED_BY_DEVICE_PROFILE, "a server whose --gpu is not given")
    remote = RemoteBackend(settings)
    settings = live_server_settings(settings, remote.server)
    # A result that cannot be used is refused before the minutes that the survey takes.
    _measurements_of(results, settings, [], has_other_runs=True)
    survey = ServerCalibration(remote, settings, report)
    measurements = survey.run()
    warnings = [*remote.warnings, *survey.warnings]
    measurements += _further_measurements(results, measurements, warnings)
    if on_known_gpu:
        fitted = fit_constants(measurements, report)
    else:
        async_by_default = server_defaults(settings, remote.server).async_scheduling
        fitted = fit_live_server(measurements, report, remote.hardware["device"], async_by_default)
    return fitted, [*warnings, *_notes_on_use(fitted.profile, measurements)]


def _read_results(sources: Sequence[Path]) -> Results:
    """Returns the results in some files, each with a name. Raises `InputError`."""
    results = []
    for source in sources:
        found = read_bench_results(source)
        for number, result in enumerate(found, 1):
            results.append((source.name if len(found) == 1 else f"{source.name}, result {number}", result))
    return results


def _from_bench_results(settings: Settings, results: Results, report: Reporter | None) -> tuple[Fitted, list[str]]:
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
    warnings: list[str] = []
    measurements = _measurements_of(results, settings, warnings, has_other_runs=False)
    fitted = fit_constants(measurements, report) if on_known_gpu else fit_server(measurements, report)
    return fitted, [*dict.fromkeys(warnings), *_notes_on_use(fitted.profile, measurements)]


def _measurements_of(results: Results, given: Settings, warnings: list[str], has_other_runs: bool) -> list[Measurement]:
    """Returns the measurements of results from the server that `given` describes. Raises `InputError`."""
    on_known_gpu = "gpu" in given.model_fields_set
    if not on_known_gpu:
        check_one_deployment([result for _, result in results])
    recorded = [recorded_settings(result) for _, result in results]
    # One flag cannot describe runs whose batch limits differ, so it stands for those that record none.
    varied = [name for name in _BATCH_LIMITS if has_other_runs or len({str(own.get(name)) for own in recorded}) > 1]
    measurements: list[Measurement] = []
    for (name, result), own in zip(results, recorded, strict=True):
        limits = {limit: own[limit] for limit in varied if limit in own}
        server = server_settings(name, result, given.overridden(limits, _BATCH_LIMITS, f"--from {name}"), warnings)
        # A setting that cannot be simulated would otherwise drop its result from the fit without a word.
        Speculation.simulated(server)
        if on_known_gpu:
            SimBackend(server)
        is_alone = len(results) == 1 and not has_other_runs
        measurements += bench_measurements(name, result, server, warnings, in_parts=is_alone)
    return measurements


def _further_measurements(results: Results, measured: Sequence[Measurement], warnings: list[str]) -> list[Measurement]:
    """Returns the measurements of results from the server that most other runs were of. Raises `InputError`."""
    if not results:
        return []
    return _measurements_of(results, usual_settings(measured), warnings, has_other_runs=True)


def _notes_on_use(profile: Profile, measurements: Sequence[Measurement]) -> list[str]:
    """Names the flags that a simulation of the measured server needs beside the profile."""
    notes = speculation_notes([measurement.settings for measurement in measurements])
    replicas = measurements[0].settings.replicas
    if isinstance(profile, DeviceProfile) and replicas > 1:
        notes.append(f"The profile is of one of the server's replicas. To simulate all, add --replicas {replicas}.")
    return notes
