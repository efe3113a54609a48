"""Times the engine."""

import time
from statistics import median
from typing import Any

from experiments.benchmarks.step_overhead import DECODES, overheads_us
from experiments.gpu.target import Target, verdict
from experiments.harness import print_table
from testbed.config.settings import Settings
from testbed.kernels.interface import Matrix
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.output_processor import FIXED_LENGTH, RequestState
from testbed.studies.backends.real import RealBackend
from testbed.studies.runs import perform
from testbed.workload.source import LoadSource


def _lone_step_s(backend: RealBackend) -> float:
    engine = backend.engine
    tokens = [5] * 32
    ends_ns = []
    engine.add(RequestState(Request(0, len(tokens), 60, TokenKeys(tokens)), tokens, FIXED_LENGTH), 0)
    while engine.scheduler.has_work:
        ends_ns.append(engine.step(time.perf_counter_ns(), time.perf_counter_ns)[1])
    return (ends_ns[-5] - ends_ns[4]) / (len(ends_ns) - 9) / 1e9


def under_load(target: Target) -> None:
    bandwidth = target.copy_bytes_per_s
    study: dict[str, Any] = {
        "input_len": 1024 // target.shrink,
        "output_len": 256 // target.shrink,
        "max_num_batched_tokens": 2048,
        "max_num_seqs": 256,
    }
    backend = RealBackend(settings := Settings(**target.engine_flags, **study))
    model = backend.engine.model
    read_bytes = sum(
        weight.weight.nbytes
        for weight in (*model.weights.layers, *model.weights.attention[0], model.weights.head)
        if isinstance(weight, Matrix)
    )
    ratio = (step_s := _lone_step_s(backend)) / (read_bytes / bandwidth)
    print(
        f"A step of one request takes {1e3 * step_s:.2f} ms, {ratio:.2f} times the reading of the weights "
        f"(aim 1.25: {verdict(ratio <= 1.25)})."
    )
    host_us, turnover_us = (
        median(overheads_us(backend.engine, FIXED_LENGTH, DECODES // target.shrink, turnover))
        for turnover in (False, True)
    )
    print(
        f"At {DECODES // target.shrink} decodes the host takes {host_us:.0f} µs a step "
        f"(aim 500: {verdict(host_us <= 500)}), "
        f"and {turnover_us:.0f} if one request ends and another starts in each."
    )
    print(
        f"The pool has {backend.config.num_blocks:,} blocks. "
        f"torch.compile is {'used' if model.compiled_feed_forward else 'not used'}.",
        *backend.warnings,
    )
    keys = "completed", "output_throughput", "mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "p99_itl_ms"

    def row(rate: int) -> list[object]:
        at_rate = settings.replace(num_prompts=15 * rate // target.shrink)
        summary = perform(backend, LoadSource(at_rate), at_rate, rate).summary
        assert summary["completed"] == at_rate.num_prompts
        return [rate, *(f"{summary[key]:,.1f}" for key in keys)]

    print_table(["Poisson requests/s", *keys], map(row, (5, 15)))
