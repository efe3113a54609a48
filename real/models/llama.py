"""Llama over a flattened batch: the new tokens of all sequences laid end to end, with no padding.

Modules are named as in the checkpoints, so that weights find their places by name.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from testbed.kernels.interface import AttentionBackend, AttentionBatch
from testbed.real.models.config import ModelConfig
from testbed.real.models.layers import Embedding, FusedLinear, Linear, RMSNorm, linear
from testbed.real.models.rope import Rotation


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, backend: AttentionBackend) -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        query_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        parts = {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}
        self.qkv_proj = FusedLinear(config.hidden_size, parts, config.attention_bias)
        self.o_proj = Linear(query_size, config.hidden_size, config.attention_bias)

    def forward(self, x: Tensor, rotation: Rotation, layer_kv: Tensor, batch: AttentionBatch) -> Tensor:
        num_heads, num_kv_heads, head_dim = (
            self.config.num_heads,
            self.config.num_kv_heads,
            self.config.head_dim,
        )
        heads = self.qkv_proj(x).view(len(x), -1, head_dim)
        query_and_key, value = heads.split([num_heads + num_kv_heads, num_kv_heads], dim=1)
        query, key = rotation.apply(query_and_key).split([num_heads, num_kv_heads], dim=1)
        key_cache, value_cache = layer_kv
        # The whole batch is written first: a sequence may read blocks that another is filling in this step.
        self.backend.write_kv(key, value, key_cache, value_cache, batch.slots)
        mixed = self.backend.paged_attention(query, key_cache, value_cache, batch, head_dim**-0.5)
        return self.o_proj(mixed.flatten(1))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        parts = {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size}
        self.gate_up_proj = FusedLinear(config.hidden_size, parts, config.mlp_bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, dim=-1)
        return self.down_proj(functional.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, backend: AttentionBackend) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, backend)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rotation: Rotation, layer_kv: Tensor, batch: AttentionBatch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, layer_kv, batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """A model whose weights are allocated on `device` and not yet filled. `load_model` gives a ready one."""

    def __init__(
        self, config: ModelConfig, backend: AttentionBackend, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.device = device
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, backend) for _ in range(config.num_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        self.to(dtype).to_empty(device=device)
        self.rope_frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float32, device=device)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.config.num_layers * self.config.num_kv_heads * self.config.head_dim * self.dtype.itemsize

    def allocate_kv(self, num_blocks: int, block_size: int) -> Tensor:
        """The cache, `[num_layers, 2, num_blocks, num_kv_heads, block_size, head_dim]`, keys before values.

        It is left uninitialised, so on a CPU a page costs nothing until it is first written.
        """
        config = self.config
        shape = (config.num_layers, 2, num_blocks, config.num_kv_heads, block_size, config.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def forward(self, token_ids: Tensor, positions: Tensor, kv: Tensor, batch: AttentionBatch) -> Tensor:
        """Write the T tokens' keys and values to `kv`, and return their final states, `[T, hidden_size]`."""
        rotation = Rotation.at(positions, self.rope_frequencies, self.dtype)
        x = self.embed_tokens(token_ids)
        for layer, layer_kv in zip(self.layers, kv, strict=True):
            x = layer(x, rotation, layer_kv, batch)
        return self.norm(x)

    def logits(self, hidden_rows: Tensor) -> Tensor:
        """float32 `[n, vocab_size]`. A call of its own, since few of a batch's rows are ever sampled from."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return linear(hidden_rows, head.weight).float()
