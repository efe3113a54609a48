"""The host's time in a step of 256 decodes: scheduling, preparing inputs and bookkeeping.

    python experiments/step_overhead.py [--vllm PYTHON] [--rounds 3]

It is a whole turn of the engine, less the time within the model and the sampler. The contexts differ in length,
the prefix cache is on, and the end-of-sequence token is watched for. Beside a GPU the host computes nothing, which a
stand-in for the model imitates. When the CPU runs the model too, each turn starts with cold caches.
With turnover, one request ends and another is admitted in every step.
`make gpu-check` takes the same measure beside a real GPU, less the wait for it. With `--vllm`, vLLM's scheduler takes
turns with the engine on the same requests.
"""

import argparse
import random
import time
from contextlib import ExitStack
from itertools import chain, islice, product, repeat
from statistics import mean, median
from unittest import mock

import torch
from harness import Helper, print_table, vllm_environment
from probes import timed

from testbed import SamplingParams
from testbed.config.settings import Settings
from testbed.policy.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.generation import Generation
from testbed.real.models.loader import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first steps take the prompts, and are not counted.
DECODES, FIRST_STEPS, STEPS = 256, 4, 48
# A round with the stand-in is so short that one disturbance of the machine would cover a few.
MORE_STAND_IN_ROUNDS = 30


def requests_for(decodes: int, vocab_size: int, turnover: bool) -> list[tuple[list[int], int]]:
    """Each prompt, and the length of its answer. Those after the first `decodes` take the places of those that end."""
    rng, count = random.Random(0), decodes + turnover * (FIRST_STEPS + STEPS)
    prompts = [[rng.randrange(100, vocab_size) for _ in range(1 + index % 16)] for index in range(count)]
    lengths = chain(range(2, 2 + decodes), repeat(decodes - 1)) if turnover else repeat(2 * STEPS)
    return list(zip(prompts, lengths, strict=False))


def overheads_us(engine: Engine, params: SamplingParams, decodes: int = DECODES, turnover: bool = False) -> list[float]:
    computing_ns = [0]

    engine.reset()
    waiting = (
        Generation(Request(index, len(tokens), length, TokenKeys(tokens)), tokens, params)
        for index, (tokens, length) in enumerate(requests_for(decodes, engine.model.config.vocab_size, turnover))
    )
    for generation in islice(waiting, decodes):
        engine.add(generation, 0)
    own = (engine.model, "forward"), (engine.model, "logits"), (engine.runner.sampler, "sample")
    overheads = []
    with engine.serving(), ExitStack() as stack:
        for owner, name in (*own, (torch.cuda.CUDAGraph, "replay"), (torch.cuda.Event, "synchronize")):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name), computing_ns)))
        for _ in range(FIRST_STEPS + STEPS):
            computing_ns[0], began_ns = 0, time.perf_counter_ns()
            plan, _, finished = engine.step(began_ns, time.perf_counter_ns)
            overheads.append((time.perf_counter_ns() - began_ns - computing_ns[0]) / 1e3)
            for generation in islice(waiting, len(finished)):
                engine.add(generation, 0)
    # Under async scheduling, the place of one that ends is empty for a step.
    places = 1 + engine.config.runs_ahead
    assert len(plan.admitted) == turnover
    assert plan.decodes - sum(chunk.tokens == 1 for chunk in plan.admitted) == decodes - turnover * places
    return overheads[-STEPS:]


def cpu_engine(computes: bool) -> Engine:
    engine = Engine(Settings(model=MODEL, load_format="dummy", device="cpu"))
    if not computes:
        states, samples = torch.zeros(engine.config.max_num_batched_tokens, 1), torch.arange(100, 100 + DECODES)
        engine.model.forward, engine.model.logits = lambda ids, *_: states[: len(ids)], lambda _, out: out
        engine.runner.sampler.sample = lambda logits, _: [samples[: len(logits)]]
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    given, rows = parser.parse_args(), []
    with ExitStack() as stack:
        if given.vllm:
            environment = vllm_environment(given.vllm)
            peer = Helper(given.vllm, "vllm_scheduler.py", locate(MODEL), environment=environment, stack=stack)
        for computes, turnover in product((False, True), repeat=2):
            engine, ours, theirs = cpu_engine(computes), [], []
            for _ in range(given.rounds * (1 if computes else MORE_STAND_IN_ROUNDS)):
                if given.vllm:
                    requests = requests_for(DECODES, engine.model.config.vocab_size, turnover)
                    theirs += peer.ask(requests, DECODES, FIRST_STEPS + STEPS, computes)[FIRST_STEPS:]
                ours += overheads_us(engine, SamplingParams(temperature=0), turnover=turnover)
            beside = f"{median(theirs):,.0f} ({median(ours) / median(theirs):.2f})" if theirs else ""
            name = ("On this CPU" if computes else "A stand-in") + ", with turnover" * turnover
            rows.append([name, f"{median(ours):,.0f}", f"{mean(ours):,.0f}", beside])
    print_table(["The model", "Median, µs", "Mean, µs", "Median of vLLM's scheduler, and ours as a share"], rows)


if __name__ == "__main__":
    main()
