"""Prints where memory and step time go."""

from typing import Any

from testbed.cli.render.terminal import say, show_table
from testbed.config.units import GIB
from testbed.results.report.text import number, percent

_MEMORY = {
    "weights": "Weights",
    "kv_cache": "KV cache",
    "activations": "Activations",
    "cuda_context": "CUDA context",
    "cuda_graphs": "CUDA graphs",
    "unused": "Left unused",
}


def show_explanation(explanation: dict[str, Any]) -> None:
    memory = explanation["memory_bytes"]
    total = sum(memory.values())
    rows = [[title, f"{memory[key] / GIB:.2f}", percent(memory[key] / total)] for key, title in _MEMORY.items()]
    show_table(["Memory of one GPU", "GiB", "Share"], rows)
    for phase in ("prefill", "decode"):
        if step := explanation[phase]:
            say(f"{phase.capitalize()} is bound by {step['bound']}.", "bold")
            work = [f"{step['prefill_tokens']:,} prompt tokens"] * bool(step["prefill_tokens"])
            work += [f"{step['decodes']:,} decodes over {step['mean_context']:,} tokens each"] * bool(step["decodes"])
            say(f"The average of {step['steps']:,} such steps has {' and '.join(work)}: {number(step['step_ms'])} ms.")
            rows = [
                [part["name"], part["bound"], f"{part['ms']:.2f}", percent(part["ms"] / step["step_ms"])]
                for part in sorted(step["parts"], key=lambda part: -part["ms"])
            ]
            show_table(["Part", "Bound by", "ms", "Share"], rows, text_columns=2)
