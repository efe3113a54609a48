"""Prefill by the variable-length FlashAttention 2 that is built into torch. It cannot read a paged cache."""

import torch
from torch import Tensor

from testbed.kernels.attention.gathering import GatheredPrefill
from testbed.kernels.attention.library import Chunk


class TorchFlash(GatheredPrefill):
    """Calls the operator itself. `varlen_attn` wraps it in a custom operator, and its arguments differ by release."""

    def attend_varlen(
        self, query: Tensor, keys: Tensor, values: Tensor, query_start: Tensor, key_start: Tensor, longest: Chunk
    ) -> Tensor:
        window = self.spec.window
        # Unlike SDPA's, this causal mask is aligned to the bottom right.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            keys,
            values,
            query_start,
            key_start,
            # It is only a bound, and a bound of 1 would select a path for decodes that no trial checks.
            max(2, longest.query_len),
            longest.seq_len,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            window_size_left=window - 1 if window else None,
            window_size_right=0 if window else None,
        )
        return output
