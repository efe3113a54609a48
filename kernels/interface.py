"""What every kernel back end takes and gives. Each is a package with the members of `KernelBackend`.

Attention has an interface of its own, in `attention/base.py`. All tensors are contiguous and on the model's device.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# The slot of a token that only pads a batch. It is never written.
NO_SLOT = -1


class HostLengths(NamedTuple):
    """A copy on the host of two fields of `AttentionBatch`, which can be read without waiting for the device."""

    query_start: list[int]
    seq_lens: list[int]


@dataclass
class AttentionBatch:
    """Where the T new tokens of S sequences lie, in the flattened batch and in the cache. All are int32.

    A sequence's new tokens are the last of its context: one for a decode, more for a chunk of a prompt.
    """

    query_start: Tensor
    """[S + 1]. Sequence i has the rows from `query_start[i]` up to `query_start[i + 1]`."""
    seq_lens: Tensor
    """[S]. Tokens of context, the new ones included. With 0 it is padding, which reads nothing and gives zeros."""
    block_tables: Tensor
    """[rows, max_blocks]. Blocks in order. Those past a context, or wholly behind its window, are never read."""
    table_rows: Tensor
    """[S]. Each sequence's row of `block_tables`."""
    slots: Tensor
    """[T]. `block_id * block_size + offset` for each new token, or `NO_SLOT`."""
    max_query_len: int
    max_seq_len: int
    """An upper bound on `seq_lens`, and not always a tight one."""
    host: HostLengths | None = None
    """Given for a step with prompts. Without it, only kernels that read the lengths on the device are used."""


class Matrix(NamedTuple):
    """A linear layer, or a stack of them: one for each layer, or for each expert."""

    weight: Tensor
    """As the back end's `pack` gave it."""
    bias: Tensor | None
    outputs: int
    scales: Tensor | None = None
    """If the weights are quantised: `[groups, outputs and some padding]`, as `quantization.concatenate` gives them."""

    def of_layer(self, layer: int) -> "Matrix":
        """Returns one matrix of a stack."""
        bias = None if self.bias is None else self.bias[layer]
        scales = None if self.scales is None else self.scales[layer]
        return Matrix(self.weight[layer], bias, self.outputs, scales)


class HeadNorms(NamedTuple):
    """RMSNorm of each query head and each key head, before RoPE."""

    query: Tensor
    key: Tensor
    eps: float


class Routing(NamedTuple):
    """How tokens choose among a layer's experts."""

    # How many experts each token takes.
    per_token: int
    # Whether the chosen ones' weights are scaled to a sum of 1.
    normalizes: bool
    # The number of the first expert that this device holds.
    first: int = 0
    # Whether an expert's score is the sigmoid of its logit, and not its share of a softmax. The router then has a bias.
    is_sigmoid: bool = False
    # The experts lie in so many equal groups, and a token chooses only within its best `groups_per_token`.
    groups: int = 1
    groups_per_token: int = 1
    # It multiplies the chosen ones' weights, last of all.
    scale: float = 1.0

    @property
    def scores_per_group(self) -> int:
        """A group is ranked by the sum of so many of its best scores."""
        return 2 if self.is_sigmoid else 1


class AttentionWeights(NamedTuple):
    """The weights of standard attention, stacked as in `Layers`."""

    qkv: Matrix
    query_norm: Tensor | None
    key_norm: Tensor | None
    out: Matrix
    eps: float

    @property
    def head_norms(self) -> HeadNorms | None:
        if self.query_norm is None or self.key_norm is None:
            return None
        return HeadNorms(self.query_norm, self.key_norm, self.eps)


class Layers(NamedTuple):
    """The weights of a decoder's layers, but for attention's. Each tensor stacks all layers, the first layer first."""

    attention_norm: Tensor
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    router: Matrix | None
    """With one, a layer's `gate_up` and `down` are stacks over its experts."""
    windows: tuple[int, ...]
    """0 for a layer that attends to the whole context."""
    eps: float
    routing: Routing | None
    attention_norm_bias: Tensor | None = None
    """With biases the norms are LayerNorm, which no fused layers compute."""
    mlp_norm_bias: Tensor | None = None
    is_gated: bool = True
    """Without a gate, `gate_up` is the up projection alone, and GELU follows it. No fused layers compute that."""
    correction_bias: Tensor | None = None
    """In float32. It is added to the scores by which experts are chosen, but not to their weights."""
    shared_gate_up: Matrix | None = None
    shared_down: Matrix | None = None
    """The shared experts as one MLP, which every token passes through."""

    def of_layer(self, layer: int) -> "Layers":
        """Returns one layer's weights, as views."""
        weights: Layers = weights_of_layer(self, layer)
        return weights._replace(windows=self.windows[layer : layer + 1])


def weights_of_layer(stacks: Any, layer: int) -> Any:
    """Returns a `NamedTuple` like `stacks`, with views of one layer's part of its tensors and matrices."""
    weights: dict[str, Any] = {}
    for name, stack in stacks._asdict().items():
        if isinstance(stack, Matrix):
            weights[name] = stack.of_layer(layer)
        elif isinstance(stack, Tensor):
            weights[name] = stack[layer]
    return stacks._replace(**weights)


class Rotation(NamedTuple):
    """RoPE's angles for each token in a batch, worked out once for all layers. Both are float32 `[T, head_dim / 2]`."""

    cos: Tensor
    sin: Tensor


class KernelBackend(Protocol):
    """The kernels of a layer, apart from attention.

    Activations, biases and the weights of norms have the back end's `activation_dtype`.
    """

    NAME: str
    """Its value of `--attention-backend`, under which `attention/registry.py` lists its attention."""
    NEEDS_STARTUP_CHECK: bool
    """Whether its kernels are compiled for the GPU at hand, and so must be compared with the reference there."""

    def activation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the type of activations in a model whose matrices and cache are of `dtype`."""

    def pack(self, weight: Tensor) -> Tensor:
        """Returns an `[outputs, inputs]` matrix, or its quantised codes, in the layout that `linear` reads fastest."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiplies each row of `x` by the matrix, and adds any bias."""

    def grouped_linear(self, x: Tensor, matrices: Matrix, starts: Tensor) -> Tensor:
        """Multiplies the rows from `starts[i]` up to `starts[i + 1]` by matrix i of a stack. Other rows give zeros."""

    def project(self, x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
        """Computes `linear` into `out`, which is float32."""

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        """Returns rows of the matrix. If it is quantised, that must be to INT8 with one group."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the norm of that."""

    def silu_and_multiply(self, gate_up: Tensor) -> Tensor:
        """Returns SiLU of each row's first half, times its second."""

    def fuse_layers(
        self, layers: Layers, attention: AttentionWeights, num_heads: int, num_kv_heads: int
    ) -> "FusedLayers | None":
        """Returns a way to run all these layers in one call, or None if the back end has none."""


class FusedLayers(Protocol):
    """All layers of a step in one call."""

    def takes(self, tokens: int) -> bool:
        """Returns whether this is faster for so many tokens than calling the kernels one by one."""

    def run(
        self, x: Tensor, residual: Tensor, rotation: Rotation, kv: Tensor, batch: AttentionBatch, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns what the last layer has yet to add to the residual stream, and that stream.

        They are of the tokens at the indices `wanted`, or with None of all. `x` and `residual` are overwritten.
        """
