"""How tensor parallelism shares out a layer's linear modules, and which sizes vLLM can load."""

from typing import Literal, NamedTuple

from testbed.models.precision import Precision
from testbed.models.spec import ModelSpec

# vLLM pads the vocabulary to a multiple of this, and then splits it evenly.
_VOCAB_PADDING = 64


class Projection(NamedTuple):
    """One GPU's share of a matrix product, which may fuse several modules."""

    # Each module's outputs, by its role.
    outputs: dict[str, float]
    inputs: float
    # The side that is shared out, or None where every GPU has all of it.
    split: Literal["outputs", "inputs"] | None


def projections(model: ModelSpec, tp: int) -> list[Projection]:
    """Returns all that any layer has, but for the routed experts and their router."""
    heads, hidden = model.heads // tp, model.hidden
    if latent := model.latent:
        found = [
            Projection({"q_a": latent.query_rank, "kv_a": latent.kv_rank + latent.rope_dim}, hidden, None),
            Projection({"q_b": heads * (latent.key_dim + latent.rope_dim)}, latent.query_rank or hidden, "outputs"),
            Projection({"kv_b": heads * (latent.key_dim + latent.value_dim)}, latent.kv_rank, "outputs"),
            Projection({"o": hidden}, heads * latent.value_dim, "inputs"),
        ]
    else:
        query = heads * model.head_dim
        key = max(1, model.kv_heads // tp) * model.head_dim
        found = [
            Projection({"q": query, "k": key, "v": key}, hidden, "outputs"),
            Projection({"o": hidden}, query, "inputs"),
        ]
    widths = {"": model.intermediate, "shared_": model.experts.shared_intermediate if model.experts else 0}
    for prefix, width in widths.items():
        found.append(Projection({f"{prefix}gate": width / tp, f"{prefix}up": width / tp}, hidden, "outputs"))
        found.append(Projection({f"{prefix}down": hidden}, width / tp, "inputs"))
    return found


def dense_split_problem(model: ModelSpec, precision: Precision, tp: int) -> str | None:
    """Says why vLLM cannot split all but the routed experts over `tp` GPUs, or returns None if it can."""
    kv_heads = 1 if model.latent else model.kv_heads
    if model.heads % tp or (kv_heads % tp and tp % kv_heads):
        return "does not divide the model's heads"
    if tp == 1:
        return None
    padded_vocab = -(-model.vocab // _VOCAB_PADDING) * _VOCAB_PADDING
    if padded_vocab % tp:
        return f"does not divide the model's vocabulary, which vLLM pads to {padded_vocab:,}"
    schemes = dict.fromkeys(entry for layer in precision.layers for entry in layer.items())
    for projection in projections(model, tp):
        for role, scheme in schemes:
            if role not in projection.outputs or projection.split is None:
                continue
            if projection.split == "outputs":
                width, group = projection.outputs[role], scheme.group_outputs
            else:
                width, group = projection.inputs, scheme.group_inputs
            if problem := _cut_problem(f"the {role.replace('_', ' ')} projection", width, group, scheme.name):
                return problem
    return None


def expert_split_problem(model: ModelSpec, precision: Precision, parts: int) -> str | None:
    """Says why vLLM cannot split each routed expert into `parts`, or returns None if it can."""
    if model.experts is None or parts == 1:
        return None
    for scheme in dict.fromkeys(layer["experts"] for layer in precision.layers if "experts" in layer):
        for group in (scheme.group_outputs, scheme.group_inputs):
            if problem := _cut_problem("an expert", model.experts.intermediate / parts, group, scheme.name):
                return problem
    return None


def _cut_problem(module: str, width: float, group: int, format_name: str) -> str | None:
    if width % 1:
        return f"does not divide the width of {module}"
    if width % group:
        return (
            f"leaves each GPU a width of {width:,.0f} in {module}, which is no multiple of the {group} "
            f"that share a scale in its {format_name} weights"
        )
    return None
