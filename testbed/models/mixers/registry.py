"""The kinds of mixer, and which of them each layer of a model has."""

from testbed.models.config_reader import ConfigError, ConfigReader
from testbed.models.mixers.base import Mixer
from testbed.models.mixers.latent import LatentAttention
from testbed.models.mixers.standard import StandardAttention

# The first claims every layer. A later kind takes over the layers that it claims.
MIXER_KINDS: list[type[Mixer]] = [StandardAttention, LatentAttention]


def read_mixers(config: ConfigReader) -> list[Mixer]:
    """Returns each layer's mixer. Raises `ConfigError`."""
    _check_layer_types(config)
    mixers: dict[int, Mixer] = {}
    for kind in MIXER_KINDS:
        mixers.update(kind.read_layers(config))
    return list(mixers.values())


def _check_layer_types(config: ConfigReader) -> None:
    layer_types = config.get("layer_types")
    if layer_types is None:
        return
    num_layers = config.size("num_hidden_layers")
    if not isinstance(layer_types, list) or len(layer_types) != num_layers:
        raise ConfigError(f"layer_types in its config must list its {num_layers} layers")
    for layer_type in layer_types:
        if not any(layer_type in kind.layer_types for kind in MIXER_KINDS):
            raise ConfigError(f"layers of the type {layer_type!r:.60} are not supported")
