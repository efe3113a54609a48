"""Each proposer on real text, one request at a time: its acceptance, its speed, and whether it changes the output.

    python experiments/benchmarks/speculation.py FOLDER

FOLDER is what distil_heads.py wrote. Engines with and without drafts take turns, in bfloat16 for speed and in float32
for equality. It takes about three minutes on two cores.
"""

import sys
import time
from pathlib import Path

from experiments.harness import print_table
from testbed import LLM, SamplingParams
from testbed.results.metrics.drafts import draft_figures

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}M-Instruct" for size in (135, 360))
CODE = """def mean_wait(arrivals, departures):
    waits = []
    for came, left in zip(arrivals, departures):
        if left < came:
            raise ValueError("a request cannot leave before it arrives")
        waits.append(left - came)
    if not waits:
        return None
    return sum(waits) / len(waits)


def longest_wait(arrivals, departures):
    longest = 0
    for came, left in zip(arrivals, departures):
        longest = max(longest, left - came)
    return longest
"""
TASKS = {
    "Copying": [f"Add type hints to this code, and repeat all of it.\n\n```python\n{CODE}```"],
    "Chat": ["How do I get better at swimming?", "What makes a good library?", "Why do leaves change colour?"],
}
PARAMS = SamplingParams(temperature=0, max_tokens=128)
ROUNDS = 3


def answer(llm: LLM, task: str) -> tuple[list[list[int]], float]:
    """Returns the answers' tokens, and the tokens a second, counting the time of the prompts."""
    llm.reset_prefix_cache()
    began_s = time.perf_counter()
    tokens = [llm.chat([{"role": "user", "content": prompt}], PARAMS)[0].outputs[0].token_ids for prompt in TASKS[task]]
    return tokens, sum(map(len, tokens)) / (time.perf_counter() - began_s)


def compare(model: str, task: str, /, **config: object) -> list[str]:
    def both(dtype: str) -> list[LLM]:
        return [LLM(model, dtype=dtype), LLM(model, dtype=dtype, speculative_config=config, async_scheduling=False)]

    plain, drafted = (answer(llm, task)[0] for llm in both("float32"))
    engines = both("bfloat16")
    without, with_drafts = map(
        max, zip(*([answer(llm, task)[1] for llm in engines] for _ in range(ROUNDS)), strict=True)
    )
    figures = draft_figures(engines[1]._engine.tally, config["num_speculative_tokens"])
    return [
        f"`{config['method']}`, {config['num_speculative_tokens']} drafts",
        f"{model.split('-')[1]}, {task.lower()}",
        f"{figures['acceptance_rate']:.0%}",
        f"{figures['mean_accepted_length']:.2f}",
        f"{with_drafts / without:.2f}",
        "yes" if plain == drafted else "no",
    ]


if __name__ == "__main__":
    heads = Path(sys.argv[1])
    rows = [
        *(
            compare(SMALL, task, method="ngram", num_speculative_tokens=5, prompt_lookup_min=2, prompt_lookup_max=5)
            for task in TASKS
        ),
        compare(LARGE, "Chat", method="draft_model", model=SMALL, num_speculative_tokens=2),
        *(
            compare(SMALL, "Chat", method=method, model=heads / method, num_speculative_tokens=2)
            for method in ("medusa", "eagle")
        ),
    ]
    print_table(["Proposer", "Model and task", "Accepted", "Mean length", "Speed-up", "Same in float32"], rows)
