"""The real engine on this CPU beside transformers, and beside vLLM and llama.cpp if their interpreters are given.

    python experiments/engine_speed.py [--vllm PYTHON] [--llama-cpp PYTHON] [--rounds 3]

The engines take turns on the same prompts. vLLM's environment needs its CPU build, and llama.cpp's needs
llama-cpp-python, compiled for this processor, and gguf.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import PEER_ENVIRONMENT, THREADS, print_table, vllm_environment

from testbed.real.models.loader import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Requests, and the tokens of each one's prompt and answer.
LOADS = {"Decode": (1, 32, 128), "Prefill": (1, 1024, 1), "Batch": (32, 256, 64)}


class Peer:
    def __init__(self, name: str, python: str, folder: Path, stack: ExitStack) -> None:
        environment = vllm_environment(python) if name == "vllm" else PEER_ENVIRONMENT
        self._name, self._log = name, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command, began_s = [python, Path(__file__).with_name("engine_peers.py"), name, folder], time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        self.seconds([[5] * 32], 1)
        self.start_s = time.perf_counter() - began_s
        self.seconds([[5] * 32], 8)

    def seconds(self, prompts: list[list[int]], count: int) -> float | None:
        print(json.dumps([prompts, count]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(f"{self._name} failed:\n{self._log.read()[-3000:]}")
        return json.loads(line)

    def peak_mb(self) -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())[1]) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--llama-cpp", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=3)
    given, folder, rng = parser.parse_args(), locate(MODEL), random.Random(0)
    pythons = {
        "testbed": sys.executable,
        "transformers": sys.executable,
        "vllm": given.vllm,
        "llama_cpp": given.llama_cpp,
    }
    with ExitStack() as stack:
        # Our start is timed once its kernels are compiled.
        Peer("testbed", sys.executable, folder, stack)
    with ExitStack() as stack:
        peers = {name: Peer(name, python, folder, stack) for name, python in pythons.items() if python}
        rates = {name: {load: [] for load in LOADS} for name in peers}
        for _ in range(given.rounds):
            for load, (requests, length, count) in LOADS.items():
                prompts = [[rng.randrange(100, 40_000) for _ in range(length)] for _ in range(requests)]
                for name, peer in peers.items():
                    if seconds := peer.seconds(prompts, count):
                        rates[name][load].append(requests * (count if count > 1 else length) / seconds)
                print(load, {name: round(own[load][-1]) for name, own in rates.items() if own[load]}, file=sys.stderr)

        def cell(name: str, load: str) -> str:
            best, ours = max(rates[name][load], default=None), max(rates["testbed"][load])
            return "" if best is None else f"{best:,.0f}" + f" ({ours / best:.2f})" * (name != "testbed")

        rows = [
            [name, *(cell(name, load) for load in LOADS), f"{peer.start_s:.1f}", f"{peer.peak_mb():,.0f}"]
            for name, peer in peers.items()
        ]
    print(f"Tokens a second on {THREADS} threads, the best of {given.rounds}. In brackets, testbed's as a multiple.")
    print_table(["Engine", *LOADS, "To first token, s", "Peak MB"], rows)


if __name__ == "__main__":
    main()
