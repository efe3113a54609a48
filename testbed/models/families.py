"""The architectures that can be priced, and what their configs leave unsaid."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """What all models of one `model_type` have in common."""

    # Whether the MLP has a gate, and so three matrices and not two.
    gated: bool = True
    # Without `layer_types`: with a window set, one layer in this many still attends to everything. 0 is none.
    full_every: int = 0
    # The KV heads of a config that leaves them out. None is one for each attention head.
    kv_heads: int | None = None
    # Values for keys that a config may leave out. Only a family that has `use_sliding_window` here heeds that key.
    defaults: Mapping[str, Any] = field(default_factory=dict)


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512, "q_lora_rank": 1536}
_DEEPSEEK_V3 = Family(defaults={**_LATENT, "n_shared_experts": 1, "first_k_dense_replace": 3})

FAMILIES = {
    "cohere": Family(defaults=_TIED),
    "cohere2": Family(full_every=4, defaults={**_TIED, "sliding_window": 4096}),
    "deepseek_v2": Family(defaults={**_LATENT, "n_shared_experts": 2}),
    "deepseek_v3": _DEEPSEEK_V3,
    "falcon": Family(gated=False, defaults={**_TIED, "multi_query": True}),
    "gemma": Family(kv_heads=16, defaults=_GEMMA),
    "gemma2": Family(kv_heads=4, full_every=2, defaults={**_GEMMA, "sliding_window": 4096}),
    "gemma3_text": Family(kv_heads=4, full_every=6, defaults={**_GEMMA, "sliding_window": 4096}),
    "glm4": Family(kv_heads=2, defaults={"head_dim": 128}),
    "glm4_moe": Family(kv_heads=8, defaults={"n_shared_experts": 1, "first_k_dense_replace": 1}),
    "gpt2": Family(gated=False, defaults=_TIED),
    "gpt_bigcode": Family(gated=False, defaults={**_TIED, "multi_query": True}),
    "gpt_neox": Family(gated=False),
    "gpt_oss": Family(kv_heads=8, full_every=2, defaults={"head_dim": 64, "sliding_window": 128}),
    "granite": Family(),
    "granitemoe": Family(),
    "kimi_k2": _DEEPSEEK_V3,
    "llama": Family(),
    "minimax_m2": Family(kv_heads=8, defaults={"head_dim": 128}),
    "ministral": Family(kv_heads=8, defaults={"sliding_window": 4096}),
    "mistral": Family(kv_heads=8, defaults={"sliding_window": 4096}),
    "mixtral": Family(kv_heads=8),
    "olmo": Family(),
    "olmo2": Family(),
    "olmo3": Family(full_every=4, defaults={"sliding_window": 4096}),
    "olmoe": Family(),
    "opt": Family(gated=False, defaults=_TIED),
    "phi": Family(gated=False),
    "phi3": Family(),
    "phimoe": Family(kv_heads=8),
    "qwen2": Family(kv_heads=32, defaults=_QWEN),
    "qwen2_moe": Family(kv_heads=16, defaults=_QWEN),
    "qwen3": Family(kv_heads=32, defaults={**_QWEN, "head_dim": 128}),
    "qwen3_moe": Family(kv_heads=4, defaults={"use_sliding_window": False, "sliding_window": 4096}),
    "smollm3": Family(kv_heads=4, defaults={**_TIED, "use_sliding_window": False}),
    "starcoder2": Family(kv_heads=2, gated=False, defaults=_TIED),
}

# Other spellings of a key, in order of preference.
SPELLINGS = {
    "hidden_size": ("n_embd",),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions",),
    "num_attention_heads": ("n_head",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_hidden_layers": ("n_layer",),
    "num_key_value_heads": ("num_kv_heads",),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "torch_dtype": ("dtype",),
}
