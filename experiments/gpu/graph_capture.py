"""What each kind of CUDA graph gains, and what capturing them costs in time and memory."""

import time
from dataclasses import replace

import torch

from experiments.gpu.target import Target, WrongResultError
from experiments.harness import print_table
from testbed.config.units import MIB
from testbed.real.runner.inputs import InputShape
from testbed.real.runner.persistent_batch import table_shape
from testbed.real.worker.device import Device
from testbed.real.worker.graphs.runner import GraphRunner
from testbed.real.worker.graphs.sizes import GraphSizes
from testbed.real.worker.input_buffers import InputBuffers
from testbed.real.worker.memory import profile_memory

DRAFTS = 3
# With these, the largest graph has 128 tokens. The shared engine's own graphs go further, and its start-up lists them.
SEQS = 16


@torch.inference_mode()
def cost_and_gain(target: Target) -> None:
    """Captures all three kinds for the shared model, on a small cache. It fails if the start-up trial finds a fault."""
    engine = target.backend.engine
    model = engine.model
    config = replace(engine.config, num_blocks=64, max_num_seqs=SEQS, draft_tokens=DRAFTS)
    sizes = GraphSizes.under_limits(config.max_num_batched_tokens, SEQS, DRAFTS).usable_by(model)
    kv = model.allocate_kv(config.num_blocks, config.block_size)
    buffers = InputBuffers(table_shape(config), InputShape(sizes.largest, sizes.largest).size, model.device)

    before_bytes = _free_bytes(target)
    began_s = time.perf_counter()
    graphs = GraphRunner(model, kv, config, sizes, buffers, "the check's ")
    took_s = time.perf_counter() - began_s
    taken_bytes = before_bytes - _free_bytes(target)
    if target.is_rehearsal:
        print(f"A CPU captures nothing. It would run {sum(map(len, sizes))} sizes on their fixed buffers.")
        return

    peak_bytes = Device.named(target.device_name).peak_bytes
    step_memory = profile_memory(model, 2048, SEQS, config.block_size, peak_bytes)
    print(
        f"Capturing and trying {sum(map(len, sizes))} sizes took {took_s:.1f} s and {taken_bytes / MIB:.0f} MiB. "
        f"The KV pool would leave them {sizes.memory_bytes(model, step_memory) / MIB:.0f} MiB."
    )
    rows = [[choice.subject, choice.picked, " ".join(choice.notices()) or choice.reason] for choice in graphs.choices]
    print_table(["Steps", "Run with", "Why"], rows)
    if any(choice.passed_over for choice in graphs.choices):
        raise WrongResultError


def _free_bytes(target: Target) -> int:
    if target.is_rehearsal:
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(target.device)[0]
