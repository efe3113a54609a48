"""The host's time in a step of 256 decodes: scheduling, preparing inputs and bookkeeping.

    python experiments/step_overhead.py

It is a whole turn of the engine, less the time within the model and the sampler. The contexts differ in length,
the prefix cache is on, and the end-of-sequence token is watched for. Beside a GPU the host computes nothing, which a
stand-in for the model imitates. When the CPU runs the model too, each turn starts with cold caches.
"""

import random
import time
from collections.abc import Callable
from statistics import mean, median
from typing import Any

import torch
from harness import print_table

from testbed import SamplingParams
from testbed.config.settings import Settings
from testbed.policy.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.generation import Generation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODES, STEPS = 256, 48


def overheads_us(computes: bool) -> list[float]:
    engine, rng = Engine(Settings(model=MODEL, load_format="dummy")), random.Random(0)
    computing_ns = [0]
    if not computes:
        states, samples = torch.zeros(engine.config.max_num_batched_tokens, 1), torch.arange(100, 100 + DECODES)
        engine.model.forward, engine.model.logits = lambda ids, *_: states[: len(ids)], lambda _, out: out
        engine.runner.sampler.sample = lambda logits, _: [samples[: len(logits)]]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began_ns = time.perf_counter_ns()
            result = function(*arguments)
            computing_ns[0] += time.perf_counter_ns() - began_ns
            return result

        return call

    for owner, name in ((engine.model, "forward"), (engine.model, "logits"), (engine.runner.sampler, "sample")):
        setattr(owner, name, timed(getattr(owner, name)))
    for index in range(DECODES):
        tokens = [rng.randrange(100, 40_000) for _ in range(1 + index % 16)]
        engine.add(
            Generation(Request(index, len(tokens), 999, TokenKeys(tokens)), tokens, SamplingParams(temperature=0)), 0
        )
    overheads = []
    for _ in range(4 + STEPS):
        computing_ns[0], began_ns = 0, time.perf_counter_ns()
        plan = engine.step(began_ns, time.perf_counter_ns)[0]
        overheads.append((time.perf_counter_ns() - began_ns - computing_ns[0]) / 1e3)
    assert plan.decodes == DECODES
    return overheads[-STEPS:]


if __name__ == "__main__":
    results = {"A stand-in": overheads_us(False), "On this CPU": overheads_us(True)}
    print_table(
        ["The model", "Median, µs", "Mean, µs"],
        [[name, f"{median(own):.0f}", f"{mean(own):.0f}"] for name, own in results.items()],
    )
