"""Aim 1, and decodes too: attention over scattered blocks, beside torch's SDPA over contiguous keys."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from experiments.gpu.target import BLOCK, HEAD_DIM, HEADS, KV_HEADS, Target
from experiments.harness import print_table
from testbed.kernels.attention.base import AttentionSpec
from testbed.kernels.attention.library import AttentionSetup
from testbed.kernels.attention.triton_tma import TritonTma
from testbed.kernels.choosing import describe_error
from testbed.kernels.interface import AttentionBatch, HostLengths
from testbed.real.models.attention.libraries import paged_backends

# How many sequences, and the tokens of each.
_PROMPTS = ((8, 1024), (1, 8192))
# Each reads more than any cache holds.
_DECODES = ((1, 131_072), (8, 8192), (64, 2048), (256, 1024))
_DECODE_AIM = 0.8
_TOLERANCE = 0.02


class ScatteredStep:
    """One layer's queries and KV for equal sequences, whose blocks lie in random order."""

    def __init__(self, target: Target, seqs: int, query_len: int, seq_len: int, heads: tuple[int, int, int]) -> None:
        num_heads, num_kv_heads, head_dim = heads
        blocks = seqs * seq_len // BLOCK
        numbers = partial(torch.arange, dtype=torch.int32, device=target.device)
        self.query = target.random(seqs * query_len, num_heads, head_dim)
        self.caches = target.random(2, blocks, num_kv_heads, BLOCK, head_dim, dtype=target.dtype)
        query_start = numbers(seqs + 1) * query_len
        self.batch = AttentionBatch(
            query_start=query_start,
            seq_lens=query_start.new_full((seqs,), seq_len),
            block_tables=torch.randperm(blocks, device=target.device).int().view(seqs, -1),
            table_rows=numbers(seqs),
            slots=numbers(seqs * query_len),
            max_query_len=query_len,
            max_seq_len=seq_len,
            host=HostLengths(query_start.tolist(), [seq_len] * seqs),
        )
        self.own_kernel = partial(target.ops.paged_attention, self.query, *self.caches, self.batch)
        self.sdpa = partial(
            scaled_dot_product_attention,
            target.random(seqs, num_heads, query_len, head_dim, dtype=target.dtype),
            *self.caches.view(2, seqs, num_kv_heads, seq_len, head_dim),
            is_causal=query_len > 1,
            enable_gqa=True,
        )


def of_prompts(target: Target) -> None:
    mixer = target.backend.engine.model.config.attention[0].mixer
    heads = mixer.num_heads, mixer.num_kv_heads, mixer.head_dim
    chosen_ratios = []
    own_ratios = []

    @torch.inference_mode()
    def row(seqs: int, tokens: int) -> list[str]:
        step = ScatteredStep(target, seqs, tokens, tokens, heads)
        sdpa_s = target.seconds(step.sdpa)
        chosen_s = target.seconds(_chosen(target, step))
        own_name, own_kernel = _our_prefill(target, step, heads)
        own_s = target.seconds(own_kernel)
        chosen_ratios.append(sdpa_s / chosen_s)
        own_ratios.append(sdpa_s / own_s)
        flops = 2 * seqs * tokens**2 * mixer.num_heads * mixer.head_dim
        rates = [f"{flops / time_s / 1e12:.3g} ({sdpa_s / time_s:.2f})" for time_s in (sdpa_s, chosen_s, own_s)]
        return [f"{seqs} x {tokens:,}", *rates, own_name]

    print("TFLOP/s of causal attention, and the speed over SDPA's. Any gathering of blocks is in a back end's time.")
    rows = (row(seqs, tokens // target.shrink) for seqs, tokens in _PROMPTS)
    print_table(["Prompts", "SDPA", "The chosen back end", "Our kernel", "Which is"], rows)
    target.findings.add_ratios("chosen_prefill", chosen_ratios)
    target.findings.add_ratios("our_prefill", own_ratios)


def _our_prefill(target: Target, step: ScatteredStep, heads: tuple[int, int, int]) -> tuple[str, Callable[[], object]]:
    """Returns a name and a call: of `triton_tma`, or where that fails or is wrong, of the older kernel."""
    batch = step.batch
    setup = AttentionSetup(AttentionSpec(*heads), target.dtype, target.dtype, BLOCK, batch.max_seq_len, target.device)
    fault = TritonTma.why_unusable(setup)
    if not fault:
        try:
            attend = partial(TritonTma(setup).prepare_prefill(batch), step.query, *step.caches)
            expected = step.own_kernel().float()
            if (attend() - expected).norm() <= _TOLERANCE * expected.norm():
                return "triton_tma", attend
            fault = "it differs"
        # Compilers fail with errors of every type.
        except Exception as error:
            fault = describe_error(error)
    return f"{target.ops.NAME}, and not triton_tma: {fault}", step.own_kernel


def of_decodes(target: Target) -> None:
    def row(seqs: int, context: int) -> list[str]:
        step = ScatteredStep(target, seqs, 1, context, (HEADS, KV_HEADS, HEAD_DIM))
        own_s = target.seconds(step.own_kernel)
        bytes_per_s = step.caches.nbytes / own_s
        share = bytes_per_s / target.copy_bytes_per_s
        return [
            f"{seqs} x {context:,}",
            f"{bytes_per_s / 1e9:,.0f}",
            f"{share:.0%}{target.beside_aim(f'{_DECODE_AIM:.0%}', share >= _DECODE_AIM)}",
            f"{target.seconds(step.sdpa) / own_s:.2f}",
        ]

    rows = (row(max(1, seqs // target.shrink), context // target.shrink) for seqs, context in _DECODES)
    print_table(["Decodes", "Our kernel, GB/s", "Of a copy's rate", "Speed over SDPA's"], rows)


def _chosen(target: Target, step: ScatteredStep) -> Callable[[], object]:
    """Returns the step's attention, as the shared engine would run it."""
    backend = paged_backends(target.backend.engine.model)[0]
    return partial(backend.build_metadata(step.batch).attend, step.query, *step.caches)
