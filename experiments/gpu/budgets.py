"""A sweep of token budgets: measured ITL percentiles, beside what the simulator predicts for the same requests."""

from functools import cache
from typing import Any

import testbed
from experiments.gpu import aims
from experiments.gpu.target import Target, with_budget
from experiments.harness import print_table
from testbed.cost.profile import write_profile
from testbed.studies.calibration.device_profile import profile_backend

BUDGETS = (256, 512, 1024, 2048, 8192)
# Prompts are longer than most budgets, and arrive often enough that over 1% of the gaps hold one.
_REQUESTS_PER_S = 6
_REQUESTS = 64
_PERCENTILES = ("median", "p90", "p99")
# Half as many as `testbed calibrate` takes.
_SURVEY_ROUNDS = 4


def beside_shipped_model(target: Target) -> None:
    gpu = aims.GPU if target.is_rehearsal else target.machine.gpu
    if gpu is None:
        print(f"The simulator does not know the {target.machine.device}, so it predicts nothing without a profile.")
        _print_sweep(target, None)
        return
    print(f"The prediction is the shipped cost model's, of vLLM on {gpu}. It has seen nothing of this run.")
    _print_sweep(target, {"gpu": gpu, "async_scheduling": True})


def beside_calibrated_model(target: Target) -> None:
    rounds = 1 if target.is_rehearsal else _SURVEY_ROUNDS
    profile = profile_backend(target.backend, target.settings, None, rounds)
    write_profile(profile, target.profile)
    errors = profile.held_out["step_ms"]
    print(
        f"{target.profile.name} is fitted to {profile.fitted_to}. On steps left out, the median error is "
        f"{errors['median']:.1%} and the p90 {errors['p90']:.1%}. It was not fitted to the sweep."
    )
    _print_sweep(target, {"profile": target.profile})


def _load(target: Target) -> dict[str, Any]:
    shrink = target.shrink
    return {
        "input_len": f"{1024 // shrink}-{3072 // shrink}",
        "output_len": 128 // shrink,
        "num_prompts": _REQUESTS // shrink,
    }


@cache
def _measured(target: Target, budget: int) -> dict[str, Any]:
    with with_budget(target.backend.engine, budget):
        return target.serve(_REQUESTS_PER_S, **_load(target))


def _print_sweep(target: Target, cost_model: dict[str, Any] | None) -> None:
    load = _load(target)
    print(
        f"\nEach budget serves the same {load['num_prompts']} Poisson arrivals, {target.pace(_REQUESTS_PER_S)} a "
        f"second, with {load['input_len']} tokens in and {load['output_len']} out."
    )

    def row(budget: int) -> list[str]:
        measured = _measured(target, budget)
        predicted = None
        if cost_model:
            predicted = testbed.simulate(
                model=target.model,
                max_num_batched_tokens=budget,
                max_num_seqs=target.settings.max_num_seqs,
                enable_prefix_caching=False,
                request_rate=target.pace(_REQUESTS_PER_S),
                out=None,
                **load,
                **cost_model,
            ).summary
        cells = [f"{budget:,}", f"{measured['mean_ttft_ms']:.1f}"]
        for percentile in _PERCENTILES:
            key = f"{percentile}_itl_ms"
            cells.append(f"{measured[key]:.2f}")
            cells.append(f"{predicted[key]:.2f} ({predicted[key] / measured[key] - 1:+.0%})" if predicted else "")
        return cells

    headers = ["Token budget", "Measured mean TTFT, ms"]
    for percentile in _PERCENTILES:
        headers += [f"Measured {percentile} ITL, ms", "Predicted"]
    print_table(headers, (row(budget // target.shrink) for budget in BUDGETS))
