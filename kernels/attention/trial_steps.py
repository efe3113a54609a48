"""Steps of random queries and KV, on which attention kernels are compared with the reference and timed."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import pad

from testbed.kernels import reference
from testbed.kernels.attention.library import Attend, AttentionSetup, Chunk
from testbed.kernels.interface import NO_SLOT, AttentionBatch, HostLengths
from testbed.kernels.quantization import to_cache

# Of the error of one head of one token, as a share of its length.
_TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 2e-2}
# The reference holds all scores of the queries that it is given.
_REFERENCE_QUERIES = 128


class TrialStep:
    """One layer's attention in a step with these chunks. Its blocks lie in random order."""

    def __init__(self, setup: AttentionSetup, chunks: Sequence[Chunk]) -> None:
        self._setup = setup
        self._chunks = chunks
        spec = setup.spec
        generator = torch.Generator(setup.device).manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=setup.dtype, device=setup.device)

        seq_lens = [chunk.seq_len for chunk in chunks]
        block_counts = [ceil(seq_len / setup.block_size) for seq_len in seq_lens]
        cache_shape = (sum(block_counts), spec.num_kv_heads, setup.block_size, spec.head_dim)
        self.caches = [to_cache(random(*cache_shape), setup.kv_dtype) for _ in range(2)]
        query_start = list(accumulate((chunk.query_len for chunk in chunks), initial=0))
        self.query = random(query_start[-1], spec.num_heads, spec.head_dim)

        # As in a captured step, the tables and the decodes' bound are those of the longest context allowed.
        max_model_len = max(setup.max_model_len, *seq_lens)
        table_width = ceil(max_model_len / setup.block_size)
        blocks = torch.randperm(sum(block_counts), generator=torch.Generator().manual_seed(0))
        tables = [pad(table, (0, table_width - len(table))) for table in blocks.split(block_counts)]
        max_query_len = max(chunk.query_len for chunk in chunks)
        self._table_rows = list(reversed(range(len(chunks))))
        self.batch = AttentionBatch(
            query_start=self._int32(query_start),
            seq_lens=self._int32(seq_lens),
            block_tables=self._int32(torch.stack(tables[::-1])),
            table_rows=self._int32(self._table_rows),
            slots=self._int32([NO_SLOT] * query_start[-1]),
            max_query_len=max_query_len,
            max_seq_len=max_model_len if max_query_len == 1 else max(seq_lens),
            host=HostLengths(query_start, seq_lens),
        )

    def run(self, attend: Attend) -> Tensor:
        return attend(self.query, *self.caches)

    def is_right(self, attend: Attend) -> bool:
        """Returns whether every head of every token is near the reference's. Padding need only be finite."""
        output = self.run(attend)
        if output.shape != self.query.shape or output.dtype != self.query.dtype:
            return False
        expected = self._expected.float()
        lengths = expected.norm(dim=-1)
        errors = (output - expected).norm(dim=-1)
        is_close = (errors <= _TOLERANCE[self._setup.dtype] * lengths) | (lengths == 0)
        return bool((is_close & errors.isfinite()).all())

    @cached_property
    def _expected(self) -> Tensor:
        """The reference's result, with each chunk cut into shorter ones."""
        pieces = []
        table_rows = []
        for (query_len, seq_len), row in zip(self._chunks, self._table_rows, strict=True):
            for queries_left in range(query_len, 0, -_REFERENCE_QUERIES):
                count = min(queries_left, _REFERENCE_QUERIES)
                pieces.append(Chunk(count, seq_len - queries_left + count))
                table_rows.append(row)
        batch = AttentionBatch(
            query_start=self._int32(list(accumulate((piece.query_len for piece in pieces), initial=0))),
            seq_lens=self._int32([piece.seq_len for piece in pieces]),
            block_tables=self.batch.block_tables,
            table_rows=self._int32(table_rows),
            slots=self.batch.slots,
            max_query_len=_REFERENCE_QUERIES,
            max_seq_len=self.batch.max_seq_len,
        )
        key_cache, value_cache = self.caches
        return reference.paged_attention(self.query, key_cache, value_cache, batch, self._setup.spec.window)

    def _int32(self, values: Sequence[int] | Tensor) -> Tensor:
        return torch.as_tensor(values).to(self._setup.device, torch.int32)
