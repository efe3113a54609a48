"""What the adapters of other libraries' attention kernels have in common. All read the cache of `paged.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from testbed.kernels.attention.base import AttentionSpec
from testbed.kernels.interface import AttentionBatch, HostLengths

# Takes a layer's queries, key cache and value cache, and returns the attention, in the shape of the queries.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_MAX_HEAD_DIM = 256
_HEAD_DIM_MULTIPLE = 8
_AMPERE = 8
HOPPER = 9


class AttentionSetup(NamedTuple):
    """All that decides whether a library can run the attention of some layers, and how fast."""

    spec: AttentionSpec
    dtype: torch.dtype
    kv_dtype: torch.dtype
    block_size: int
    max_model_len: int
    device: torch.device

    @property
    def generation(self) -> int:
        """The major compute capability. A CPU, where tests stand in for the libraries, counts as Hopper."""
        if self.device.type != "cuda":
            return HOPPER
        return torch.cuda.get_device_capability(self.device)[0]


class Chunk(NamedTuple):
    """One sequence's part of a step. Its queries are the last `query_len` of its `seq_len` tokens."""

    query_len: int
    seq_len: int

    def visible_keys(self, window: int) -> int:
        """Returns how many keys any of its queries sees. They are the last of the context."""
        if not window:
            return self.seq_len
        return min(self.seq_len, self.query_len + window - 1)

    def scores(self, window: int) -> int:
        """Returns about how many pairs of a query and a key are unmasked, which is what attention costs."""
        causal = self.query_len * (2 * self.seq_len - self.query_len + 1) // 2
        return min(causal, self.query_len * (window or self.seq_len))


class AttentionLibrary(ABC):
    """Runs a library's kernels for the layers with one setup. Making one imports the library, and may take seconds."""

    has_fixed_shapes: ClassVar[bool] = False
    """Whether it takes only chunks of certain lengths. `auto` then picks another library for the rest."""

    def __init__(self, setup: AttentionSetup) -> None:
        self.setup = setup
        self.spec = setup.spec

    @classmethod
    def why_unusable(cls, setup: AttentionSetup) -> str | None:
        """Returns what rules the library out, as far as is known without importing it."""
        if setup.dtype not in (torch.float16, torch.bfloat16):
            return "it needs --dtype bfloat16 or float16"
        if setup.spec.head_dim > _MAX_HEAD_DIM or setup.spec.head_dim % _HEAD_DIM_MULTIPLE:
            return f"it needs heads whose size is a multiple of {_HEAD_DIM_MULTIPLE}, up to {_MAX_HEAD_DIM}"
        if setup.generation < _AMPERE:
            return "it needs an Ampere GPU or a later one"
        return None

    @classmethod
    def is_prebuilt(cls) -> bool:
        """Returns whether a trial takes seconds, and not minutes of compiling. If not, `auto` leaves it out."""
        return True

    @classmethod
    def without_compiling(cls) -> AbstractContextManager[None]:
        """Returns a context in which it raises if a kernel that would take minutes to compile is not prebuilt."""
        return nullcontext()

    @classmethod
    def can_decode(cls, setup: AttentionSetup) -> bool:
        """Returns whether it has `prepare_decode` for this setup."""
        return False

    def takes(self, chunk: Chunk) -> bool:
        """Returns whether `prepare_prefill` may be given this chunk. The others are left to our own kernel."""
        return True

    @abstractmethod
    def prepare_prefill(self, batch: AttentionBatch) -> Attend:
        """Does a step's work for all layers, without waiting for the device. The batch has `host` and no padding."""

    def prepare_decode(self, batch: AttentionBatch) -> Attend:
        """Does the same for one token a sequence. A CUDA graph captures both it and its result."""
        raise NotImplementedError

    def scratch_bytes(self, tokens: int) -> int:
        """Returns the most that a step of so many tokens allocates, beyond its queries and its result."""
        return 0


def chunks_of(batch: AttentionBatch) -> list[Chunk]:
    assert batch.host
    spans = pairwise(batch.host.query_start)
    return [Chunk(end - start, seq_len) for (start, end), seq_len in zip(spans, batch.host.seq_lens, strict=True)]


def sub_batch(batch: AttentionBatch, first: int, end: int) -> AttentionBatch:
    """Returns the sequences from `first` up to `end` as a batch of their own."""
    assert batch.host
    first_token = batch.host.query_start[first]
    host_start = [start - first_token for start in batch.host.query_start[first : end + 1]]
    host = HostLengths(host_start, batch.host.seq_lens[first:end])
    query_start = batch.query_start[first : end + 1]
    return AttentionBatch(
        query_start=query_start - first_token if first_token else query_start,
        seq_lens=batch.seq_lens[first:end],
        block_tables=batch.block_tables,
        table_rows=batch.table_rows[first:end],
        slots=batch.slots[first_token : first_token + host_start[-1]],
        max_query_len=max(stop - start for start, stop in pairwise(host_start)),
        max_seq_len=max(host.seq_lens),
        host=host,
    )


def concatenated(parts: Sequence[tuple[int, Attend]]) -> Attend:
    """Returns the attention of a batch from that of its parts, each with its number of tokens.

    Rows after the last part only pad the batch, and give zeros.
    """

    def attend(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Tensor:
        outputs = []
        start = 0
        for tokens, attend_part in parts:
            outputs.append(attend_part(query[start : start + tokens], key_cache, value_cache))
            start += tokens
        if start < len(query):
            outputs.append(torch.zeros_like(query[start:]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    return attend


def int32_on(device: torch.device, values: Sequence[int]) -> Tensor:
    """Starts to copy numbers to the device. From pinned memory, that does not wait for the steps in flight."""
    on_host = torch.tensor(values, dtype=torch.int32, pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def own_tables(batch: AttentionBatch) -> Tensor:
    """Returns a block table for each sequence, in the order of the batch, as other libraries take them."""
    return batch.block_tables.index_select(0, batch.table_rows)
