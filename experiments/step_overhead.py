"""The host's time in a step of 256 decodes: scheduling, preparing inputs and bookkeeping.

    python experiments/step_overhead.py

It is a whole turn of the engine, less the time within the model and the sampler. The contexts differ in length,
the prefix cache is on, and the end-of-sequence token is watched for. Beside a GPU the host computes nothing, which a
stand-in for the model imitates. When the CPU runs the model too, each turn starts with cold caches.
`make gpu-check` takes the same measure beside a real GPU, less the wait for it.
"""

import random
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import mean, median
from typing import Any
from unittest import mock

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


def overheads_us(engine: Engine, params: SamplingParams, decodes: int = DECODES) -> list[float]:
    rng, computing_ns = random.Random(0), [0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began_ns = time.perf_counter_ns()
            result = function(*arguments)
            computing_ns[0] += time.perf_counter_ns() - began_ns
            return result

        return call

    engine.reset()
    for index in range(decodes):
        tokens = [rng.randrange(100, engine.model.config.vocab_size) for _ in range(1 + index % 16)]
        engine.add(Generation(Request(index, len(tokens), 2 * STEPS, TokenKeys(tokens)), tokens, params), 0)
    own = (engine.model, "forward"), (engine.model, "logits"), (engine.runner.sampler, "sample")
    overheads = []
    with ExitStack() as stack:
        for owner, name in (*own, (torch.cuda.CUDAGraph, "replay"), (torch.cuda.Event, "synchronize")):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        for _ in range(4 + STEPS):
            computing_ns[0], began_ns = 0, time.perf_counter_ns()
            plan = engine.step(began_ns, time.perf_counter_ns)[0]
            overheads.append((time.perf_counter_ns() - began_ns - computing_ns[0]) / 1e3)
    assert plan.decodes == decodes
    return overheads[-STEPS:]


def on_the_cpu(computes: bool) -> list[float]:
    engine = Engine(Settings(model=MODEL, load_format="dummy", device="cpu"))
    if not computes:
        states, samples = torch.zeros(engine.config.max_num_batched_tokens, 1), torch.arange(100, 100 + DECODES)
        engine.model.forward, engine.model.logits = lambda ids, *_: states[: len(ids)], lambda _, out: out
        engine.runner.sampler.sample = lambda logits, _: [samples[: len(logits)]]
    return overheads_us(engine, SamplingParams(temperature=0))


if __name__ == "__main__":
    results = {"A stand-in": on_the_cpu(False), "On this CPU": on_the_cpu(True)}
    print_table(
        ["The model", "Median, µs", "Mean, µs"],
        [[name, f"{median(own):.0f}", f"{mean(own):.0f}"] for name, own in results.items()],
    )
