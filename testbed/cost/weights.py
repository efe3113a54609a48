"""The memory that a model's weights take on one GPU."""

from testbed.cost.deployment import Deployment


def weight_bytes(deployment: Deployment, stage: int) -> float:
    """Returns the bytes on each GPU of a pipeline stage."""
    model, precision = deployment.model, deployment.precision
    first = sum(deployment.stage_layers[:stage])
    layers = range(first, first + deployment.stage_layers[stage])
    total = sum(m.outputs * m.inputs * m.count * m.format.weight_bytes for m in deployment.matrices_of(layers))
    if model.experts:
        held_parameters = -(-model.experts.count // deployment.ep) * deployment.expert_parameters
        for form, count in deployment.expert_formats_of(layers).items():
            total += count * held_parameters * form.weight_bytes
    table_parameters = deployment.head.outputs * deployment.head.inputs
    if stage == 0:
        total += table_parameters * precision.embedding.weight_bytes
    shares_embedding = stage == 0 and model.tied_embeddings
    if stage == deployment.pp - 1 and not shares_embedding:
        total += table_parameters * precision.head.weight_bytes
    return total
