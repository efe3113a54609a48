"""What the tests of quantised checkpoints share."""

import torch
from safetensors.torch import save_file

from testbed.config.settings import Settings
from testbed.real.models.loader import load_model
from testbed.real.models.widening import widening_notices

_PARTS = {"qkv": "self_attn q k v", "out": "self_attn o", "gate_up": "mlp gate up", "down": "mlp down"}


def load(folder, **settings):
    return load_model(Settings(model=str(folder), attention_backend="reference", **settings), torch.device("cpu"))[0]


def notices(model, **settings):
    return " ".join(widening_notices(Settings(**settings), model.config, model.dtype))


def replace_tensors(folder, tensors):
    """Writes a new file, since the tensors may be mapped from the old one. It leaves out those that are None."""
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def assert_same_matrices(model, weights):
    for index in range(len(model.layers)):
        for field, words in _PARTS.items():
            module, *names = words.split()
            expected = torch.cat([weights[f"model.layers.{index}.{module}.{name}_proj.weight"] for name in names])
            assert torch.equal(model.ops.linear(torch.eye(expected.shape[1]), model.matrix(index, field)), expected.T)
