"""The real engine on this CPU, beside its limits and beside vLLM, llama.cpp and transformers.

    python experiments/benchmarks/engine_speed.py [--vllm PYTHON] [--llama-cpp PYTHON] [--transformers PYTHON]

The engines take turns on the same prompts, and the limits are measured in each round. testbed runs in bfloat16. A peer
runs each load in the type that was its fastest in a short trial. vLLM's environment needs its CPU build, and
llama.cpp's needs llama-cpp-python, compiled for this processor, and gguf.
"""

import argparse
import json
import random
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

from experiments.benchmarks import cpu_limits
from experiments.harness import PEER_ENVIRONMENT, THREADS, PeerProcess, print_table, vllm_environment
from testbed.real.models.loader import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_NAMES = ("vllm", "llama_cpp", "transformers")
DTYPES = ("float32", "float16", "bfloat16")
TRIAL_ROUNDS = 3


class Load(NamedTuple):
    requests: int
    input_len: int
    output_len: int

    @property
    def counted_tokens(self) -> int:
        """The answers' tokens, or the prompts' if an answer is only one."""
        return self.requests * (self.output_len if self.output_len > 1 else self.input_len)

    def prompts(self, rng: random.Random) -> list[list[int]]:
        return [[rng.randrange(100, 40_000) for _ in range(self.input_len)] for _ in range(self.requests)]


LOADS = {"Decode": Load(1, 32, 128), "Prefill": Load(1, 1024, 1), "Batch": Load(32, 256, 64)}
# These are short, because a type that the processor lacks can be ten times slower.
TRIALS = {"Decode": Load(1, 4, 16), "Prefill": Load(1, 128, 1), "Batch": Load(16, 8, 2)}
# Tokens a second in each round, by the name of an engine or a limit, and then by load.
Rates = dict[str, dict[str, list[float]]]


class Peer(PeerProcess):
    def __init__(self, name: str, python: str, folder: Path, dtype: str, stack: ExitStack) -> None:
        environment = vllm_environment(python) if name == "vllm" else PEER_ENVIRONMENT
        began_s = time.perf_counter()
        super().__init__(python, "engines.py", name, folder, dtype, environment=environment, stack=stack)
        self.dtype = dtype
        self.ask([[5] * 32], 1)
        self.start_s = time.perf_counter() - began_s

    def rate(self, load: Load, prompts: list[list[int]]) -> float:
        seconds = self.ask(prompts, load.output_len)
        if seconds is None:
            raise SystemExit(f"{' '.join(map(str, self.process.args))} did not finish {load}.")
        return load.counted_tokens / seconds

    def peak_mb(self) -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1e3


def fastest_by_load(name: str, peers: Sequence[Peer]) -> dict[str, Peer]:
    """Returns which of one engine's types is fastest on the trial of each load. The trials also warm it up."""
    rng = random.Random(0)
    fastest = {}
    for load, trial in TRIALS.items():
        rates = {peer: median(peer.rate(trial, trial.prompts(rng)) for _ in range(TRIAL_ROUNDS)) for peer in peers}
        print("Trial", name, load, {peer.dtype: round(rate) for peer, rate in rates.items()}, file=sys.stderr)
        fastest[load] = max(rates, key=rates.get)
    return fastest


def needed_flops(config: dict[str, int], load: Load) -> float:
    """Counts the products that a load cannot do without.

    Attention is causal. A token whose logits are not needed skips the head, and the last layer after its keys.
    """
    hidden = config["hidden_size"]
    layers = config["num_hidden_layers"]
    kv_weights = 2 * hidden * hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    other_weights = 2 * hidden * hidden + 3 * hidden * config["intermediate_size"]
    products = 0
    for context in range(1, load.input_len + load.output_len):
        rest_of_layer = other_weights + 2 * hidden * context
        products += layers * kv_weights + (layers - 1) * rest_of_layer
        if context >= load.input_len:
            products += rest_of_layer + hidden * config["vocab_size"]
    return 2 * products * load.requests


def limit_rate(folder: Path, load: Load) -> float:
    """Measures the limit that binds this load, and returns the tokens a second that it allows.

    A lone request reads all weights for each token of its answer. The other loads are bound by arithmetic.
    """
    if load.requests == 1 and load.output_len > 1:
        weight_bytes = (folder / "model.safetensors").stat().st_size
        bytes_per_s = cpu_limits.read_bytes_per_s(weight_bytes, int(THREADS))
        print(f"Memory: {bytes_per_s / 1e9:.1f} GB/s", file=sys.stderr)
        return bytes_per_s / weight_bytes
    flops_per_s = cpu_limits.flops_per_s(int(THREADS))
    print(f"Arithmetic: {flops_per_s / 1e9:.0f} GFLOP/s", file=sys.stderr)
    config = json.loads((folder / "config.json").read_text())
    return load.counted_tokens * flops_per_s / needed_flops(config, load)


def take_turns(engines: dict[str, dict[str, Peer]], folder: Path, rounds: int) -> Rates:
    rng = random.Random(0)
    rates: Rates = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name, load in LOADS.items():
            prompts = load.prompts(rng)
            rates["limit"][name].append(limit_rate(folder, load))
            for engine, peers in engines.items():
                rates[engine][name].append(peers[name].rate(load, prompts))
            print(name, {engine: round(by_load[name][-1]) for engine, by_load in rates.items()}, file=sys.stderr)
    return rates


def cell(rates: Rates, engine: str, load: str) -> str:
    """Returns the median rate, and testbed's rate over it: the median of the rounds, the least and the most."""
    theirs = rates[engine][load]
    if engine == "testbed":
        return f"{median(theirs):,.0f}"
    ratios = [ours / their for ours, their in zip(rates["testbed"][load], theirs, strict=True)]
    return f"{median(theirs):,.0f} ({median(ratios):.2f}; {min(ratios):.2f} to {max(ratios):.2f})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in PEER_NAMES:
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, metavar="PYTHON")
        parser.add_argument(f"{flag}-dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="the types to try")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    arguments = vars(parse_arguments())
    folder = locate(MODEL)
    with ExitStack() as stack:
        # Our start is timed once its kernels are compiled.
        Peer("testbed", sys.executable, folder, "bfloat16", stack)
    with ExitStack() as stack:
        ours = Peer("testbed", sys.executable, folder, "bfloat16", stack)
        engines = {"testbed": fastest_by_load("testbed", [ours])}
        for name in PEER_NAMES:
            if python := arguments[name]:
                peers = [Peer(name, python, folder, dtype, stack) for dtype in arguments[f"{name}_dtypes"]]
                engines[name] = fastest_by_load(name, peers)
        rates = take_turns(engines, folder, arguments["rounds"])
        rows = [["limit", "", *(cell(rates, "limit", load) for load in LOADS), "", ""]]
        for name, by_load in engines.items():
            dtypes = ", ".join(peer.dtype for peer in by_load.values())
            peer = by_load["Batch"]
            speeds = [cell(rates, name, load) for load in LOADS]
            rows.append([name, dtypes, *speeds, f"{peer.start_s:.1f}", f"{peer.peak_mb():,.0f}"])
    print(f"Tokens a second on {THREADS} threads, the median of {arguments['rounds']} rounds.")
    print("In brackets, testbed's as a multiple: the median of the rounds, and their range.")
    print_table(["Engine", "Types", *LOADS, "To first token, s", "Peak MB"], rows)


if __name__ == "__main__":
    main()
