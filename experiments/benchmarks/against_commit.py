"""The speed of the simulator and the engine in this working tree against an earlier commit, taking turns.

    python experiments/benchmarks/against_commit.py COMMIT [--only sim|engine] [--rounds 9] [--trace FILE]

The simulator's figures are the CPU time of the whole process, and the engine's the wall time of one `generate`.
Each ratio is the median over the rounds, and is above 1 where this tree is slower.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

from experiments.benchmarks import sim_speed
from experiments.harness import PEER_ENVIRONMENT, TESTBED, PeerProcess, flags, measure, print_table

ROOT = Path(__file__).resolve().parents[2]
# Defaults change between commits, and both must simulate the same steps.
SIM_ENGINE = [*sim_speed.ENGINE, *flags(block_size=16, num_blocks=27_000)]
SIM_REQUESTS = (2000, 30_000)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Requests, and the tokens of each one's prompt and answer.
ENGINE_LOADS = {"decode": (1, 32, 64), "prefill": (1, 1024, 1), "batch": (16, 128, 32)}


def check_out(commit: str, folder: Path) -> Path:
    """Writes a commit's files under `folder`, and returns their root. The repository stays as it is."""
    archive = folder / "commit.tar"
    if subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, "--end-of-options", commit]).returncode:
        raise SystemExit(f"Cannot check out {commit}. Name a commit of this repository.")
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder


def take_turns(name: str, timers: Sequence[Callable[[], float]], rounds: int) -> list[str]:
    """Returns a row of the table, given a function that times the commit and one that times this tree."""
    for timer in timers:
        # The first call compiles bytecode and kernels.
        timer()
    commit_s: list[float] = []
    tree_s: list[float] = []
    turns = list(zip(timers, (commit_s, tree_s), strict=True))
    for _ in range(rounds):
        for timer, times_s in turns:
            times_s.append(timer())
        turns.reverse()
    ratios = [tree / commit for commit, tree in zip(commit_s, tree_s, strict=True)]
    figures = [f"{median(values):.3f}" for values in (commit_s, tree_s, ratios)]
    return [name, *figures, f"{min(ratios):.2f} to {max(ratios):.2f}"]


def sim_cpu_s(tree: Path, load: list[str]) -> float:
    # An installed package has its bytecode, so each tree may write its own.
    environment = ("env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={tree}")
    return measure(*environment, *TESTBED, "sim", *SIM_ENGINE, *load).cpu_s


def sim_rows(trees: Sequence[Path], rounds: int, trace: Path | None) -> Iterator[list[str]]:
    loads = {f"{count:,} requests": sim_speed.poisson(count)[0] for count in SIM_REQUESTS}
    if trace:
        loads["trace on 8 replicas"] = flags(trace=trace.resolve(), replicas=8, router="prefix-aware")
    for name, load in loads.items():
        yield take_turns(f"Simulator, {name}", [partial(sim_cpu_s, tree, load) for tree in trees], rounds)


def generate_s(engine: PeerProcess, prompts: list[list[int]], count: int) -> float:
    # The other engine's threads spin for a moment after its turn.
    time.sleep(0.2)
    return engine.ask(prompts, count)


def engine_rows(trees: Sequence[Path], rounds: int) -> Iterator[list[str]]:
    from testbed.real.models.loader import locate

    folder = locate(MODEL)
    rng = random.Random(0)
    with ExitStack() as stack:
        engines = []
        for tree in trees:
            environment = PEER_ENVIRONMENT | {"PYTHONPATH": str(tree)}
            arguments = ("testbed", folder, "bfloat16")
            engine = PeerProcess(sys.executable, "engines.py", *arguments, environment=environment, stack=stack)
            # Waits for its start, so that none overlaps a turn.
            engine.ask([[5] * 32], 1)
            engines.append(engine)
        for name, (requests, length, count) in ENGINE_LOADS.items():
            prompts = [[rng.randrange(100, 40_000) for _ in range(length)] for _ in range(requests)]
            timers = [partial(generate_s, engine, prompts, count) for engine in engines]
            yield take_turns(f"Engine, {name}", timers, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--only", choices=["sim", "engine"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--trace", type=Path, help="also simulate this trace")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.trace and arguments.only == "engine":
        parser.error("--trace does not apply to --only engine")
    with tempfile.TemporaryDirectory() as folder:
        trees = [check_out(arguments.commit, Path(folder)), ROOT]
        parts = []
        if arguments.only != "engine":
            parts.append(sim_rows(trees, arguments.rounds, arguments.trace))
        if arguments.only != "sim":
            parts.append(engine_rows(trees, arguments.rounds))
        print_table(["Load", f"{arguments.commit}, s", "This tree, s", "Ratio", "Range of ratios"], chain(*parts))


if __name__ == "__main__":
    main()
