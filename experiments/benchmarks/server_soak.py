"""The real engine's server through 10,000 requests with random disconnects and bad input: its blocks and its memory.

    python experiments/benchmarks/server_soak.py [MODEL]

The pool is small, so that it is soon all touched and requests are preempted. It takes about ten minutes on two cores.
"""

import asyncio
import random
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp

from experiments.harness import print_table, serving
from testbed.serving.remote.gauges import read_gauges
from testbed.serving.words import WORDS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 5
REQUESTS = 2000
AT_ONCE = 32
BLOCKS = 40
BAD = ({"temperature": -1}, {"prompt": ""}, {"prompt": [10**9]}, {"n": 1000}, {"echo": True}, {"prompt": "a " * 9000})


async def visit(session: aiohttp.ClientSession, chance: random.Random, endings: Counter[str]) -> None:
    body = {"prompt": " ".join(chance.choices(WORDS, k=chance.randint(1, 20))), "stream": chance.random() < 0.8}
    body |= {"max_tokens": chance.randint(1, 8), "n": chance.choice([1, 1, 1, 3]), "stop": chance.choice([None, "the"])}
    body |= {"logprobs": chance.choice([None, None, 2]), "cache_salt": chance.choice([None, str(chance.random())])}
    patience_s = None
    kind = chance.random()
    if kind < 0.15:
        body |= chance.choice(BAD)
    elif kind < 0.45:
        patience_s = chance.random()
        body = body | {"max_tokens": 500, "ignore_eos": True, "stop": None}
    ending = "disconnected"
    with suppress(TimeoutError):
        async with asyncio.timeout(patience_s), session.post("/v1/completions", json=body) as response:
            await response.read()
            ending = f"status {response.status}"
    endings[ending] += 1


def resident_mb(pid: int) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1e3


async def soak(url: str, pid: int) -> None:
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    core = max(children, key=resident_mb)
    endings = Counter[str]()
    rows = []
    chance = random.Random(0)
    async with aiohttp.ClientSession(url) as session:

        async def client() -> None:
            while next(tickets, None):
                await visit(session, chance, endings)

        for _ in range(ROUNDS):
            tickets = iter(range(1, REQUESTS + 1))
            await asyncio.gather(*(client() for _ in range(AT_ONCE)))
            await asyncio.sleep(1)
            gauges = read_gauges(await (await session.get("/metrics")).text())
            memory = (f"{resident_mb(process_id):,.0f}" for process_id in (pid, core))
            rows.append(
                [
                    f"{endings.total():,}",
                    round(gauges["kv_usage"] * BLOCKS),
                    f"{gauges['total_preemptions']:.0f}",
                    *memory,
                ]
            )
    print(dict(endings))
    print_table(["Requests", "Blocks held", "Preemptions", "Front end, MB", "Core, MB"], rows)


if __name__ == "__main__":
    with serving(*sys.argv[1:2] or [MODEL], "--num-blocks", BLOCKS) as server:
        asyncio.run(soak(*server))
