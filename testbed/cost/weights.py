"""The memory that a model's weights take on one GPU."""

from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES


def weight_bytes(deployment: Deployment, stage: int) -> float:
    """Returns the bytes on each GPU of a pipeline stage. The last also holds any proposer."""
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
    if stage == deployment.pp - 1:
        total += _proposer_bytes(deployment)
    return total


def _proposer_bytes(deployment: Deployment) -> float:
    model, proposer = deployment.model, deployment.proposer
    head_bytes = deployment.head.outputs * deployment.head.inputs * ACTIVATION_BYTES
    square_bytes = model.hidden**2 * ACTIVATION_BYTES
    if proposer.method == "medusa":
        return proposer.drafts * (square_bytes + head_bytes)
    if not (share := proposer.layer_share(model)):
        return 0
    # A proposer is dense, so it compares with the weights that one token passes through.
    parameters = sum(matrix.outputs * matrix.inputs * matrix.count for matrix in deployment.matrices)
    layer_bytes = sum(m.outputs * m.inputs * m.count * m.format.weight_bytes for m in deployment.matrices)
    if experts := model.experts:
        routed = experts.layers * experts.per_token * 3 * model.hidden * experts.intermediate / deployment.tp
        parameters += routed
        layer_bytes += routed * deployment.expert_format.weight_bytes
    if proposer.method == "eagle":
        # A 16-bit layer and the projection before it. It borrows the model's embedding and head.
        return share * parameters * ACTIVATION_BYTES + 2 * square_bytes
    return share * (layer_bytes + head_bytes)
