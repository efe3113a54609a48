"""Prefill and decode by FlashInfer, where it is installed. Our cache is in the layout that it calls HND.

It compiles any kernel that flashinfer-jit-cache does not hold, which takes minutes once. `auto` never lets it.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from math import ceil
from typing import Any

import torch
from torch import Tensor

from testbed.kernels.attention.library import HOPPER, Attend, AttentionLibrary, AttentionSetup, own_tables
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.quantization import CACHE_FLOATS

# The size that its documentation recommends.
_WORKSPACE_BYTES = 128 * 2**20
_HEAD_DIMS = (64, 128, 256)
_DECODE_PAGE_SIZES = (16, 32, 64, 128)
_DISABLE_JIT = "FLASHINFER_DISABLE_JIT"


class FlashInfer(AttentionLibrary):
    """Decodes by the kernel that needs no plan, since planning reads the lengths on the host and so is not captured."""

    def __init__(self, setup: AttentionSetup) -> None:
        super().__init__(setup)
        self._module = import_module("flashinfer")
        self._kv_dtype = CACHE_FLOATS.get(setup.kv_dtype, setup.kv_dtype)
        self._window_left = self.spec.window - 1 if self.spec.window else -1
        # A wrapper holds one plan. These are no longer in use, each with the event of its plan's copy to the GPU.
        self._idle_wrappers: list[tuple[Any, torch.cuda.Event | None]] = []

    @classmethod
    def why_unusable(cls, setup: AttentionSetup) -> str | None:
        if not find_spec("flashinfer"):
            return "it needs the package flashinfer-python"
        if setup.spec.head_dim not in _HEAD_DIMS:
            return "it needs heads of size 64, 128 or 256"
        return super().why_unusable(setup)

    @classmethod
    def is_prebuilt(cls) -> bool:
        return find_spec("flashinfer_jit_cache") is not None

    @classmethod
    @contextmanager
    def without_compiling(cls) -> Iterator[None]:
        if os.environ.get(_DISABLE_JIT):
            yield
            return
        os.environ[_DISABLE_JIT] = "1"
        try:
            yield
        except RuntimeError as error:
            if _DISABLE_JIT not in str(error):
                raise
            raise RuntimeError("it must compile a kernel, which only --attention-backend flashinfer allows") from error
        finally:
            del os.environ[_DISABLE_JIT]

    @classmethod
    def can_decode(cls, setup: AttentionSetup) -> bool:
        is_e5m2 = CACHE_FLOATS.get(setup.kv_dtype) == torch.float8_e5m2
        return setup.generation >= HOPPER and setup.block_size in _DECODE_PAGE_SIZES and not is_e5m2

    def prepare_prefill(self, batch: AttentionBatch) -> Attend:
        wrapper, last_plan_copied = self._idle_wrappers.pop() if self._idle_wrappers else (self._new_wrapper(), None)
        # Older releases overwrite the pinned memory that the wrapper's last plan is copied from. That copy was queued
        # before an earlier step's layers, so it has nearly always ended.
        if last_plan_copied:
            last_plan_copied.synchronize()
        self._plan(wrapper, batch)
        plan_copied = self._record_event()

        def attend(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Tensor:
            return wrapper.run(query, (key_cache.view(self._kv_dtype), value_cache.view(self._kv_dtype)))

        weakref.finalize(attend, self._idle_wrappers.append, (wrapper, plan_copied))
        return attend

    def prepare_decode(self, batch: AttentionBatch) -> Attend:
        tables = own_tables(batch)
        # It says nothing of an empty context, so padding reads one key, and its result is not used.
        seq_lens = batch.seq_lens.clamp(min=1)

        def attend(query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Tensor:
            return self._module.decode.trtllm_batch_decode_with_kv_cache(
                query=query,
                kv_cache=(key_cache.view(self._kv_dtype), value_cache.view(self._kv_dtype)),
                workspace_buffer=self._decode_workspace,
                block_tables=tables,
                seq_lens=seq_lens,
                max_seq_len=batch.max_seq_len,
                bmm1_scale=self.spec.head_dim**-0.5,
                bmm2_scale=1.0,
                window_left=self._window_left,
                kv_layout="HND",
            )

        return attend

    @cached_property
    def _prefill_workspace(self) -> Tensor:
        return self._new_workspace()

    @cached_property
    def _decode_workspace(self) -> Tensor:
        """Apart from prefill's, since it holds counters that must start at zero."""
        return self._new_workspace()

    def _record_event(self) -> torch.cuda.Event | None:
        if self.setup.device.type != "cuda":
            return None
        return torch.cuda.current_stream().record_event()

    def _new_workspace(self) -> Tensor:
        return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.setup.device)

    def _new_wrapper(self) -> Any:
        # Left to choose for each step, it might compile another kernel in the middle of a run.
        has_fa3 = self.setup.generation == HOPPER and self._kv_dtype == self.setup.dtype
        return self._module.BatchPrefillWithPagedKVCacheWrapper(
            self._prefill_workspace, kv_layout="HND", backend="fa3" if has_fa3 else "fa2"
        )

    def _plan(self, wrapper: Any, batch: AttentionBatch) -> None:
        """Plans a step. It reads the lengths on the host, and the blocks only on the device."""
        assert batch.host
        block_size = self.setup.block_size
        block_counts = [ceil(seq_len / block_size) for seq_len in batch.host.seq_lens]
        tables = own_tables(batch)
        wrapper.plan(
            self._on_host(batch.host.query_start),
            self._on_host(list(accumulate(block_counts, initial=0))),
            torch.cat([table[:count] for table, count in zip(tables, block_counts, strict=True)]),
            self._on_host([(seq_len - 1) % block_size + 1 for seq_len in batch.host.seq_lens]),
            self.spec.num_heads,
            self.spec.num_kv_heads,
            self.spec.head_dim,
            block_size,
            causal=True,
            window_left=self._window_left,
            q_data_type=self.setup.dtype,
            kv_data_type=self._kv_dtype,
        )

    def _on_host(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, pin_memory=self.setup.device.type == "cuda")
