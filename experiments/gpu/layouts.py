"""The `layouts` part of `make gpu-check`: each layout that the GPUs allow, beside one process, on tiny float32 models.

A layout is judged by its greedy tokens. The experts' kernel is checked with a single GPU too.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from experiments.harness import flags, print_table
from testbed import LLM
from tests.real.tiny import EXPERTS, generated, make_tiny_llama
from tests.serving.servers import running

DEVICE = sys.argv[2]
# A rehearsal runs them all.
DEVICES = 4 if DEVICE == "cpu" else torch.cuda.device_count()
ENGINE = {"num_blocks": 40, "max_model_len": 128, "max_num_batched_tokens": 64, "max_num_seqs": 8}
PROMPTS = [list(range(5, 5 + length)) for length in (3, 40, 90)]
COUNT = 16
# The devices that each needs, whether its model has experts, and its flags.
LAYOUTS: dict[str, tuple[int, bool, dict[str, Any]]] = {
    "Experts on one device": (1, True, {}),
    "TP 2": (2, False, {"tensor_parallel_size": 2}),
    "PP 2": (2, False, {"pipeline_parallel_size": 2}),
    "EP 2": (2, True, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    "Two replicas": (2, False, {"replicas": 2, "router": "round-robin"}),
    "Prefill and decode": (2, False, {"prefill_replicas": 1, "decode_replicas": 1}),
    "TP 2 and PP 2": (4, False, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
}


def verdict(model: Path, expected: list[list[int]], layout: dict[str, Any]) -> str:
    switches = ["--enable-expert-parallel"] if "enable_expert_parallel" in layout else []
    valued = {name: value for name, value in layout.items() if value is not True}
    try:
        with running(model, *flags(device=DEVICE, **ENGINE, **valued), *switches) as server:
            return "yes" if [server.greedy(prompt, COUNT) for prompt in PROMPTS] == expected else "no"
    # One that fails must not hide the others.
    except Exception as error:
        return f"no: {error!r:.300}"


if __name__ == "__main__":
    # Starting is most of the work, so the servers run side by side. Their pools are tiny.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2 if DEVICE == "cpu" else len(LAYOUTS)) as threads:
        models = [
            make_tiny_llama(Path(folder, str(n)), head_dim=64, **sizes)
            for n, sizes in enumerate(({}, EXPERTS["qwen3"]))
        ]
        expected = [
            generated(LLM(model, device="cpu", attention_backend="reference", **ENGINE), PROMPTS, COUNT)
            for model in models
        ]
        futures = {
            name: threads.submit(verdict, models[has_experts], expected[has_experts], layout)
            for name, (needs, has_experts, layout) in LAYOUTS.items()
            if needs <= DEVICES
        }
        coming = ([name, futures[name].result() if name in futures else "too few GPUs"] for name in LAYOUTS)
        rows = print_table(["Layout", "Agrees"], coming)
    sys.exit(any(agrees.startswith("no") for _, agrees in rows))
