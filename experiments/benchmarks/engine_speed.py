"""The real engine on this CPU beside transformers, and beside vLLM and llama.cpp if their interpreters are arguments.

    python experiments/benchmarks/engine_speed.py [--vllm PYTHON] [--llama-cpp PYTHON] [--rounds 3]

The engines take turns on the same prompts. vLLM's environment needs its CPU build, and llama.cpp's needs
llama-cpp-python, compiled for this processor, and gguf.
"""

import argparse
import random
import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from experiments.harness import PEER_ENVIRONMENT, THREADS, PeerProcess, print_table, vllm_environment
from testbed.real.models.loader import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Requests, and the tokens of each one's prompt and answer.
LOADS = {"Decode": (1, 32, 128), "Prefill": (1, 1024, 1), "Batch": (32, 256, 64)}


class Peer(PeerProcess):
    def __init__(self, name: str, python: str, folder: Path, stack: ExitStack) -> None:
        environment = vllm_environment(python) if name == "vllm" else PEER_ENVIRONMENT
        began_s = time.perf_counter()
        super().__init__(python, "engines.py", name, folder, environment=environment, stack=stack)
        self.ask([[5] * 32], 1)
        self.start_s = time.perf_counter() - began_s
        self.ask([[5] * 32], 8)

    def peak_mb(self) -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--llama-cpp", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = locate(MODEL)
    rng = random.Random(0)
    pythons = {
        "testbed": sys.executable,
        "transformers": sys.executable,
        "vllm": arguments.vllm,
        "llama_cpp": arguments.llama_cpp,
    }
    with ExitStack() as stack:
        # Our start is timed once its kernels are compiled.
        Peer("testbed", sys.executable, folder, stack)
    with ExitStack() as stack:
        peers = {name: Peer(name, python, folder, stack) for name, python in pythons.items() if python}
        rates = {name: {load: [] for load in LOADS} for name in peers}
        for _ in range(arguments.rounds):
            for load, (requests, length, count) in LOADS.items():
                prompts = [[rng.randrange(100, 40_000) for _ in range(length)] for _ in range(requests)]
                for name, peer in peers.items():
                    if seconds := peer.ask(prompts, count):
                        rates[name][load].append(requests * (count if count > 1 else length) / seconds)
                print(
                    load,
                    {name: round(by_load[load][-1]) for name, by_load in rates.items() if by_load[load]},
                    file=sys.stderr,
                )

        def cell(name: str, load: str) -> str:
            if not rates[name][load]:
                return ""
            best = max(rates[name][load])
            if name == "testbed":
                return f"{best:,.0f}"
            return f"{best:,.0f} ({max(rates['testbed'][load]) / best:.2f})"

        rows = [
            [name, *(cell(name, load) for load in LOADS), f"{peer.start_s:.1f}", f"{peer.peak_mb():,.0f}"]
            for name, peer in peers.items()
        ]
    print(
        f"Tokens a second on {THREADS} threads, the best of {arguments.rounds}. In brackets, testbed's as a multiple."
    )
    print_table(["Engine", *LOADS, "To first token, s", "Peak MB"], rows)


if __name__ == "__main__":
    main()
