"""How much of a GPU a step needs beside the weights and the KV pool, found by running the largest."""

from collections.abc import Callable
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

_COSTLIEST = SamplingParams(top_k=2, top_p=0.9, min_p=0.1, repetition_penalty=1.1, logprobs=MAX_LOGPROBS)


class Peaks(NamedTuple):
    tokens: int
    forward_bytes: int
    sampling_bytes: int

    def bytes_for(self, tokens: int) -> int:
        return self.forward_bytes * tokens // self.tokens + self.sampling_bytes


@torch.inference_mode()
def profile_memory(
    model: Model, tokens: int, seqs: int, block_size: int, peak_of: Callable[[Callable[[], object]], int]
) -> Peaks:
    """`peak_of` runs a function, and gives the most memory that it held. The step reads and writes no block."""
    device, config = model.device, model.config

    def forward() -> None:
        shape = InputShape(tokens, 1)
        values = np.zeros(shape.size, np.int32)
        staged = StepInputs.over(values, shape)
        staged.slots[:], staged.query_start[1] = NO_SLOT, tokens
        inputs, width = StepInputs.over(upload(values, device), shape), -(-config.max_position_embeddings // block_size)
        batch = inputs.attention(torch.zeros(1, width, dtype=torch.int32, device=device), tokens, tokens)
        model.forward(inputs.known_ids, inputs.positions, model.allocate_kv(1, block_size), batch)

    def sample() -> None:
        sampler = Sampler(device, seqs, config.vocab_size, ())
        for row in range(seqs):
            sampler.add_request(row, RequestState(Request(row, 1, 1), [0], _COSTLIEST))
        hidden = model.weights.norm.new_zeros(seqs, config.hidden_size)
        sampler.sample(model.logits(hidden), sampler.build_metadata(np.arange(seqs), np.ones(seqs)))

    tables_bytes = 4 * seqs * -(-config.max_position_embeddings // block_size)
    return Peaks(tokens, peak_of(forward), (peak_of(sample) if config.has_head else 0) + tables_bytes)
