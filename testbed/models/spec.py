"""A model's sizes, read from its `config.json`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from testbed.errors import InputError
from testbed.models.catalog import find_config, quantization_config
from testbed.models.config_reader import ConfigError, ConfigReader, layer_windows, max_length
from testbed.models.families import FAMILIES

# Keys that turn a known `model_type` into an architecture with other costs.
_UNPRICED_KEYS = {
    "add_cross_attention": "cross-attention",
    "attention_chunk_size": "chunked attention",
    "block_configs": "layers of differing sizes",
    "per_layer_config": "layers of differing sizes",
    "index_topk": "sparse attention",
    "use_bidirectional_attention": "bidirectional attention",
}


@dataclass(frozen=True)
class MoeSpec:
    layer_ids: frozenset[int]
    count: int
    per_token: int
    intermediate: int
    # Of the shared experts together, which every token passes through.
    shared_intermediate: int

    @property
    def layers(self) -> int:
        return len(self.layer_ids)


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Multi-head latent attention. The cache holds one vector a token, which all heads share."""

    query_rank: int
    kv_rank: int
    key_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class ModelSpec:
    name: str
    family: str
    layers: int
    hidden: int
    intermediate: int
    gated: bool
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied_embeddings: bool
    max_len: int | None
    window: int
    window_layers: int
    experts: MoeSpec | None
    latent: LatentAttentionSpec | None
    # The checkpoint's quantisation config, from whichever file declares it, or empty.
    quantization: dict[str, Any] = field(hash=False)


@contextmanager
def blaming_model(name: str) -> Iterator[None]:
    """Turns a `ConfigError` into an `InputError` that names the model."""
    try:
        yield
    except ConfigError as error:
        raise InputError(f"--model {name}: {error}.") from None


def find_model(name: str) -> ModelSpec:
    return read_model(name, find_config(name))


def read_model(name: str, values: dict[str, Any]) -> ModelSpec:
    """Raises `InputError` for an architecture that cannot be priced."""
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES or not _is_text_decoder(values):
        named = f"{values['architectures']}, " if values.get("architectures") else ""
        raise InputError(
            f"--model {name}: the architecture {named}model_type {kind!r}, cannot be priced. "
            f"These text decoders can: {', '.join(FAMILIES)}."
        )
    with blaming_model(name):
        return _read_sizes(name, ConfigReader(kind, values), quantization_config(values))


def _read_sizes(name: str, config: ConfigReader, quantization: dict[str, Any]) -> ModelSpec:
    kind, family = config.model_type, config.family
    if kind.endswith(("moe", "mixtral", "gpt_oss", "minimax_m2")):
        config.size("num_experts")
    layers, hidden, heads = (config.size(key) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ConfigError(f"its {kv_heads} KV heads do not divide its {heads} attention heads")
    if config.get("word_embed_proj_dim") not in (None, hidden):
        raise ConfigError("projected embeddings (word_embed_proj_dim) cannot be priced")
    if config.get("is_causal") is False:
        raise ConfigError("bidirectional attention (is_causal) cannot be priced")
    for key, feature in _UNPRICED_KEYS.items():
        if config.get(key):
            raise ConfigError(f"{feature} ({key}) cannot be priced")
    latent = None
    if config.get("kv_lora_rank"):
        sizes = (config.size(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        latent = LatentAttentionSpec(config.count("q_lora_rank"), *sizes)
    windows = layer_windows(config)
    return ModelSpec(
        name=name,
        family=kind,
        layers=layers,
        hidden=hidden,
        intermediate=config.size("intermediate_size", None if family.gated else 4 * hidden),
        gated=family.gated,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.size("head_dim", hidden // heads),
        vocab=config.size("vocab_size"),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        max_len=max_length(config),
        window=max(windows),
        window_layers=layers - windows.count(0),
        experts=_experts(config, layers),
        latent=latent,
        quantization=quantization,
    )


def _is_text_decoder(values: dict[str, Any]) -> bool:
    """Models with other heads, towers or layers often keep the `model_type` that they were built on."""
    stems = {kind.removesuffix("_text").replace("_", "") for kind in FAMILIES} | {"rw"}
    known = {stem + ending for stem in stems for ending in ("forcausallm", "lmheadmodel")}
    names = values.get("architectures") or []
    towers = values.get("vision_config") or values.get("audio_config")
    return isinstance(names, list) and all(str(name).lower() in known for name in names) and not towers


def _experts(config: ConfigReader, layers: int) -> MoeSpec | None:
    if not (count := config.count("num_experts")):
        return None
    per_token = config.size("num_experts_per_tok")
    if per_token > count:
        raise ConfigError(f"it routes each token to {per_token} of only {count} experts")
    intermediate = config.count("moe_intermediate_size") or config.size("intermediate_size")
    first, step = config.count("first_k_dense_replace"), config.size("decoder_sparse_step", 1)
    frequency, dense = config.size("moe_layer_freq", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise ConfigError("mlp_only_layers in its config must be a list")
    sparse = [i for i in range(first, layers) if (i + 1) % step == 0 and i % frequency == 0 and i not in dense]
    shared = config.count("shared_expert_intermediate_size") or config.count("n_shared_experts") * intermediate
    return MoeSpec(frozenset(sparse), count, per_token, intermediate, shared) if sparse else None
