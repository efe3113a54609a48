"""The worker's side of an exchange: between blocks of the pool and entries.

An entry is its name, a CRC-32, and one block's KV for all layers and heads, however the engine divides those. The name
is a SHA-256 of the format's version, of all that decides the values, and of every token up to the block's end.
"""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import cast

import torch
from torch import Tensor

from testbed.config.settings import Settings
from testbed.policy.request import Request
from testbed.real.models.checkpoint import weight_files
from testbed.real.setup import Setup
from testbed.real.worker.executor import Executor
from testbed.real.worker.transfers import as_bytes, from_bytes

FORMAT_VERSION = 1
NAME_BYTES, _CHECK_BYTES = 32, 4


class Entries:
    def __init__(self, settings: Settings, setup: Setup) -> None:
        whole, self._dtype = setup.model.whole, setup.model.kv_dtype
        self._block_size = setup.config.block_size
        self._shape = whole.num_layers, 2, whole.num_kv_heads, setup.config.block_size, whole.head_dim
        self.size = NAME_BYTES + _CHECK_BYTES + prod(self._shape) * self._dtype.itemsize
        self._identity = _identity(settings, setup)

    def name(self, request: Request, block: int) -> bytes:
        return hashlib.sha256(self._identity + cast(bytes, request.keys.span(block, self._block_size)[0])).digest()

    def save(self, executor: Executor, block_ids: Sequence[int], names: Sequence[bytes]) -> list[bytes]:
        blocks = map(as_bytes, executor.read_blocks(block_ids))
        return [name + _check(own) + own for name, own in zip(names, blocks, strict=True)]

    def load(self, name: bytes, entry: bytes) -> Tensor | None:
        """The block, unless the entry is cut short, damaged, or another's."""
        values = bytearray(memoryview(entry)[NAME_BYTES + _CHECK_BYTES :])
        if len(entry) != self.size or not entry.startswith(name + _check(values)):
            return None
        return from_bytes(values, self._dtype, self._shape)


def _check(values: bytearray) -> bytes:
    return zlib.crc32(values).to_bytes(_CHECK_BYTES, "little")


def _identity(settings: Settings, setup: Setup) -> bytes:
    """It reads all the weights, since a model's name says nothing of a fine-tuning."""
    model, is_random = setup.model, settings.load_format == "dummy"
    facts = (
        replace(model.whole, eos_token_ids=()),
        model.dtype,
        model.quantization,
        model.kv_dtype,
        setup.config.block_size,
    )
    digest = hashlib.sha256(repr((FORMAT_VERSION, *facts, settings.seed if is_random else None)).encode())
    for path in weight_files(setup.folder) if setup.folder and not is_random else ():
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    for name, adapter in sorted(setup.loaded_model.adapters.items()):
        for part, update in sorted(adapter.items()):
            digest.update(repr((name, part)).encode() + b"".join(as_bytes(own.to(torch.float32)) for own in update))
    return digest.digest()
