"""The host's time in a step of 256 decodes: scheduling, preparing inputs and bookkeeping.

    python experiments/benchmarks/step_overhead.py [--vllm PYTHON] [--rounds 3]

It is a whole turn of the engine, less the time within the model and the sampler. The contexts differ in length,
the prefix cache is on, and the end-of-sequence token is watched for. The model is a stand-in that answers at once,
one that pauses as a GPU would, or the real one on the CPU. With turnover, one request ends and another is admitted in
every step.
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

from experiments.harness import PeerProcess, print_table, vllm_environment
from experiments.peers.probes import pause, timed
from testbed import SamplingParams
from testbed.config.settings import Settings
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.models.loader import locate
from testbed.real.output_processor import RequestState
from testbed.real.worker.graphs.whole import WholeGraphs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first steps take the prompts, and are not counted.
DECODES = 256
FIRST_STEPS = 4
STEPS = 48
# Roughly a step of an 8B model on an H100.
PAUSE_S = 0.01
# Each model's pause, which the real one lacks, and a factor on --rounds. A stand-in's rounds are so short that one
# disturbance of the machine would cover several.
MODELS = {"A stand-in": (0, 30), "A stand-in that pauses": (PAUSE_S, 10), "On this CPU": (None, 1)}


def requests_for(decodes: int, vocab_size: int, turnover: bool) -> list[tuple[list[int], int]]:
    """Returns each prompt with its answer's length. Requests after the first `decodes` replace those that end."""
    rng = random.Random(0)
    count = decodes + turnover * (FIRST_STEPS + STEPS)
    prompts = [[rng.randrange(100, vocab_size) for _ in range(1 + index % 16)] for index in range(count)]
    lengths = chain(range(2, 2 + decodes), repeat(decodes - 1)) if turnover else repeat(2 * STEPS)
    return list(zip(prompts, lengths, strict=False))


def overheads_us(engine: Engine, params: SamplingParams, decodes: int = DECODES, turnover: bool = False) -> list[float]:
    computing_ns = [0]

    engine.reset()
    waiting = (
        RequestState(Request(index, len(tokens), length, TokenKeys(tokens)), tokens, params)
        for index, (tokens, length) in enumerate(requests_for(decodes, engine.model.config.vocab_size, turnover))
    )
    for generation in islice(waiting, decodes):
        engine.add(generation, 0)
    computing = (engine.model, "forward"), (engine.model, "logits"), (engine.runner.sampler, "sample")
    overheads = []
    with engine.serving(), ExitStack() as stack:
        for owner, name in (*computing, (WholeGraphs, "replay"), (torch.cuda.Event, "synchronize")):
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


def cpu_engine(pause_s: float | None) -> Engine:
    engine = Engine(Settings(model=MODEL, load_format="dummy", device="cpu"))
    if pause_s is not None:
        states = torch.zeros(engine.config.max_num_batched_tokens, 1)
        samples = torch.arange(100, 100 + DECODES)

        def forward(ids: torch.Tensor, *_: object) -> torch.Tensor:
            pause(pause_s)
            return states[: len(ids)]

        engine.model.forward = forward
        engine.model.logits = lambda _, out: out
        engine.runner.sampler.sample = lambda logits, _: [samples[: len(logits)]]
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    with ExitStack() as stack:
        if arguments.vllm:
            environment = vllm_environment(arguments.vllm)
            peer = PeerProcess(arguments.vllm, "vllm_scheduler.py", locate(MODEL), environment=environment, stack=stack)
        for (model, (pause_s, rounds)), turnover in product(MODELS.items(), (False, True)):
            engine = cpu_engine(pause_s)
            ours = []
            theirs = []
            for _ in range(arguments.rounds * rounds):
                if arguments.vllm:
                    requests = requests_for(DECODES, engine.model.config.vocab_size, turnover)
                    theirs += peer.ask(requests, DECODES, FIRST_STEPS + STEPS, pause_s)[FIRST_STEPS:]
                ours += overheads_us(engine, SamplingParams(temperature=0), turnover=turnover)
            beside = f"{median(theirs):,.0f} ({median(ours) / median(theirs):.2f})" if theirs else ""
            rows.append([model + ", with turnover" * turnover, f"{median(ours):,.0f}", f"{mean(ours):,.0f}", beside])
    print_table(["The model", "Median, µs", "Mean, µs", "Median of vLLM's scheduler, and ours as a share"], rows)


if __name__ == "__main__":
    main()
