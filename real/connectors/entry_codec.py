"""Turns blocks of the KV pool into the entries that connectors carry, and back.

An entry is its name, a CRC-32, and one block's KV for all layers and heads, however the engine divides those. The name
is a SHA-256 of the format's version, of all that decides the values, and of every token up to the block's end.
"""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from testbed.config.settings import Settings
from testbed.policy.request import Request
from testbed.real.models.checkpoint import weight_files
from testbed.real.models.quantizing import activation_rule
from testbed.real.setup import EngineSetup
from testbed.real.worker.transfers import as_bytes, from_bytes

FORMAT_VERSION = 1
NAME_BYTES = 32
_CHECKSUM_BYTES = 4
HEADER_BYTES = NAME_BYTES + _CHECKSUM_BYTES


class BlockLayout(NamedTuple):
    """One block's KV, as `[layers, 2, kv_heads, block_size, head_dim]`."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class EntryCodec:
    """Names and checks the entries of one model."""

    def __init__(self, settings: Settings, setup: EngineSetup) -> None:
        whole = setup.model.whole
        self._block_size = setup.config.block_size
        mixer = whole.attention[0].mixer
        shape = (whole.num_layers, 2, mixer.num_kv_heads, self._block_size, mixer.head_dim)
        self.layout = BlockLayout(shape, setup.model.kv_dtype)
        self.entry_bytes = HEADER_BYTES + self.layout.size_bytes
        self._model_digest = _model_digest(settings, setup)

    def name(self, request: Request, block: int) -> bytes:
        """Returns the name of the entry for that block of the request."""
        block_key = cast(bytes, request.keys.span(block, self._block_size)[0])
        return hashlib.sha256(self._model_digest + block_key).digest()

    def decode(self, name: bytes, entry: bytes) -> Tensor | None:
        """Returns the block, or None if the entry is cut short, damaged, or has another name."""
        values = bytearray(memoryview(entry)[HEADER_BYTES:])
        if len(entry) != self.entry_bytes or not entry.startswith(name + _checksum(values)):
            return None
        return from_bytes(values, self.layout.dtype, self.layout.shape)


def encode_entries(blocks: Iterable[Tensor], names: Sequence[bytes]) -> list[bytes]:
    """Returns the entries of blocks that are on the host."""
    return [name + _checksum(values) + values for name, values in zip(names, map(as_bytes, blocks), strict=True)]


def _checksum(values: bytearray) -> bytes:
    return zlib.crc32(values).to_bytes(_CHECKSUM_BYTES, "little")


def _model_digest(settings: Settings, setup: EngineSetup) -> bytes:
    """Hashes all that decides the KV's values. It reads the weights, since a name says nothing of a fine-tuning."""
    model = setup.model
    is_random = settings.load_format == "dummy"
    description = (
        FORMAT_VERSION,
        replace(model.whole, eos_token_ids=()),
        model.dtype,
        model.quantization,
        activation_rule(settings, model.whole),
        model.kv_dtype,
        setup.config.block_size,
        settings.seed if is_random else None,
    )
    digest = hashlib.sha256(repr(description).encode())
    if setup.folder and not is_random:
        for path in weight_files(setup.folder):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    for name, adapter in sorted(setup.loaded_model.adapters.items()):
        for projection, update in sorted(adapter.items()):
            digest.update(repr((name, projection)).encode())
            for factor in update:
                digest.update(as_bytes(factor.to(torch.float32)))
    return digest.digest()
