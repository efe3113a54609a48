"""`testbed real latency` and `testbed real throughput`: vLLM's two offline benchmarks, as settings of a study."""

from collections.abc import Iterable, Mapping
from typing import Any

from testbed.config.settings import flag_name, settings_where
from testbed.errors import InputError

# vLLM's defaults.
_SIZES = {"batch_size": 8, "num_iters": 30, "num_iters_warmup": 10}
_LENGTHS = {"input_len": 32, "output_len": 128}
_PACING_SETTINGS = settings_where(lambda flag: flag.paces_load)


def offline_values(benchmark: str | None, values: dict[str, Any], sizes: Mapping[str, int | None]) -> dict[str, Any]:
    """Returns the values of the study that runs a benchmark. Raises `InputError`.

    `sizes` are the flags that only `latency` has.
    """
    given_sizes = {name: size for name, size in sizes.items() if size is not None}
    if given_sizes and benchmark != "latency":
        raise InputError(f"{flag_name(min(given_sizes))} applies only to `testbed real latency`.")
    if benchmark is None:
        return values
    if benchmark == "throughput":
        _refuse(values, _PACING_SETTINGS, benchmark)
        return values | {"request_rate": "inf"}
    if values.get("in_batches") and not given_sizes:
        # These are the settings of a stored run, which are complete.
        return values
    _refuse(values, (*_PACING_SETTINGS, "num_prompts", "num_warmups"), benchmark)
    return _latency_values(values, _SIZES | given_sizes)


def _latency_values(values: dict[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    if "trace" not in values and "workload" not in values:
        values = _LENGTHS | values
    batch_size = sizes["batch_size"]
    return values | {
        "max_concurrency": batch_size,
        "in_batches": True,
        "num_prompts": batch_size * sizes["num_iters"],
        "num_warmups": batch_size * sizes["num_iters_warmup"],
        "request_rate": "inf",
    }


def _refuse(values: Mapping[str, Any], names: Iterable[str], benchmark: str) -> None:
    for name in names:
        if name in values:
            raise InputError(f"{flag_name(name)} does not apply to `testbed real {benchmark}`. Leave it out.")
