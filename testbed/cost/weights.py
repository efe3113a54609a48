"""The memory that a model's weights take on one GPU."""

from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES


def weight_bytes(deployment: Deployment, stage: int) -> float:
    model = deployment.model
    layers = sum(m.outputs * m.inputs * m.count * m.format.weight_bytes for m in deployment.matrices)
    if experts := model.experts:
        held = experts.layers * -(-experts.count // deployment.ep)
        layers += held * deployment.expert_parameters * deployment.expert_format.weight_bytes
    tables = (stage == 0) + (stage == deployment.pp - 1)
    if model.tied_embeddings:
        tables = min(tables, 1)
    head = deployment.head
    return (
        layers * deployment.stage_layers[stage] / model.layers + tables * head.outputs * head.inputs * ACTIVATION_BYTES
    )
