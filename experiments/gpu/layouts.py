"""Compares each layout that the GPUs allow with one process, on tiny float32 models.

A layout is judged by its greedy tokens. The experts' kernel is checked with a single GPU too.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from experiments.gpu.target import Target, print_agreement
from experiments.harness import flags
from testbed import LLM
from tests.real.tiny import EXPERTS, generated, make_tiny_llama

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


def _agrees(model: Path, expected: list[list[int]], device: str, layout: dict[str, Any]) -> bool:
    if not layout:
        return generated(LLM(model, device=device, **ENGINE), PROMPTS, COUNT) == expected
    # One GPU needs no server, and so none of its packages.
    from tests.serving.servers import running

    switches = ["--enable-expert-parallel"] if "enable_expert_parallel" in layout else []
    valued = {name: value for name, value in layout.items() if value is not True}
    with running(model, *flags(device=device, **ENGINE, **valued), *switches) as server:
        return [server.greedy(prompt, COUNT) for prompt in PROMPTS] == expected


def against_one_process(target: Target) -> None:
    devices = 1 if target.is_rehearsal else torch.cuda.device_count()
    # Starting is most of the work, so the servers run side by side. Their pools are tiny.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(LAYOUTS)) as threads:

        @cache
        def model_and_tokens(has_experts: bool) -> tuple[Path, list[list[int]]]:
            sizes = EXPERTS["qwen3"] if has_experts else {}
            model = make_tiny_llama(Path(folder, str(has_experts)), head_dim=64, **sizes)
            reference = LLM(model, device="cpu", attention_backend="reference", **ENGINE)
            return model, generated(reference, PROMPTS, COUNT)

        checks = {}
        for name, (needs, has_experts, layout) in LAYOUTS.items():
            if needs > devices:
                checks[name] = partial(str, f"it needs {needs} GPUs")
            else:
                checks[name] = threads.submit(
                    _agrees, *model_and_tokens(has_experts), target.device_name, layout
                ).result
        print_agreement("Layout", checks)
