"""How many times slower the real engine is on this CPU beside one busy process and beside four, offline and served.

    python experiments/benchmarks/engine_contention.py [--vllm PYTHON] [--llama-cpp PYTHON] [--rounds 3]

The loads are those of `engine_speed.py`. In each round an engine runs a load alone and then beside the busy processes,
so its time includes noticing them. Linux shares the cores among sessions first, and then among a session's threads.
The busy processes are in the engines' session, unless `--own-sessions` gives each its own, as other terminals would.
"""

import argparse
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from statistics import median

import testbed
from experiments.benchmarks.engine_speed import DTYPES, LOADS, MODEL, Load, Peer
from experiments.harness import THREADS, print_table, serving
from testbed.real.models.loader import locate

BUSY_PROCESSES = (1, 4)
OUR_ENGINES = ("offline", "served")
# Long enough for an engine to find that the cores are free again.
WARM_UP = Load(1, 4, 16)
# Runs a load, and returns its tokens a second.
Run = Callable[[Load], float]
RNG = random.Random(0)


@contextmanager
def busy_processes(count: int, own_sessions: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=own_sessions)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


def run_offline(peer: Peer, load: Load) -> float:
    return peer.rate(load, load.prompts(RNG))


def run_served(url: str, load: Load) -> float:
    sizes = {"num_prompts": load.requests, "input_len": load.input_len, "output_len": load.output_len}
    summary = testbed.benchmark(url=url, model=MODEL, num_warmups=0, out=None, **sizes).summary
    if summary["completed"] != load.requests:
        raise SystemExit(f"The server did not finish {load}.")
    return load.counted_tokens / summary["duration"]


def start_engines(arguments: argparse.Namespace, stack: ExitStack) -> dict[str, Run]:
    folder = locate(MODEL)
    engines: dict[str, Run] = {}
    if "offline" in arguments.engines:
        engines["testbed, offline"] = partial(run_offline, Peer("testbed", sys.executable, folder, "bfloat16", stack))
    if "served" in arguments.engines:
        url, _ = stack.enter_context(serving(MODEL, "--device", "cpu", "--no-enable-prefix-caching"))
        engines["testbed, served"] = partial(run_served, url)
    for name in ("vllm", "llama_cpp"):
        if python := getattr(arguments, name):
            engines[name] = partial(run_offline, Peer(name, python, folder, arguments.peer_dtype, stack))
    return engines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--llama-cpp", metavar="PYTHON")
    parser.add_argument("--peer-dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--engines", nargs="*", choices=OUR_ENGINES, default=OUR_ENGINES)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--own-sessions", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # By engine and load, for each round: the rate alone, and then the slowdowns.
    rounds = defaultdict(list)
    with ExitStack() as stack:
        engines = start_engines(arguments, stack)
        for _, load_name, (name, run) in product(range(arguments.rounds), arguments.loads, engines.items()):
            load = LOADS[load_name]
            run(WARM_UP)
            alone = run(load)
            figures = [alone]
            for count in BUSY_PROCESSES:
                with busy_processes(count, arguments.own_sessions):
                    figures.append(alone / run(load))
            rounds[name, load_name].append(figures)
            print(name, load_name, *(f"{figure:.2f}" for figure in figures), file=sys.stderr)

    rows = []
    for names, by_round in rounds.items():
        alone, *slowdowns = map(median, zip(*by_round, strict=True))
        rows.append([*names, f"{alone:,.0f}", *(f"{slowdown:.2f}" for slowdown in slowdowns)])
    print(f"On {THREADS} cores, medians of {arguments.rounds} rounds.")
    print_table(["Engine", "Load", "Alone, tokens/s", *(f"Slowdown beside {count}" for count in BUSY_PROCESSES)], rows)


if __name__ == "__main__":
    main()
