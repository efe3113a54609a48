"""How much of a GPU a step needs beside the weights and the KV pool, found by running the largest step."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from testbed.kernels.interface import NO_SLOT
from testbed.policy.request import Request
from testbed.real.models.decoder import Model
from testbed.real.output_processor import RequestState
from testbed.real.runner.inputs import InputShape, StepInputs
from testbed.real.runner.sampling import Sampler
from testbed.real.worker.transfers import upload
from testbed.serving.params import MAX_LOGPROBS, SamplingParams

_COSTLIEST_SAMPLING = SamplingParams(top_k=2, top_p=0.9, min_p=0.1, repetition_penalty=1.1, logprobs=MAX_LOGPROBS)


class StepMemory(NamedTuple):
    """The peak memory of a profiled step of so many `tokens`."""

    tokens: int
    forward_bytes: int
    # With the block tables. Neither grows with the tokens.
    sampling_bytes: int

    def bytes_for(self, tokens: int) -> int:
        """Estimates the peak for another token budget, taking the forward pass to grow in proportion."""
        return self.forward_bytes * tokens // self.tokens + self.sampling_bytes


@torch.inference_mode()
def profile_memory(
    model: Model, tokens: int, seqs: int, block_size: int, peak_bytes: Callable[[Callable[[], object]], int]
) -> StepMemory:
    """Measures a forward pass over so many tokens, and the costliest sampling for so many sequences.

    `peak_bytes` runs a function, and returns the most memory that it held.
    """
    table_width = ceil(model.config.max_position_embeddings / block_size)
    forward_bytes = peak_bytes(partial(_dummy_forward, model, tokens, block_size, table_width))
    sampling_bytes = torch.int32.itemsize * seqs * table_width
    if model.config.has_head:
        sampling_bytes += peak_bytes(partial(_dummy_sample, model, seqs))
    return StepMemory(tokens, forward_bytes, sampling_bytes)


def _dummy_forward(model: Model, tokens: int, block_size: int, table_width: int) -> None:
    """Runs one sequence of padding, which reads and writes no block."""
    shape = InputShape(tokens, 1)
    buffer = np.zeros(shape.size, np.int32)
    staged = StepInputs.over(buffer, shape)
    staged.slots[:] = NO_SLOT
    staged.query_start[1] = tokens
    inputs = StepInputs.over(upload(buffer, model.device), shape)
    block_tables = torch.zeros(1, table_width, dtype=torch.int32, device=model.device)
    batch = inputs.attention(block_tables, tokens, tokens)
    model.forward(inputs.known_ids, inputs.positions, model.allocate_kv(1, block_size), batch)


def _dummy_sample(model: Model, seqs: int) -> None:
    sampler = Sampler(model.device, seqs, model.config.vocab_size, ())
    for row in range(seqs):
        sampler.add_request(row, RequestState(Request(row, 1, 1), [0], _COSTLIEST_SAMPLING))
    hidden = model.weights.norm.new_zeros(seqs, model.config.hidden_size)
    sampler.sample(model.logits(hidden), sampler.build_metadata(np.arange(seqs), np.ones(seqs)))
