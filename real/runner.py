"""Computes one step: lays a batch out flat, runs the model over the paged cache, and samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from testbed.kernels.interface import AttentionBatch
from testbed.policy.plan import Copy
from testbed.real.generation import Generation
from testbed.real.models.llama import Llama
from testbed.real.sampling import Sampler


class Slice(NamedTuple):
    """A request's part of a step. Its token ids are read when the step runs, since the last may be pending."""

    generation: Generation
    start: int
    end: int
    block_ids: list[int]
    samples: bool


class Runner:
    def __init__(self, model: Llama, num_blocks: int, block_size: int) -> None:
        self._model = model
        self._block_size = block_size
        self._kv = model.allocate_kv(num_blocks, block_size)

    @torch.inference_mode()
    def copy(self, copies: Sequence[Copy]) -> None:
        """Swaps blocks out to host memory, and back in."""
        for parked, outward, _, first_block, block_ids in copies:
            ids = self._tensor(np.array(block_ids, dtype=np.int64))
            if outward:
                parked.data = self._kv[:, :, ids].cpu()
            else:
                self._kv[:, :, ids] = parked.data[:, :, first_block : first_block + len(ids)].to(self._kv.device)

    @torch.inference_mode()
    def run(self, slices: Sequence[Slice], sampler: Sampler) -> list[tuple[Generation, int]]:
        """Fills the slices' blocks. Returns a token for each unfinished request that samples."""
        token_ids, positions, batch, last_rows = self._flatten(slices)
        hidden = self._model(token_ids, positions, self._kv, batch)
        wanted = [i for i, part in enumerate(slices) if part.samples and not part.generation.request.finish_reason]
        if not wanted:
            if hidden.is_cuda:
                # Otherwise this step's time would be booked to the next.
                torch.cuda.synchronize(hidden.device)
            return []
        generations = [slices[index].generation for index in wanted]
        logits = self._model.logits(hidden[self._tensor(last_rows[wanted])])
        sampled = sampler.sample(logits, [g.params for g in generations], [g.generator for g in generations])
        return list(zip(generations, sampled.tolist(), strict=True))

    def _flatten(self, slices: Sequence[Slice]) -> tuple[torch.Tensor, torch.Tensor, AttentionBatch, np.ndarray]:
        size = self._block_size
        starts, ends = np.array([(part.start, part.end) for part in slices]).T
        counts = ends - starts
        query_start = np.concatenate([[0], np.cumsum(counts)])
        tables = np.zeros((len(slices), -(-ends.max() // size)), dtype=np.int32)
        token_ids: list[int] = []
        for row, part in enumerate(slices):
            used = -(-part.end // size)
            tables[row, :used] = part.block_ids[:used]
            token_ids += part.generation.token_ids[part.start : part.end]
        owners = np.repeat(np.arange(len(slices)), counts)
        positions = np.arange(query_start[-1]) + (starts - query_start[:-1])[owners]
        batch = AttentionBatch(
            query_start=self._tensor(query_start.astype(np.int32)),
            seq_lens=self._tensor(ends.astype(np.int32)),
            block_tables=self._tensor(tables),
            slots=self._tensor(tables[owners, positions // size].astype(np.int64) * size + positions % size),
            max_query_len=int(counts.max()),
            max_seq_len=int(ends.max()),
        )
        return self._tensor(np.array(token_ids)), self._tensor(positions), batch, query_start[1:] - 1

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._model.device)
