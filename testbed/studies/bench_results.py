"""Reads the result files of `vllm bench serve`."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

from testbed.config.files import read_text
from testbed.config.groups.load import MAX_REQUESTS
from testbed.config.settings import Settings
from testbed.config.spreads import MAX_TOKENS
from testbed.config.units import NS_PER_S
from testbed.errors import InputError
from testbed.studies.measurements import LENGTH_SPREAD, Measurement
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

Seconds = Annotated[float, Field(ge=0, lt=4e9)]
Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
# A detailed result is cut into this many stretches of requests, so that some can be left out of a fit.
_PARTS = 4
_SIDES = (-LENGTH_SPREAD, LENGTH_SPREAD)
_FEWEST_IN_A_PART = 5


class BenchResult(BaseModel):
    """The lists are there only with `--save-detailed`, and `start_times` only in newer releases."""

    model_id: str = ""
    tokenizer_id: str | None = None
    completed: PositiveInt = Field(le=MAX_REQUESTS)
    failed: NonNegativeInt = 0
    request_rate: float = Field(gt=0)
    burstiness: float = Field(1, ge=0.001)
    max_concurrency: PositiveInt | None = None
    total_input_tokens: PositiveInt = Field(lt=1 << 60)
    total_output_tokens: PositiveInt = Field(lt=1 << 60)
    mean_ttft_ms: float = Field(gt=0, lt=1e9)
    mean_tpot_ms: float = Field(gt=0, lt=1e9)
    input_lens: list[Tokens] = []
    output_lens: list[Tokens] = []
    ttfts: list[Seconds] = []
    itls: list[list[Seconds]] = []
    start_times: list[Seconds] = []

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.failed > 0.01 * self.completed:
            raise ValueError(f"{self.failed} requests failed, so the server's load is unknown. Measure again")
        lists = (self.input_lens, self.output_lens, self.ttfts, self.itls)
        if len({len(each) for each in lists}) > 1 or len(self.start_times) not in (0, len(self.ttfts)):
            raise ValueError("its lists for each request differ in length")
        return self


def read_bench_results(path: Path) -> list[BenchResult]:
    """One result, or several as `--append-result` writes them. Raises `InputError`."""
    text, results, at = read_text(path, "--from").strip(), [], 0
    try:
        while at < len(text):
            content, at = json.JSONDecoder().raw_decode(text, at)
            results.append(BenchResult.model_validate(content))
            at = len(text) - len(text[at:].lstrip())
    except json.JSONDecodeError as error:
        raise InputError(f"--from {path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join([*map(str, fault["loc"][:1]), fault["msg"].removeprefix("Value error, ")])
        raise InputError(f"--from {path}: not a usable result of `vllm bench serve`: {cause}.") from None
    if not results:
        raise InputError(f"--from {path}: it is empty.")
    return results


def bench_measurements(name: str, result: BenchResult, server: Settings) -> list[Measurement]:
    """The file does not say how the server was set up, so `server` does."""
    settings = server.but(max_concurrency=result.max_concurrency)
    means = {"input_len": result.total_input_tokens, "output_len": result.total_output_tokens}
    lengths = {
        name: "-".join(str(min(MAX_TOKENS, max(1, round(total / result.completed * (1 + side))))) for side in _SIDES)
        for name, total in means.items()
    }
    source = LoadSource(settings.but(**lengths, burstiness=result.burstiness))
    done = [i for i, ttft in enumerate(result.ttfts) if ttft and result.input_lens[i] and result.output_lens[i]]
    workload = source.workload(result.request_rate, 0, len(done) or result.completed)
    whole = {"mean_ttft_ms": result.mean_ttft_ms, "mean_tpot_ms": result.mean_tpot_ms}
    if not done:
        return [Measurement(name, settings, partial(workload.first, len(workload)), whole)]

    arrival_ns = workload.arrival_ns
    if result.start_times:
        done.sort(key=result.start_times.__getitem__)
        # A closed loop's times follow from the server's speed, so they are not replayed.
        if result.request_rate < math.inf:
            starts = np.array(result.start_times)[done]
            arrival_ns = ((starts - starts[0]) * NS_PER_S).astype(np.int64)
    workload = Workload(arrival_ns, np.array(result.input_lens)[done], np.array(result.output_lens)[done])
    load = partial(workload.first, len(workload))
    parts = min(_PARTS, len(done) // _FEWEST_IN_A_PART) if result.start_times else 1
    if parts < 2:
        return [Measurement(name, settings, load, whole)]
    measurements = []
    for part in range(parts):
        own = slice(len(done) * part // parts, len(done) * (part + 1) // parts)
        tpots = [sum(result.itls[i]) / (result.output_lens[i] - 1) for i in done[own] if result.output_lens[i] > 1]
        samples = {"mean_ttft_ms": [result.ttfts[i] for i in done[own]], "mean_tpot_ms": tpots}
        measured = {key: 1000 * float(np.mean(values)) for key, values in samples.items() if any(values)}
        measurements.append(Measurement(f"{name}, part {part + 1}", settings, load, measured, part=own))
    return measurements
