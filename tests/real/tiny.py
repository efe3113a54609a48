"""A tiny random Llama with its tokenizer, written without the network."""

import re
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from testbed import SamplingParams

SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
EOS_TOKEN_ID = SPECIAL_TOKENS.index("<|end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_QWEN3_MOE = {"family": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
EXPERTS = {
    "mixtral": {"family": "mixtral", "num_local_experts": 4},
    "qwen3": _QWEN3_MOE,
    "qwen3-normalised": _QWEN3_MOE | {"norm_topk_prob": True},
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [4.0] * 6,
}
FAMILIES = {
    "smollm3": {
        "family": "smollm3",
        "pad_token_id": 0,
        "no_rope_layers": [0, 1],
        "attention_bias": True,
        "mlp_bias": True,
    },
    "phi3": {"family": "phi3", "pad_token_id": 0, "sliding_window": 21},
    "phi3-longrope": {
        "family": "phi3",
        "pad_token_id": 0,
        "rope_parameters": _LONGROPE,
        "original_max_position_embeddings": 128,
    },
    "gpt2": {"family": "gpt2", "n_inner": 96, "layer_norm_epsilon": 0.01, "tie_word_embeddings": False},
    # Its slopes follow another rule past a power of two of heads.
    "bloom": {"family": "bloom", "hidden_size": 96, "num_attention_heads": 6, "tie_word_embeddings": False},
}
_DEEPSEEK_SIZES = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_GROUPS = {"n_group": 4, "topk_group": 2}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 4,
}
_V2 = _DEEPSEEK_SIZES | {"family": "deepseek_v2"}
_V3 = _DEEPSEEK_SIZES | _GROUPS | {"family": "deepseek_v3"}
DEEPSEEK = {
    "v2-lite": _V2 | {"q_lora_rank": None, "rope_parameters": _YARN},
    "v2": _V2 | _GROUPS | {"topk_method": "group_limited_greedy", "attention_bias": True},
    "v3": _V3 | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "v3-halves": _V3 | {"rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0},
}
_MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("e", "r"), ("a", "n"), ("o", "n")]


def make_tiny_tokenizer() -> PreTrainedTokenizerFast:
    """The special tokens, a token for each byte, and a few longer ones."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in _MERGES)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=pad, bos_token=bos, eos_token=eos, chat_template=CHAT_TEMPLATE
    )


def make_tiny_llama(folder, seed=0, family="llama", **config_overrides) -> Path:
    """Write a float32 checkpoint to `folder`. The overrides are the arguments of the family's config."""
    folder = Path(folder)
    tokenizer = make_tiny_tokenizer()
    settings = {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]],
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": EOS_TOKEN_ID,
        "dtype": "float32",
    }
    settings |= config_overrides
    if family in ("gpt2", "bloom"):
        del settings["num_key_value_heads"], settings["intermediate_size"]
    config = CONFIG_MAPPING[family](**settings)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).named_parameters()}
    generator = torch.Generator().manual_seed(seed)
    weights = {name: _random_weight(name, shape, generator).to(config.dtype) for name, shape in shapes.items()}

    if any("experts" in name for name in weights):
        # transformers holds experts fused, and saves them one by one as the published checkpoints have them.
        model = AutoModelForCausalLM.from_config(config)
        model.load_state_dict(weights, strict=False)
        model.save_pretrained(folder)
    else:
        config.save_pretrained(folder)
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save_pretrained(folder)
    return folder


def _random_weight(name, shape, generator):
    """At the usual scale a random model repeats one token. Here layers outweigh the embedding, and attention
    is sharp, so a wrong key or position anywhere in the context changes the output."""
    noise = torch.randn(shape, generator=generator)
    if "norm" in name or re.search(r"ln_.\.weight", name):
        return 1 + 0.2 * noise
    if name.endswith("bias"):
        return 0.2 * noise
    gain = 1.5 if any(part in name for part in ("q_proj", "k_proj", "lm_head", "embed_tokens")) else 1.0
    return noise * gain * shape[-1] ** -0.5


def generated(llm, prompts, count, **options):
    """The greedy tokens after lists of ids."""
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, **options)
    return [output.outputs[0].token_ids for output in outputs]
