"""Which layers of a model have a sliding window."""

from testbed.models.config_reader import ConfigReader


def layer_windows(config: ConfigReader) -> list[int]:
    """Returns each layer's sliding window, with 0 for full attention.

    As in vLLM, `sliding_window` applies to any architecture, and to all layers unless something says which.
    """
    windows = [0] * config.size("num_hidden_layers")
    has_switch = "use_sliding_window" in config.family.defaults
    is_switched_off = has_switch and not config.get("use_sliding_window")
    if is_switched_off or not config.get("sliding_window"):
        return windows
    window = config.size("sliding_window", minimum=2)
    for layer in range(len(windows)):
        if _has_window(config, layer):
            windows[layer] = window
    return windows


def _has_window(config: ConfigReader, layer: int) -> bool:
    """Says whether transformers gives this layer the window: by `layer_types`, or else by the family's rule."""
    if layer_types := config.get("layer_types"):
        return bool(layer_types[layer] == "sliding_attention")
    if config.family.full_every:
        return (layer + 1) % config.size("sliding_window_pattern", config.family.full_every) != 0
    if config.model_type in ("qwen2", "qwen3"):
        return layer >= config.count("max_window_layers")
    if config.model_type == "qwen2_moe":
        return layer % 2 == 0 and layer < config.count("max_window_layers")
    if config.model_type == "smollm3":
        uses_rope = config.get("no_rope_layers")
        if isinstance(uses_rope, list) and layer < len(uses_rope):
            return not uses_rope[layer]
        return (layer + 1) % config.size("no_rope_layer_interval", 4) == 0
    return True
