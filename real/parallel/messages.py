"""What an engine and its other ranks tell each other, as msgpack. Nothing is pickled."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from testbed.config.engine import EngineConfig
from testbed.real.lora.slots import AdapterUse
from testbed.real.runner.persistent_batch import TableChanges

# The fields of a `WorkerStep` that need no converting.
UNCONVERTED_FIELDS = (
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
    """A command or a reply. A rank answers every command but `ExecuteStep` with `Done`."""


class LoadModel(_Message):
    """Load this rank's shard of the model. It is the first command."""

    rank: int
    settings: dict[str, Any]
    device: str
    threads: int


class JoinGroups(_Message):
    """Join the process groups, through the store at this address."""

    host: str
    port: int


class ProfileMemory(_Message):
    """Reply with the KV blocks that fit beside a step of this many tokens, requests and drafts."""

    budget: int
    seqs: int
    drafts: int


class BuildWorker(_Message):
    """Allocate the KV pool, and get ready for steps."""

    config: EngineConfig


class PageIn(_Message):
    """Touch the memory of the first blocks."""

    blocks: int


class OffloadWeights(_Message):
    """Drop the worker, and move the weights to the host."""


class ReadBlocks(_Message):
    """Reply with this rank's share of the blocks' KV."""

    block_ids: list[int]


class NumberedCopy(NamedTuple):
    """A `SwapCopy`, with a number in place of its `OffloadedKV`."""

    number: int
    outward: bool
    first_block: int
    block_ids: list[int]


class ExecuteStep(_Message):
    """A `WorkerStep`, with its arrays as bytes."""

    shape: tuple[int, int]
    inputs: bytearray
    padded: bool
    max_query_len: int
    max_seq_len: int
    table_changes: TableChanges
    samples: int
    draft_indices: list[int]
    copies: list[NumberedCopy]
    # With any copies, the numbers of all that may yet be swapped in.
    offloaded: list[int]
    # Incoming KV: the ids of blocks, and this rank's share of their values.
    arrivals: list[tuple[list[int], bytearray]]
    forks: list[tuple[int, int]]
    adapters: AdapterUse | None


class Done(_Message):
    """The reply to a command, with any result."""

    blocks: int = 0
    kv: bytearray = bytearray()


class RankFailed(_Message):
    """What a rank sends before it exits on an error."""

    message: str
    bad_input: bool


Command = LoadModel | JoinGroups | ProfileMemory | BuildWorker | PageIn | OffloadWeights | ReadBlocks | ExecuteStep
encode = msgspec.msgpack.encode
decode_command = msgspec.msgpack.Decoder(Command).decode
decode_reply = msgspec.msgpack.Decoder(Done | RankFailed).decode
