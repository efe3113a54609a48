"""A model's sizes, read from its `config.json`."""

from dataclasses import dataclass
from typing import Any

from testbed.cost.catalog import find_config
from testbed.cost.families import FAMILIES, SPELLINGS
from testbed.errors import InputError


@dataclass(frozen=True)
class Experts:
    layers: int
    count: int
    per_token: int
    intermediate: int
    # Of the shared experts together, which every token passes through.
    shared_intermediate: int


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. The cache holds one vector a token, which all heads share."""

    query_rank: int
    kv_rank: int
    key_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class Model:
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
    experts: Experts | None
    latent: Latent | None
    # The checkpoint's `quantization_config`, or empty.
    quantization: dict[str, Any]


class _Config:
    """Reads sizes under any of their spellings, and names the one that is wrong."""

    def __init__(self, name: str, values: dict[str, Any]) -> None:
        self.name = name
        self._values = values

    def get(self, key: str) -> Any:
        present = (self._values.get(spelling) for spelling in (key, *SPELLINGS.get(key, ())))
        return next((value for value in present if value is not None), None)

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not least <= value < (1 << 14 if "layers" in key else 1 << 31):
            raise self.fault(f"{key} in its config is {value!r}, where a size belongs")
        return value

    def count(self, key: str) -> int:
        return self.size(key, 0, least=0)

    def fault(self, cause: str) -> InputError:
        return InputError(f"--model {self.name}: {cause}.")


def find_model(name: str) -> Model:
    return read_model(name, find_config(name))


def read_model(name: str, values: dict[str, Any]) -> Model:
    """Raises `InputError` for an architecture that cannot be priced."""
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES or not _is_text_decoder(values):
        named = f"{values['architectures']}, " if values.get("architectures") else ""
        raise InputError(
            f"--model {name}: the architecture {named}model_type {kind!r}, cannot be priced. "
            f"These text decoders can: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[kind]
    config = _Config(name, {**family.defaults, **values})
    if kind.endswith(("moe", "mixtral", "gpt_oss", "minimax_m2")):
        config.size("num_experts")
    layers, hidden, heads = (config.size(key) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
    one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.fault(f"its {kv_heads} KV heads do not divide its {heads} attention heads")
    if config.get("word_embed_proj_dim") not in (None, hidden) or config.get("add_cross_attention"):
        raise config.fault("projected embeddings and cross-attention cannot be priced")
    latent = None
    if config.get("kv_lora_rank"):
        sizes = (config.size(key) for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        latent = Latent(config.count("q_lora_rank"), *sizes)
    window_layers = _window_layers(config, layers, family.full_every)
    quantization = config.get("quantization_config") or {}
    if not isinstance(quantization, dict):
        raise config.fault("quantization_config in its config must be an object")
    return Model(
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
        max_len=config.count("max_position_embeddings") or None,
        window=config.size("sliding_window", least=2) if window_layers else 0,
        window_layers=window_layers,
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


def _window_layers(config: _Config, layers: int, full_every: int) -> int:
    if (kinds := config.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise config.fault(f"layer_types in its config must list its {layers} layers")
        for kind in kinds:
            if kind not in ("full_attention", "sliding_attention"):
                raise config.fault(f"layers of the type {kind!r} cannot be priced")
        return kinds.count("sliding_attention") if config.get("sliding_window") else 0
    if not config.get("sliding_window") or config.get("use_sliding_window") is False:
        return 0
    if period := config.count("sliding_window_pattern") or full_every:
        return layers - layers // period
    return max(0, layers - config.count("max_window_layers"))


def _experts(config: _Config, layers: int) -> Experts | None:
    if not (count := config.count("num_experts")):
        return None
    per_token = config.size("num_experts_per_tok")
    if per_token > count:
        raise config.fault(f"it routes each token to {per_token} of only {count} experts")
    intermediate = config.count("moe_intermediate_size") or config.size("intermediate_size")
    first, step = config.count("first_k_dense_replace"), config.size("decoder_sparse_step", 1)
    frequency, dense = config.size("moe_layer_freq", 1), config.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise config.fault("mlp_only_layers in its config must be a list")
    sparse = [i for i in range(first, layers) if (i + 1) % step == 0 and i % frequency == 0 and i not in dense]
    shared = config.count("shared_expert_intermediate_size") or config.count("n_shared_experts") * intermediate
    return Experts(len(sparse), count, per_token, intermediate, shared) if sparse else None
