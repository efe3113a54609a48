"""Gives a model the fused Triton layers for steps of one token or a few, where they are right and faster."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from testbed.kernels.check import copy_to, scattered_batch
from testbed.kernels.choosing import choose
from testbed.kernels.quantization import to_cache
from testbed.kernels.timing import Work, timer
from testbed.kernels.triton.fused_check import CacheLayout, FusedCheck
from testbed.kernels.triton.fused_layers import FewTokenLayers
from testbed.kernels.triton.vector_products import ProductSettings
from testbed.real.models.attention.base import FusedDecoder
from testbed.real.models.attention.standard import StandardAttentionImpl
from testbed.real.models.decoder import Model
from testbed.real.models.rope import rotation_at

UNFUSED = "unfused"
# With more rows, the products wait for arithmetic outside the tensor cores.
_TOKEN_COUNTS = (1, 2, 4)
# A trial's sequences have so many keys in all. With more, the fused layers' own attention decides whether they win.
_SHORT_KEYS = 1024
_LONG_KEYS = 16_384
_HOPPER = (9, 0)


def product_candidates(device: torch.device) -> dict[str, ProductSettings]:
    """Returns the launch settings worth trying. The first has no programmatic dependent launch, in case that loses."""
    overlaps = device.type == "cuda" and torch.cuda.get_device_capability(device) >= _HOPPER
    candidates = [ProductSettings(4, 1024, num_warps=4, overlaps=False)]
    for outputs, inputs in ((4, 1024), (8, 1024), (4, 2048)):
        candidates.append(ProductSettings(outputs, inputs, num_warps=4, overlaps=overlaps))
    return {settings.describe(): settings for settings in candidates}


def can_fuse(model: Model) -> bool:
    """Returns whether `FewTokenLayers` computes this model: dense, not quantised, and whole on one device."""
    config = model.config
    if model.quantization or config.experts or model.whole != config or len(model.weights.attention) != 1:
        return False
    return type(config.attention[0]) is StandardAttentionImpl


@torch.inference_mode()
def try_fusing(model: Model, block_size: int, candidates: Mapping[str, ProductSettings]) -> None:
    """Times whole steps from CUDA graphs, and fuses the model's layers for each number of tokens at which that wins."""
    if not can_fuse(model):
        return
    trial = _Trial(model, block_size)
    chosen = {}
    for tokens in _TOKEN_COUNTS:
        picked = choose(
            f"the layers of a {tokens}-token step",
            {UNFUSED: None, **candidates},
            is_right=partial(trial.is_right, tokens),
            workloads=partial(trial.workloads, tokens),
            device=model.device,
            sizes=(model.config, model.dtype, model.kv_dtype, block_size),
            in_graph=True,
        )
        if picked == UNFUSED:
            break
        chosen[tokens] = candidates[picked]
        # Each candidate costs seconds, so only the winner goes on to more tokens.
        candidates = {picked: candidates[picked]}
    if chosen:
        model.use_fused_layers(trial.fused(chosen))


class _Trial:
    """Runs steps of decodes on a model's own weights, with candidates for its layers. None stands for the unfused."""

    def __init__(self, model: Model, block_size: int) -> None:
        self._model = model
        attention = model.config.attention[0]
        assert isinstance(attention, StandardAttentionImpl)
        self._frequencies = torch.tensor(attention.rope_frequencies, dtype=torch.float32, device=model.device)
        self._layout = CacheLayout(len(attention.kv_heads), block_size, attention.mixer.head_dim, model.kv_dtype)
        self._weights = (model.weights.layers, model.weights.attention[0])
        self._long_keys = max(_SHORT_KEYS, min(_LONG_KEYS, model.config.max_position_embeddings))
        self._kv: Tensor | None = None

    def fused(self, settings: dict[int, ProductSettings]) -> FusedDecoder:
        return FusedDecoder(FewTokenLayers(*self._weights, settings), partial(rotation_at, self._frequencies))

    def is_right(self, tokens: int, settings: ProductSettings | None) -> bool:
        assert settings
        check = FusedCheck(*self._weights, self._layout)
        if not (check.products_are_right(tokens, settings) and check.attention_is_right(settings.overlaps)):
            return False
        # Kernels follow each other most closely in a graph. One that reads too early changes the result there.
        step = self._step(tokens, _SHORT_KEYS, settings)
        eager = step()
        replayed = torch.empty_like(eager)
        timer(lambda: replayed.copy_(step()), self._model.device, in_graph=True)
        return torch.equal(eager, replayed)

    def workloads(self, tokens: int, settings: ProductSettings | None) -> list[Work]:
        return [self._step(tokens, keys, settings) for keys in sorted({_SHORT_KEYS, self._long_keys})]

    def _step(self, tokens: int, keys: int, settings: ProductSettings | None) -> partial[Tensor]:
        model = self._model.with_ops(self._model.ops)
        if settings:
            model.use_fused_layers(self.fused({tokens: settings}))
        lengths = [(1, keys // tokens)] * tokens
        batch = scattered_batch(lengths, self._layout.block_size, torch.Generator().manual_seed(0))
        # A captured step's bound on its contexts is the longest allowed.
        longest = max(_SHORT_KEYS, model.config.max_position_embeddings)
        tables = pad(batch.block_tables, (0, longest // self._layout.block_size))
        batch = copy_to(replace(batch, block_tables=tables, max_seq_len=longest), model.device)
        token_ids = torch.arange(tokens, dtype=torch.int32, device=model.device)
        return partial(model.forward, token_ids, batch.seq_lens - 1, self._random_kv(), batch)

    def _random_kv(self) -> Tensor:
        """Returns a cache that all steps share. Each sequence's last block may be partly empty."""
        if self._kv is None:
            block_size = self._layout.block_size
            kv = self._model.allocate_kv(self._long_keys // block_size + max(_TOKEN_COUNTS), block_size)
            assert isinstance(kv, Tensor)
            values = torch.randn(kv.shape[1:], generator=torch.Generator().manual_seed(0))
            self._kv = kv.copy_(to_cache(values, kv.dtype).to(kv.device))
        return self._kv
