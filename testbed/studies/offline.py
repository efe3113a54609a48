"""`testbed real latency` and `testbed real throughput`: vLLM's two offline benchmarks, as settings of a study."""

from collections.abc import Mapping
from typing import Any

from testbed.config.settings import flag_name, settings_where
from testbed.errors import InputError

# vLLM's defaults.
_SIZES = {"batch_size": 8, "num_iters": 30, "num_iters_warmup": 10}
_LENGTHS = {"input_len": 32, "output_len": 128}
_PACING_SETTINGS = settings_where(lambda flag: flag.paces_load)


def offline_values(benchmark: str | None, values: dict[str, Any], sizes: Mapping[str, int | None]) -> dict[str, Any]:
    """`sizes` are the flags that only `latency` has. Raises `InputError`."""
    given = {name: size for name, size in sizes.items() if size is not None}
    if given and benchmark != "latency":
        raise InputError(f"{flag_name(min(given))} applies only to `testbed real latency`.")
    # The settings of a stored run say all that there is to say.
    if benchmark is None or (benchmark == "latency" and values.get("in_batches") and not given):
        return values
    for name in (*_PACING_SETTINGS, *("num_prompts", "num_warmups") * (benchmark == "latency")):
        if name in values:
            raise InputError(f"{flag_name(name)} does not apply to `testbed real {benchmark}`. Leave it out.")
    if benchmark == "throughput":
        return values | {"request_rate": "inf"}
    batch, timed, untimed = (_SIZES | given).values()
    pace = {"max_concurrency": batch, "in_batches": True, "num_prompts": batch * timed, "num_warmups": batch * untimed}
    return ({} if values.keys() & {"trace", "workload"} else _LENGTHS) | values | pace | {"request_rate": "inf"}
