"""Each quantised format's memory, speed and divergence from bfloat16.

    python experiments/benchmarks/quantization.py [--model MODEL] [--rounds 3] [--only int8 ...]

All formats are loaded at once and take turns, so that a change in the machine's speed touches them alike.
"""

import argparse
import random
import time
from itertools import chain
from pathlib import Path
from statistics import median

import torch

import testbed
from experiments.harness import print_table
from testbed.kernels.interface import AttentionBatch, Matrix
from testbed.real.models.decoder import Model

BASELINE = "bfloat16"
FORMATS = {
    BASELINE: {},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
    "int8_w8a8": {"quantization": "int8", "quantize_activations": True},
    "fp8_w8a8": {"quantization": "fp8", "quantize_activations": True},
    "w4a16": {"quantization": "w4a16"},
    "kv_fp8_e4m3": {"kv_cache_dtype": "fp8_e4m3"},
    "kv_fp8_e5m2": {"kv_cache_dtype": "fp8_e5m2"},
}
# Requests, and the tokens in and out of each.
LOADS = {
    "One request, 32 in and 128 out": (1, 32, 128),
    "A prompt of 1,024": (1, 1024, 1),
    "16 requests, 128 in and 64 out": (16, 128, 64),
}
# A text that never changes, and that comes with the code.
TEXT = Path(__file__).parents[2] / "LICENSE"
TEXT_TOKENS = 1024


@torch.inference_mode()
def log_probabilities(model: Model, token_ids: list[int]) -> torch.Tensor:
    """Returns the log-probabilities after each token of one prompt, whose KV passes through the cache."""

    def ints(values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=model.device)

    count = len(token_ids)
    places = ints(range(len(token_ids)))
    batch = AttentionBatch(ints([0, count]), ints([count]), ints([[0]]), ints([0]), places, count, count)
    hidden = model.forward(ints(token_ids), places, model.allocate_kv(1, count), batch)
    return model.logits(hidden).log_softmax(-1).cpu()


def weight_bytes(model: Model) -> int:
    weights = model.weights
    tables = [weights.embedding] if weights.head is weights.embedding else [weights.embedding, weights.head]
    parts = chain(weights.layers, *weights.attention, tables)
    matrices = [part for part in parts if isinstance(part, Matrix)]
    return sum(matrix.weight.nbytes + (0 if matrix.scales is None else matrix.scales.nbytes) for matrix in matrices)


def print_divergence(llms: dict[str, testbed.LLM]) -> None:
    text = " ".join(TEXT.read_text().split())
    token_ids = llms[BASELINE].get_tokenizer().encode(text)[: TEXT_TOKENS + 1]
    rows = []
    exact = log_probabilities(llms[BASELINE]._engine.model, token_ids[:-1])
    for name, llm in llms.items():
        logprobs = log_probabilities(model := llm._engine.model, token_ids[:-1])
        divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        agreement = (logprobs.argmax(-1) == exact.argmax(-1)).float().mean()
        perplexity = (-logprobs[range(len(logprobs)), token_ids[1:]].mean()).exp()
        sizes = f"{weight_bytes(model) / 1e6:,.0f}", f"{llm._engine.config.num_blocks:,}"
        rows.append([name, *sizes, f"{divergence:.4f}", f"{agreement:.1%}", f"{perplexity:.2f}"])
    print_table(["Format", "Weights, MB", "KV blocks", "KL divergence", "Same top token", "Perplexity"], rows)


def tokens_per_s(llm: testbed.LLM, prompts: list[list[int]], count: int) -> float:
    params = testbed.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    began_s = time.perf_counter()
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return len(prompts) * (count if count > 1 else len(prompts[0])) / (time.perf_counter() - began_s)


def print_speeds(llms: dict[str, testbed.LLM], rounds: int) -> None:
    rng = random.Random(0)
    rates = {name: {load: [] for load in LOADS} for name in llms}
    for llm in llms.values():
        tokens_per_s(llm, [[5] * 40], 4)
    for _ in range(rounds):
        for load, (requests, length, count) in LOADS.items():
            prompts = [[rng.randrange(100, 30_000) for _ in range(length)] for _ in range(requests)]
            for name, llm in llms.items():
                rates[name][load].append(tokens_per_s(llm, prompts, count))

    def cell(name: str, load: str) -> str:
        gains = (rate / plain for rate, plain in zip(rates[name][load], rates[BASELINE][load], strict=True))
        speed = f"{median(rates[name][load]):,.0f}"
        return speed if name == BASELINE else f"{speed} ({median(gains):.2f})"

    print_table(["Format", *LOADS], [[name, *(cell(name, load) for load in LOADS)] for name in llms])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="With 0, nothing is timed.")
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    llms = {
        name: testbed.LLM(arguments.model, device="cpu", dtype=BASELINE, enable_prefix_caching=False, **FORMATS[name])
        for name in dict.fromkeys([BASELINE, *arguments.only])
    }
    print(*llms[BASELINE]._engine.hardware.values(), sep=", ")
    print_divergence(llms)
    if arguments.rounds:
        print_speeds(llms, arguments.rounds)


if __name__ == "__main__":
    main()
