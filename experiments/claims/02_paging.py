"""Reserving the longest length wastes most of the KV memory, and paging almost none."""

import numpy as np

from experiments.claims.common import SEEDS, Estimate, curves, only_simulated, per_seed, report, run

only_simulated()
# A running request holds 400 tokens on average.
LOAD = {"input_len": "100-500", "output_len": "100-300", "max_model_len": 2048, "num_prompts": 1500}
# As in the paper.
BLOCK_SIZE = 16
DEPLOYMENTS = {
    "Llama-2-7B, RTX 4090": ("meta-llama/Llama-2-7b-hf", "rtx_4090"),
    "Llama-2-7B, A100 80GB": ("meta-llama/Llama-2-7b-hf", "a100"),
    "Llama-3.1-8B, H100": ("meta-llama/Llama-3.1-8B", "h100"),
}
rows = []
for name, (model, gpu) in DEPLOYMENTS.items():
    for result in run(
        model=model, gpu=gpu, scheduler=["reserve", "fcfs"], block_size=BLOCK_SIZE, seed=list(SEEDS), **LOAD
    ):
        decoding = result.steps.query("prefill_tokens == 0 and decode_tokens == running")
        # A row's context is that of its first step, and its blocks are those of its last.
        held = decoding.decode_context + (decoding.steps - 1) * decoding.running
        waste = 1 - held.sum() / (BLOCK_SIZE * decoding.used_blocks.sum())
        figures = {"Waste": 100 * waste, "Output tokens/s": result.summary["output_throughput"]}
        rows.append(
            {"seed": result.config["seed"], "Deployment": name, "Scheduler": result.config["scheduler"], **figures}
        )


def waste_under(scheduler: str) -> Estimate:
    return per_seed(rows, lambda table: table[table.Scheduler == scheduler].Waste.mean())


def gain(name: str) -> Estimate:
    return per_seed(rows, lambda table: np.divide(*table[table.Deployment == name]["Output tokens/s"][::-1]))


report(
    curves(rows, "Scheduler", "Output tokens/s", "Deployment"),
    ("Wasted by reserving 2,048 tokens, %", "About 80", waste_under("reserve")),
    ("Wasted by paging, %", "About 2", waste_under("fcfs")),
    *((f"Gain in throughput, {name}", "2 to 4", gain(name)) for name in DEPLOYMENTS),
)
