"""The scheme of each of a model's matrices: as its checkpoint declares, or as `--quantization` supposes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from testbed.models.config_reader import ConfigError
from testbed.models.module_names import layer_modules, table_modules
from testbed.models.quantization import SchemeOf, UnsupportedFormatError, read_schemes, uniform
from testbed.models.schemes import SCHEMES, UNQUANTIZED, Scheme
from testbed.models.spec import ModelSpec, blaming_model


@dataclass(frozen=True)
class Precision:
    """The scheme of every matrix of a model."""

    # For each layer, by the roles of `module_names.py`.
    layers: tuple[Mapping[str, Scheme], ...]
    embedding: Scheme
    head: Scheme
    # False where `--quantization` takes the place of what the checkpoint declares.
    is_declared: bool

    @cached_property
    def role_counts(self) -> Counter[tuple[str, Scheme]]:
        """How many layers have each role in each scheme."""
        counts = Counter[tuple[str, Scheme]]()
        for layer in self.layers:
            counts.update(layer.items())
        return counts

    @cached_property
    def main(self) -> Scheme:
        """The commonest scheme of the quantised experts, or else of the quantised matrices."""
        of_all = Counter[Scheme]()
        of_experts = Counter[Scheme]()
        # The MLPs hold most of a dense model's weights.
        of_mlps = Counter[Scheme]()
        for (role, scheme), layers in self.role_counts.items():
            if scheme == UNQUANTIZED:
                continue
            of_all[scheme] += layers
            if role == "experts":
                of_experts[scheme] += layers
            elif role in ("gate", "up", "down"):
                of_mlps[scheme] += layers
        counts = of_experts or of_mlps or of_all
        if not counts:
            return UNQUANTIZED
        return counts.most_common(1)[0][0]


# A search lays out one model hundreds of times, and a checkpoint may list thousands of modules.
@lru_cache(maxsize=32)
def find_precision(model: ModelSpec, requested: str | None) -> Precision:
    """Returns the model's schemes under `--quantization`, which changes nothing if it names the checkpoint's format.

    Raises `InputError`.
    """
    has_experts = model.experts is not None
    with blaming_model(model.name):
        if requested is None:
            return _declared(model)
        try:
            declared = _declared(model)
        except UnsupportedFormatError:
            declared = None
        # vLLM's `--quantization fp8` covers block scales too.
        if declared and declared.main.name in (requested, f"{requested}_block"):
            return declared
        return _resolve(model, uniform(SCHEMES[requested], has_experts), is_declared=False)


def _declared(model: ModelSpec) -> Precision:
    if not model.quantization:
        return _resolve(model, lambda module: UNQUANTIZED, is_declared=True)
    return _resolve(model, read_schemes(model.quantization, model.experts is not None), is_declared=True)


def _resolve(model: ModelSpec, scheme_of: SchemeOf, is_declared: bool) -> Precision:
    layers = []
    for layer in range(model.num_layers):
        schemes: dict[str, Scheme] = {}
        for module in layer_modules(model, layer):
            scheme = scheme_of(module)
            if schemes.setdefault(module.role, scheme) != scheme:
                raise ConfigError(f"the projections of {module.fused_name} differ in format, which vLLM cannot load")
        layers.append(schemes)
    embedding, head = map(scheme_of, table_modules(model))
    if model.tied_embeddings:
        head = embedding
    return Precision(tuple(layers), embedding, head, is_declared)
