"""Prefix hits under each router and each eviction policy, on the Mooncake conversation trace.

python experiments/claims/policies_on_mooncake.py mooncake_conversation_trace.jsonl
"""

import argparse
from collections.abc import Sequence

import testbed
from experiments.harness import print_table


def hit_rate(run: testbed.Run) -> float:
    return run.summary["cached_tokens"] / run.summary["total_input_tokens"]


def show(title: str, kind: str, runs: Sequence[testbed.Run]) -> None:
    rows = []
    for run in runs:
        hits = [f"{hit_rate(run):.1%}", f"{hit_rate(run) / hit_rate(runs[0]):.2f}"]
        rows.append([f"`{run.config[kind]}`", *hits, f"{run.summary['p99_ttft_ms']:,.0f}"])
    print_table([title, "Input tokens hit", "Against the first", "p99 TTFT, ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    study = {"trace": parser.parse_args().trace, "out": None}
    routers = ["round-robin", "least-loaded", "power-of-two", "prefix-aware", "prefix-backlog"]
    show("Router, 8 replicas", "router", testbed.simulate(replicas=8, router=routers, **study))
    alone = {"request_rate": "inf", "max_concurrency": 1, "eviction": ["lru", "lfu", "s3-fifo", "proven", "oracle"]}
    show("Eviction, one request at a time", "eviction", testbed.simulate(**alone, **study))


if __name__ == "__main__":
    main()
