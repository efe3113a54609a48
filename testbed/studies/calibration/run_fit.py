"""Fits a profile to end-to-end measurements, and finds its error on those left out in turn."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

from testbed.cost.constants import Constants, shipped_constants
from testbed.cost.deployment import Deployment
from testbed.cost.profile import ConstantsProfile, DeviceProfile, Profile, StepTimes
from testbed.cost.weights import weight_bytes
from testbed.errors import InputError
from testbed.interop.importers.measurements import Measurement
from testbed.studies.calibration.fitting import NOISE, SIMULATIONS_WORTH_A_WORKER, Fit, Values, try_predict
from testbed.studies.calibration.prediction import replay
from testbed.studies.runs import Reporter
from testbed.studies.search.workers import workers
from testbed.studies.validation.serving_checks import Check, error_sizes

AnyProfile = TypeVar("AnyProfile", ConstantsProfile, DeviceProfile)
_FOLDS = 5
# A larger table is thinned evenly for the fit, and all its rows are predicted.
_MAX_RUNS = 100
# A user's own measurements may move the constants this much further than the public ones were allowed to.
_FREEDOM = 2
# A run that stops at a time is fitted on this much of it for each token of an answer, and a fifth as much
# for each of a prompt. By then it has settled.
_WINDOW_NS_PER_TOKEN = 120_000_000
_LARGE_STEP = 1 << 20
_BENDS = (4, 16, 64, 256)


def shortened(measurement: Measurement) -> Measurement:
    if not measurement.window_ns:
        return measurement
    load = measurement.workload()
    enough_ns = int((load.output_tokens.mean() + load.input_tokens.mean() / 5) * _WINDOW_NS_PER_TOKEN)
    return replace(measurement, window_ns=min(measurement.window_ns, enough_ns))


def constants_profile(values: Values) -> ConstantsProfile:
    return ConstantsProfile(constants=values)


def fit_constants(measurements: Sequence[Measurement], report: Reporter | None) -> ConstantsProfile:
    """Refits the GPU cost model's constants, starting from the shipped ones."""
    shipped = asdict(shipped_constants())
    priors = {field.name: (shipped[field.name], _FREEDOM * field.metadata["spread"]) for field in fields(Constants)}
    profile = _fit(measurements, priors, constants_profile, 1 if len(measurements) > 40 else 3, report)
    deployments = set()
    for measurement in measurements:
        with suppress(InputError):
            deployments.add(Deployment.of(measurement.settings).description)
    return profile.model_copy(update={"deployments": sorted(deployments)})


def fit_server(
    measurements: Sequence[Measurement],
    report: Reporter | None,
    device: str = "the benchmarked server",
    bends: bool = False,
) -> DeviceProfile:
    """For a server on an unknown device: a step has a fixed time, and one for each thing that it computes.

    With `bends`, a token's time may differ with the size of the step, which takes measurements of all sizes.
    """
    settings, workloads = measurements[0].settings, [each.workload() for each in measurements]
    deployment = Deployment.of(settings.replace(dtype="auto"))
    model, weights = deployment.model, weight_bytes(deployment, 0)
    mixer = model.layers[0].mixer
    # The lightest load's TPOT is about the time to read the weights, and its TTFT that of the prompt's tokens.
    step_ns = 0.8e6 * min(each.measured.get("mean_tpot_ms", each.measured["mean_ttft_ms"]) for each in measurements)
    token_ns = 0.6e6 * min(
        each.measured["mean_ttft_ms"] / load.input_tokens.mean()
        for each, load in zip(measurements, workloads, strict=True)
    )
    guesses = {
        "step_ns": step_ns,
        "token_ns": token_ns,
        "sample_ns": token_ns / 2,
        "context_token_ns": step_ns * deployment.kv_bytes_per_token / weights,
        "prefill_pair_ns": token_ns * 4 * model.num_layers * mixer.num_heads * mixer.head_dim / weights,
        "front_end_ns": 8e6,
    }
    longest = max(int((load.input_tokens + load.output_tokens).max()) for load in workloads)
    seqs = settings.max_num_seqs or 256
    facts = {
        "model": settings.model,
        "dtype": settings.dtype,
        "device": device,
        **asdict(deployment.engine_settings),
        "kv_bytes_per_token": deployment.kv_bytes_per_token,
        "max_num_batched_tokens": settings.max_num_batched_tokens or 2048,
        "max_num_seqs": seqs,
        "model_limit": settings.max_model_len or model.max_len,
        # Unless its size is given, the pool is taken never to fill.
        "pool_tokens": (settings.num_blocks or 0) * deployment.engine_settings.block_size
        or seqs * (model.max_len or longest),
    }
    priors = {name: (guess, 1.0) for name, guess in guesses.items()}
    priors |= {f"up_to_{size}": (1.0, 1.0) for size in _BENDS if bends}
    return _fit(measurements, priors, partial(_server, facts), 4 if bends else 3, report)


def fit_live_server(measurements: Sequence[Measurement], report: Reporter | None, device: str) -> DeviceProfile:
    """A server does not tell whether it plans a step ahead, which costs a new request a step's wait. Both are tried."""
    given = measurements[0].settings
    ways = [given.async_scheduling] if given.async_scheduling is not None else [True, False]
    readings = (
        [replace(own, settings=own.settings.replace(async_scheduling=way)) for own in measurements] for way in ways
    )
    profiles = [fit_server(each, report, device, bends=True) for each in readings]
    return min(profiles, key=lambda own: sum(error["median"] + error["p90"] for error in own.held_out.values()))


def _server(facts: dict[str, Any], values: Values) -> DeviceProfile:
    tokens = [(1, values["step_ns"] + values["token_ns"])]
    for size in (*(own for own in _BENDS if f"up_to_{own}" in values), _LARGE_STEP):
        rise_ns = (size - tokens[-1][0]) * values["token_ns"] * values.get(f"up_to_{size}", 1)
        tokens.append((size, tokens[-1][1] + rise_ns))
    times = StepTimes(
        tokens=tokens,
        sampled=[(1, values["sample_ns"])],
        context_token_ns=values["context_token_ns"],
        prefill_pair_ns=values["prefill_pair_ns"],
        front_end_ns=values["front_end_ns"],
    )
    return DeviceProfile(**facts, times=times)


def _fit(
    measurements: Sequence[Measurement],
    priors: Mapping[str, tuple[float, float]],
    make_profile: Callable[[Values], AnyProfile],
    rounds: int,
    report: Reporter | None,
) -> AnyProfile:
    stride = -(-len(measurements) // _MAX_RUNS)
    fitted = [shortened(each) for each in measurements[::stride]]
    groups = [(each.settings.model, each.settings.gpu) for each in fitted]
    done, checks = count(1), list[Check]()

    def tick() -> None:
        if report:
            report("Fitting", next(done), rounds * len(priors) + _FOLDS)

    with workers(len(fitted) * len(priors) // 4 // SIMULATIONS_WORTH_A_WORKER) as pool:
        mapper = pool.map
        fit = Fit(fitted, groups, priors, make_profile, mapper)
        if not fit.has_data:
            cause = try_predict(fitted[0], make_profile(fit.values))
            raise InputError(f"--from: nothing can be fitted. {cause if isinstance(cause, InputError) else ''}")
        for _ in range(rounds):
            fit.differentiate(tick)
            fit.improve()
            fit.improve()
        # Run i belongs to the fold of the fitted run that stands for it.
        folds = [index // stride % _FOLDS for index in range(len(measurements))]
        for fold in sorted(set(folds)) if len(fitted) > 1 else ():
            profile = make_profile(fit.without([own == fold for own in folds[::stride]]))
            left_out = [each for each, own in zip(measurements, folds, strict=True) if own == fold]
            predictions = mapper(partial(try_predict, profile=profile), left_out)
            checks += [Check(each.id, each, figures) for each, figures in zip(left_out, predictions, strict=True)]
            tick()
        profile = make_profile(fit.values)
        largest = list(mapper(partial(_largest, profile=profile), fitted))
    facts = {
        "fitted_to": f"{len(fitted)} measurements" + (f" of {len(measurements)}" if stride > 1 else ""),
        "held_out": {key: sizes for key in NOISE if (sizes := error_sizes(check.error(key) for check in checks))},
        "measured_up_to": {name: max(each[name] for each in largest) for name in largest[0]},
    }
    return profile.model_copy(update=facts)


def _largest(measurement: Measurement, profile: Profile) -> dict[str, int]:
    try:
        return replay(measurement, profile).largest
    except InputError:
        return {"tokens": 0, "sequences": 0, "context": 0}
