"""CPU stand-ins for the CUDA attention kernels of other libraries, each with the semantics that it documents.

Those of torch are registered as the operators' CPU kernels, so calls go through the real schemas. The others have the
parameters that we use, in the order and with the defaults of flash-attn 2.8 and 3.0, vLLM 0.36 and FlashInfer 0.7.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch

calls = Counter()
cudnn_plans = set()


def attention(query, keys, values, causal, window_left=-1, scale=None, top_left=False):
    """Takes `[tokens, heads, head_dim]`, and returns the output with the log-sum-exps, `[heads, tokens]`."""
    group = query.shape[1] // keys.shape[1]
    keys, values = (tensor.float().repeat_interleave(group, 1) for tensor in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * (scale or query.shape[-1] ** -0.5)
    diagonal = torch.arange(len(query))[:, None] + (0 if top_left else len(keys) - len(query))
    columns = torch.arange(len(keys))
    if causal:
        scores.masked_fill_(columns > diagonal, -torch.inf)
    if window_left >= 0:
        scores.masked_fill_(columns < diagonal - window_left, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(query.dtype), scores.logsumexp(-1)


def varlen(name, query, query_start, contexts, bounds, causal, window_left, scale=None):
    calls[name] += 1
    assert query_start.dtype == torch.int32
    assert query_start[[0, -1]].tolist() == [0, len(query)]
    outputs = []
    for (start, end), (keys, values) in zip(pairwise(query_start.tolist()), contexts, strict=True):
        assert end - start <= bounds[0]
        assert len(keys) <= bounds[1]
        outputs.append(attention(query[start:end], keys, values, causal, window_left, scale)[0])
    return torch.cat(outputs)


def packed(keys, values, key_start):
    assert key_start.dtype == torch.int32
    assert keys.dtype == values.dtype == torch.float16
    return [(keys[start:end], values[start:end]) for start, end in pairwise(key_start.tolist())]


def paged(keys, values, tables, lengths, page_multiple=1):
    """Takes caches of `[pages, page_size, heads, head_dim]`."""
    assert keys.shape[1] % page_multiple == 0
    assert lengths.dtype == tables[0].dtype == torch.int32
    return [
        tuple(cache.float()[table].flatten(0, 1)[:length] for cache in (keys, values))
        for table, length in zip(tables, lengths.tolist(), strict=True)
    ]


def torch_flash(query, key, value, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, debug, **options):
    left = options.get("window_size_left")
    contexts = packed(key, value, cum_k)
    output = varlen("torch_flash", query, cum_q, contexts, (max_q, max_k), is_causal, -1 if left is None else left)
    return output, *(torch.empty(0) for _ in range(4))


def torch_cudnn(query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False):
    calls["cudnn"] += 1
    assert compute_log_sumexp
    cudnn_plans.add((is_causal, *((tensor.shape, tensor.stride()) for tensor in (query, key, value))))
    result, log_sums = attention(*(x[0].transpose(0, 1) for x in (query, key, value)), is_causal, top_left=True)
    output = torch.empty_like(query).copy_(result.transpose(0, 1))
    unused = torch.empty(0)
    return output, log_sums[None, :, :, None], unused, unused, 0, 0, unused, unused, unused


def version_2_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *,
    causal=False, window_size=(-1, -1), block_table=None,
):  # fmt: skip
    lengths = cu_seqlens_k.diff()
    contexts = packed(k, v, cu_seqlens_k) if block_table is None else paged(k, v, block_table, lengths, 256)
    return varlen("flash_attn", q, cu_seqlens_q, contexts, (max_seqlen_q, max_seqlen_k), causal, window_size[0])


def version_3_with_kvcache(
    q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, causal=False, window_size=(-1, -1)
):
    assert k_cache.dtype == q.dtype
    contexts = paged(k_cache, v_cache, page_table, cache_seqlens)
    return varlen("flash_attn", q, cu_seqlens_q, contexts, (max_seqlen_q, torch.inf), causal, window_size[0])


def vllm_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, *,
    causal=False, window_size=(-1, -1), block_table=None, fa_version=2,
):  # fmt: skip
    assert (cu_seqlens_k is None) != (seqused_k is None)
    contexts = packed(k, v, cu_seqlens_k) if block_table is None else paged(k, v, block_table, seqused_k, 16)
    return varlen("flash_attn", q, cu_seqlens_q, contexts, (max_seqlen_q, max_seqlen_k), causal, window_size[0])


def by_token(caches, kv_layout):
    return [cache.transpose(1, 2) if kv_layout == "HND" else cache for cache in caches]


class PrefillWrapper:
    def __init__(self, float_workspace_buffer, kv_layout="NHD", *, backend="auto"):
        self.kv_layout = kv_layout

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads, num_kv_heads,
        head_dim_qk, page_size, *, causal=False, window_left=-1, q_data_type="float16", kv_data_type=None,
    ):  # fmt: skip
        assert ((paged_kv_last_page_len >= 1) & (paged_kv_last_page_len <= page_size)).all()
        self.query_start = qo_indptr
        self.tables = paged_kv_indices.split(paged_kv_indptr.diff().tolist())
        self.lengths = (paged_kv_indptr.diff() - 1) * page_size + paged_kv_last_page_len
        self.mask = causal, window_left
        self.expected = q_data_type, kv_data_type, num_qo_heads, (page_size, num_kv_heads, head_dim_qk)

    def run(self, q, paged_kv_cache):
        keys, values = by_token(paged_kv_cache, self.kv_layout)
        assert (q.dtype, keys.dtype, q.shape[1], keys.shape[1:]) == self.expected
        contexts = paged(keys, values, self.tables, self.lengths)
        return varlen("flashinfer", q, self.query_start, contexts, (torch.inf, torch.inf), *self.mask)


def flashinfer_decode(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale=1.0, bmm2_scale=1.0,
    window_left=-1, *, kv_layout="HND",
):  # fmt: skip
    contexts = paged(*by_token(kv_cache, kv_layout), block_tables, seq_lens, 16)
    query_start = torch.arange(len(query) + 1, dtype=torch.int32)
    output = varlen("flashinfer decode", query, query_start, contexts, (1, max_seq_len), True, window_left, bmm1_scale)
    return output * bmm2_scale


MODULES = {
    "flash_attn": {"flash_attn_varlen_func": version_2_varlen},
    "flash_attn_interface": {
        "flash_attn_varlen_func": version_2_varlen,
        "flash_attn_with_kvcache": version_3_with_kvcache,
    },
    "vllm.vllm_flash_attn": {"flash_attn_varlen_func": vllm_varlen, "is_fa_version_supported": lambda version: True},
    "flashinfer": {
        "BatchPrefillWithPagedKVCacheWrapper": PrefillWrapper,
        "decode": SimpleNamespace(trtllm_batch_decode_with_kv_cache=flashinfer_decode),
    },
    "flashinfer_jit_cache": {},
}


def install(monkeypatch, name):
    """Makes one of `MODULES` importable."""
    for path in (name.partition(".")[0], name):
        module = ModuleType(path)
        module.__spec__ = ModuleSpec(path, None)
        monkeypatch.setitem(sys.modules, path, module)
    vars(module).update(MODULES[name])


@contextmanager
def torch_kernels():
    """Gives torch's two CUDA operators kernels for the CPU."""
    calls.clear()
    cudnn_plans.clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", torch_flash, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention", torch_cudnn, "CPU")
        yield
