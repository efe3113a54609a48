"""A new kind of mixer needs only its description: memory, KV groups and step times follow."""

import json
from dataclasses import dataclass

import pytest

from testbed import simulate
from testbed.config.settings import Settings
from testbed.cost.resolved_replica import resolve_replica
from testbed.models.catalog import catalog
from testbed.models.mixers import registry
from testbed.models.mixers.standard import StandardAttention
from testbed.policy.core.output import SchedulerOutput


@dataclass(frozen=True)
class KeysAsValues(StandardAttention):
    """Caches half as much as standard attention."""

    label = "keys as values"
    layer_types = ("keys_as_values",)

    @classmethod
    def read_layers(cls, config):
        layer_types = config.get("layer_types")
        layers = super().read_layers(config)
        return {index: mixer for index, mixer in layers.items() if layer_types[index] in cls.layer_types}

    def cache_values_per_token(self, tp):
        return self.kv_heads_per_gpu(tp) * self.head_dim


def test_layers_of_a_new_kind_are_priced_beside_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "MIXER_KINDS", [*registry.MIXER_KINDS, KeysAsValues])
    step = SchedulerOutput(0)
    step.tokens = step.decodes = 64
    step.decode_context = 64 * 8192

    def figures(layer_types):
        config = catalog()["meta-llama/Llama-3.1-8B"] | {"layer_types": layer_types * 16}
        (tmp_path / "config.json").write_text(json.dumps(config))
        resolved_replica = resolve_replica(Settings(model=str(tmp_path)), None, True)
        times_ns = {part.name: part.time_ns for part in resolved_replica.cost.breakdown(step)}
        return resolved_replica.kv_bytes_per_token, 1 / resolved_replica.config.num_blocks, times_ns["decode attention"]

    plain = figures(["full_attention", "full_attention"])
    hybrid = figures(["full_attention", "keys_as_values"])
    assert hybrid == pytest.approx([0.75 * figure for figure in plain], rel=0.02)
    assert "keys as values" in " ".join(simulate(model=str(tmp_path), num_prompts=2).summary["warnings"])
