"""One model's graphs of every kind, and the choice among them for a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.kernels.capturing import Capture, CudaCapture
from testbed.kernels.choosing import Choice, record
from testbed.kernels.interface import AttentionBatch
from testbed.real.models.decoder import KVCache, Model
from testbed.real.runner.inputs import InputShape
from testbed.real.runner.persistent_batch import table_shape
from testbed.real.worker.graphs.kind import Graphs
from testbed.real.worker.graphs.pieces import PiecewiseGraphs
from testbed.real.worker.graphs.sizes import GraphSizes
from testbed.real.worker.graphs.trial import GraphTrial
from testbed.real.worker.graphs.whole import WholeGraphs
from testbed.real.worker.input_buffers import InputBuffers


def capture_on(device: torch.device) -> Capture | None:
    """Returns how a device captures graphs, or None if it cannot."""
    return CudaCapture(device) if device.type == "cuda" else None


class GraphRunner:
    """Captures graphs for a model and its cache, and runs each step with the best that takes it, or else eagerly.

    Off a GPU nothing is captured or tried, and the same functions run on the same fixed buffers.
    """

    def __init__(
        self, model: Model, kv: KVCache, config: EngineConfig, sizes: GraphSizes, buffers: InputBuffers, owner: str = ""
    ) -> None:
        """The graphs for decodes read `buffers`, and so overwrite them. `owner` names a model in the notices."""
        self._model = model
        self._kv = kv
        self._config = config
        self._owner = owner
        self._capture = capture_on(model.device)
        self.choices: list[Choice] = []
        self.decodes = WholeGraphs(model, kv, buffers, 1, sizes.largest, config.max_model_len)
        self._add(self.decodes, sizes.decodes)
        self.whole = [self.decodes]
        if sizes.drafts:
            # The step's own inputs are read again after its forward pass.
            own_buffers = buffers.with_own_inputs(InputShape(sizes.largest, sizes.largest).size)
            drafts = WholeGraphs(model, kv, own_buffers, 1 + config.draft_tokens, sizes.largest, config.max_model_len)
            self._add(drafts, sizes.drafts)
            self.whole.append(drafts)
        self.pieces = PiecewiseGraphs(model, kv, max(sizes.pieces, default=0))
        self._add(self.pieces, sizes.pieces)
        self._piecewise_model = model.with_layers(self.pieces.run_layers)

    @classmethod
    def for_draft_model(cls, model: Model, kv: KVCache, config: EngineConfig) -> "GraphRunner":
        """Returns a runner with buffers of its own, to which each step's block tables are copied."""
        sizes = GraphSizes.under_limits(config.max_num_batched_tokens, config.max_num_seqs, 0).usable_by(model)
        buffers = InputBuffers(table_shape(config), InputShape(sizes.largest, sizes.largest).size, model.device)
        return cls(model, kv, config, sizes, buffers, "the draft model's ")

    def forward(
        self, token_ids: Tensor, positions: Tensor, kv: KVCache, batch: AttentionBatch, wanted: Tensor | None = None
    ) -> Tensor:
        """Does what `Model.forward` does. `kv` must be the cache that the graphs were captured on."""
        assert kv is self._kv
        for graphs in self.whole:
            if graphs.takes(batch):
                hidden_states = graphs.run(token_ids, positions, batch)
                return hidden_states.clone() if wanted is None else hidden_states.index_select(0, wanted)
        model = self._piecewise_model if self.pieces.size_for(len(token_ids)) else self._model
        return model.forward(token_ids, positions, kv, batch, wanted)

    def _add(self, graphs: Graphs, sizes: Sequence[int]) -> None:
        # No step has more tokens in a sequence than the model's length.
        if not sizes or (graphs.query_len or 1) > self._config.max_model_len:
            return
        if self._capture:
            choice = GraphTrial(graphs, self._config, self._capture).run(self._owner + graphs.steps, sizes)
            self.choices.append(choice)
            record(choice)
            return
        for size in sizes:
            graphs.add(size, graphs.works(size))
