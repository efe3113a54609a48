"""What an engine and its other ranks tell each other, as msgpack. Nothing is pickled."""

from typing import Any

import msgspec
from msgspec import Struct

from testbed.config.engine import EngineConfig
from testbed.real.lora.slots import AdapterUse
from testbed.real.runner.persistent_batch import TableChanges

# The fields of a `WorkerStep` that need no converting.
AS_THEY_ARE = (
    "padded",
    "max_query_len",
    "max_seq_len",
    "table_changes",
    "samples",
    "draft_indices",
    "forks",
    "adapters",
)


class _Message(Struct, tag=True, array_like=True):
    """All but `Compute` get a `Done`."""


class LoadModel(_Message):
    rank: int
    settings: dict[str, Any]
    device: str
    threads: int


class Join(_Message):
    """Where the ranks meet."""

    host: str
    port: int


class ProfileMemory(_Message):
    budget: int
    seqs: int
    drafts: int


class Build(_Message):
    config: EngineConfig


class PageIn(_Message):
    blocks: int


class Vacate(_Message):
    pass


class Read(_Message):
    block_ids: list[int]


class Compute(_Message):
    """A `Step`, with its arrays as bytes."""

    shape: tuple[int, int]
    inputs: bytearray
    padded: bool
    max_query_len: int
    max_seq_len: int
    table_changes: TableChanges
    samples: int
    draft_indices: list[int]
    # Each has a number for the request that is swapped, its direction, its first block, and the blocks' ids.
    copies: list[tuple[int, bool, int, list[int]]]
    # With any copies, the numbers of all that may yet be swapped in.
    parked: list[int]
    # This rank's share.
    arrivals: list[tuple[list[int], bytearray]]
    forks: list[tuple[int, int]]
    adapters: AdapterUse | None


class Done(_Message):
    blocks: int = 0
    kv: bytearray = bytearray()


class RankFailed(_Message):
    """A rank's last word."""

    message: str
    bad_input: bool


ToRank = LoadModel | Join | ProfileMemory | Build | PageIn | Vacate | Read | Compute
encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(ToRank).decode
decode_reply = msgspec.msgpack.Decoder(Done | RankFailed).decode
