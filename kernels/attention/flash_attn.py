"""Prefill and decode by FlashAttention, where it is installed: version 3, vLLM's fork, or version 2, in that order.

| Build | Pages that it reads |
| --- | --- |
| Version 3, on Hopper | Any size |
| vLLM's fork | Multiples of 16 tokens |
| Version 2 | Multiples of 256 tokens |

With other pages, or FP8 KV (for which it would need FP8 queries), it only prefills, on gathered keys and values.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from testbed.kernels.attention.gathering import GatheredPrefill
from testbed.kernels.attention.library import HOPPER, Attend, AttentionSetup, Chunk, own_tables
from testbed.kernels.interface import AttentionBatch


class _Build(NamedTuple):
    module: str
    page_multiple: int


_VERSION_3 = _Build("flash_attn_interface", 1)
_VLLM_FORK = _Build("vllm.vllm_flash_attn", 16)
_VERSION_2 = _Build("flash_attn", 256)


class FlashAttention(GatheredPrefill):
    """Passes the cache as a view with tokens before heads. Every build takes any strides but the last."""

    def __init__(self, setup: AttentionSetup) -> None:
        super().__init__(setup)
        build = _installed_build(setup)
        assert build
        self._build = build
        self._module = import_module(build.module)
        self._is_paged = self.can_decode(setup)
        window = self.spec.window
        self._options: dict[str, Any] = {"causal": True, "window_size": (window - 1, 0) if window else (-1, -1)}
        if build == _VLLM_FORK:
            has_version_3 = setup.generation == HOPPER and self._module.is_fa_version_supported(3)
            self._options["fa_version"] = 3 if has_version_3 else 2

    @classmethod
    def why_unusable(cls, setup: AttentionSetup) -> str | None:
        if not _installed_build(setup):
            return "it needs the package flash-attn, flash-attn-3 or vllm"
        return super().why_unusable(setup)

    @classmethod
    def can_decode(cls, setup: AttentionSetup) -> bool:
        build = _installed_build(setup)
        return build is not None and setup.kv_dtype == setup.dtype and setup.block_size % build.page_multiple == 0

    def takes(self, chunk: Chunk) -> bool:
        return self._is_paged or super().takes(chunk)

    def prepare_prefill(self, batch: AttentionBatch) -> Attend:
        if self._is_paged:
            return self._prepare_paged(batch)
        return super().prepare_prefill(batch)

    def prepare_decode(self, batch: AttentionBatch) -> Attend:
        return self._prepare_paged(batch)

    def scratch_bytes(self, tokens: int) -> int:
        if not self._is_paged:
            return super().scratch_bytes(tokens)
        # It may split each context, and keeps the parts' results in float32. It splits less as the batch grows.
        parts = 4
        return parts * tokens * self.spec.num_heads * self.spec.head_dim * torch.float32.itemsize

    def attend_varlen(
        self, query: Tensor, keys: Tensor, values: Tensor, query_start: Tensor, key_start: Tensor, longest: Chunk
    ) -> Tensor:
        return self._varlen(query_start, longest)(query, keys, values, cu_seqlens_k=key_start)

    def _varlen(self, query_start: Tensor, longest: Chunk) -> Callable[..., Tensor]:
        # By keyword, since the builds order their arguments differently.
        return partial(
            self._module.flash_attn_varlen_func,
            cu_seqlens_q=query_start,
            max_seqlen_q=longest.query_len,
            max_seqlen_k=longest.seq_len,
            **self._options,
        )

    def _prepare_paged(self, batch: AttentionBatch) -> Attend:
        tables = own_tables(batch)
        varlen = self._varlen(batch.query_start, Chunk(batch.max_query_len, batch.max_seq_len))
        if self._build == _VERSION_3:
            kernel = partial(
                self._module.flash_attn_with_kvcache,
                cache_seqlens=batch.seq_lens,
                page_table=tables,
                cu_seqlens_q=batch.query_start,
                max_seqlen_q=batch.max_query_len,
                **self._options,
            )
        elif self._build == _VLLM_FORK:
            kernel = partial(varlen, seqused_k=batch.seq_lens, block_table=tables)
        else:
            key_start = pad(batch.seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
            kernel = partial(varlen, cu_seqlens_k=key_start, block_table=tables)
        return lambda query, keys, values: kernel(query, keys.transpose(1, 2), values.transpose(1, 2))


def _installed_build(setup: AttentionSetup) -> _Build | None:
    builds = [_VLLM_FORK, _VERSION_2]
    if setup.generation == HOPPER:
        builds.insert(0, _VERSION_3)
    return next((build for build in builds if find_spec(build.module.partition(".")[0])), None)
