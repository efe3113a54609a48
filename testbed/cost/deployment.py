"""A model laid out on GPUs: each one's share of the matrices and of the KV cache."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from testbed.config.engine import KVGroups
from testbed.config.engines.defaults import EngineDefaults
from testbed.config.engines.profile import EngineProfile
from testbed.config.engines.registry import engine_profile
from testbed.config.settings import Settings
from testbed.cost.formats import ACTIVATION_BYTES, Format, format_on, weight_format
from testbed.cost.gpus import Gpu, find_gpu
from testbed.cost.projections import dense_split_problem, expert_split_problem, projections
from testbed.cost.proposer import NO_PROPOSER, Proposer
from testbed.errors import InputError
from testbed.models.precision import Precision, find_precision
from testbed.models.quantization import declares_fp8_kv, quant_method
from testbed.models.schemes import Scheme
from testbed.models.spec import ModelSpec, blaming_model, find_model

_MAX_TENSOR_PARALLEL_SIZE = 64
# Their activations overflow float16, so vLLM refuses it.
_BFLOAT16_FAMILIES = ("gemma2", "gemma3_text", "glm4")


@dataclass(frozen=True)
class LinearShape:
    """One GPU's share of a linear layer, of which the model has `count`."""

    outputs: float
    inputs: float
    count: int
    format: Format


@dataclass(frozen=True)
class Deployment:
    """Sizes are those of one GPU's share of a layer."""

    settings: Settings
    model: ModelSpec
    gpu: Gpu
    precision: Precision
    fp8_kv: bool
    tp: int
    pp: int
    # How many GPUs share out the experts: within one replica, or over several that then step together.
    ep: int
    proposer: Proposer

    @classmethod
    def of(cls, settings: Settings, proposer: Proposer = NO_PROPOSER) -> "Deployment":
        """Raises `InputError` for a layout that cannot work."""
        if settings.dtype == "float32":
            raise InputError("--dtype float32 cannot be priced on a GPU. Use bfloat16 or float16.")
        model, gpu = find_model(settings.model), find_gpu(settings.gpu)
        tp, pp = settings.tensor_parallel_size, settings.pipeline_parallel_size
        if settings.dtype == "float16" and needs_bfloat16(model):
            raise InputError(f"--dtype float16: vLLM refuses it for this {model.family} model. Use bfloat16.")
        if pp > model.layers:
            raise InputError(f"--pipeline-parallel-size {pp} is above the model's {model.layers} layers. Lower it.")
        precision = find_precision(model, settings.quantization)
        ep = _expert_parallel_size(settings, model)
        _check_tensor_parallel_size(model, precision, tp, ep)
        fp8_kv = _has_fp8_kv(settings, model, precision)
        return cls(settings, model, gpu, precision, fp8_kv, tp, pp, ep, proposer)

    @cached_property
    def expert_format(self) -> Format:
        """The model's main format: that of its routed experts, if it has quantised ones."""
        return format_on(self.precision.main, self.gpu)

    @cached_property
    def dense_format(self) -> Format:
        """The format that most weights outside the routed experts have."""
        parameters = Counter[Format]()
        for matrix in self.matrices:
            parameters[matrix.format] += round(matrix.outputs * matrix.inputs * matrix.count)
        return parameters.most_common(1)[0][0]

    @property
    def pair(self) -> str:
        """The model, its formats, the GPU and the layout, whatever names they were given by."""
        model = f"{self.model.family} of {self.model.layers} layers by {self.model.hidden}"
        formats = f"{self.expert_format.name} weights" + " and FP8 KV" * self.fp8_kv
        return f"{model}, with {formats}, on {self.gpu.name} at TP {self.tp}, PP {self.pp} and EP {self.ep}"

    @property
    def engine_profile(self) -> EngineProfile:
        return engine_profile(self.settings)

    @cached_property
    def engine_settings(self) -> EngineDefaults:
        """The user's values, or else those of the vLLM release."""
        return self.engine_profile.defaults(self.settings).overridden_by(self.settings)

    def graph_sizes(self, budget: int, seqs: int) -> list[int]:
        return [] if self.settings.enforce_eager else self.engine_profile.graph_sizes(budget, seqs, self.gpu.is_sm100)

    @property
    def lockstep(self) -> int:
        """How many replicas share one set of experts."""
        return max(1, self.ep // self.tp)

    @property
    def stage_layers(self) -> list[int]:
        """As in vLLM, spare layers go to the stages just before the last, which has the LM head."""
        each, spare = divmod(self.model.layers, self.pp)
        return [each + (self.pp - 1 - spare <= stage < self.pp - 1) for stage in range(self.pp)]

    @property
    def heads(self) -> int:
        return self.model.heads // self.tp

    @property
    def kv_heads(self) -> int:
        """A KV head is never split: with fewer heads than GPUs, each is copied."""
        return 1 if self.model.latent else max(1, self.model.kv_heads // self.tp)

    @property
    def layer_kv_bytes(self) -> int:
        """Of one token in one layer."""
        latent = self.model.latent
        values = latent.kv_rank + latent.rope_dim if latent else 2 * self.kv_heads * self.model.head_dim
        return values * (1 if self.fp8_kv else ACTIVATION_BYTES)

    @property
    def kv_bytes_per_token(self) -> int:
        """On the fullest pipeline stage, for a token that is still within every window."""
        return self.layer_kv_bytes * max(self.stage_layers)

    def request_kv_bytes(self, tokens: int) -> int:
        """Over all layers and GPUs, with each KV head counted once."""
        model, windowed = self.model, self.window_layers
        layer_tokens = (model.layers - windowed) * tokens + windowed * min(tokens, model.window)
        return layer_tokens * self.layer_kv_bytes * (1 if model.latent else model.kv_heads // self.kv_heads)

    @property
    def window_layers(self) -> int:
        """A window that no request can outgrow is no window."""
        longest = self.settings.max_model_len or self.model.max_len
        return 0 if longest and longest <= self.model.window else self.model.window_layers

    @property
    def _group_layers(self) -> int:
        return min(count for count in (self.window_layers, self.model.layers - self.window_layers) if count)

    @property
    def kv_groups(self) -> KVGroups:
        """As in vLLM, a group has as many layers as the rarer kind, and a kind's last group is padded."""
        full, windowed = self.model.layers - self.window_layers, self.window_layers
        size = self._group_layers
        return KVGroups(-(-full // size), -(-windowed // size), self.model.window if windowed else 0)

    @property
    def block_bytes(self) -> float:
        """With the proposer's KV, which shares the model's blocks."""
        token_bytes = self.kv_bytes_per_token * (1 + self.proposer.layer_share(self.model))
        return token_bytes * self.engine_settings.block_size * self._group_layers / self.model.layers

    @cached_property
    def matrices(self) -> list[LinearShape]:
        """All linear layers but the routed experts and the LM head."""
        return self.matrices_of(range(self.model.layers))

    def matrices_of(self, layers: range) -> list[LinearShape]:
        """Returns the `matrices` of some layers. Modules are fused only where they have one format."""
        counts = Counter[tuple[float, float, Scheme]]()
        layer_kinds = Counter(tuple(self.precision.layers[layer].items()) for layer in layers)
        for projection in projections(self.model, self.tp):
            for schemes, count in layer_kinds.items():
                fused_outputs: dict[Scheme, float] = {}
                for role, scheme in schemes:
                    if role in projection.outputs:
                        fused_outputs[scheme] = fused_outputs.get(scheme, 0) + projection.outputs[role]
                for scheme, outputs in fused_outputs.items():
                    counts[outputs, projection.inputs, scheme] += count
        matrices = [
            LinearShape(outputs, inputs, count, format_on(scheme, self.gpu))
            for (outputs, inputs, scheme), count in counts.items()
        ]
        if (experts := self.model.experts) and (routers := len(experts.layer_ids.intersection(layers))):
            matrices.append(LinearShape(experts.count, self.model.hidden, routers, weight_format("none", self.gpu)))
        return matrices

    @cached_property
    def expert_formats(self) -> Counter[Format]:
        """How many layers have their routed experts in each format."""
        return self.expert_formats_of(range(self.model.layers))

    def expert_formats_of(self, layers: range) -> Counter[Format]:
        schemes = (self.precision.layers[layer].get("experts") for layer in layers)
        return Counter(format_on(scheme, self.gpu) for scheme in schemes if scheme)

    @property
    def mlps(self) -> list[tuple[float, int]]:
        """The width and number of the MLPs that every token passes through: dense ones, and shared experts."""
        model, experts = self.model, self.model.experts
        mlps = [(model.intermediate / self.tp, model.layers - (experts.layers if experts else 0))]
        if experts:
            mlps.append((experts.shared_intermediate / self.tp, experts.layers))
        return [(width, count) for width, count in mlps if width and count]

    @property
    def head(self) -> LinearShape:
        return LinearShape(self.model.vocab / self.tp, self.model.hidden, 1, format_on(self.precision.head, self.gpu))

    @property
    def expert_parameters(self) -> float:
        """Of one routed expert. Those GPUs of a replica that do not share out experts split each one."""
        experts = self.model.experts
        return 3 * self.model.hidden * experts.intermediate / max(1, self.tp // self.ep) if experts else 0


def _has_fp8_kv(settings: Settings, model: ModelSpec, precision: Precision) -> bool:
    declared = model.quantization
    if settings.kv_cache_dtype == "auto":
        with blaming_model(model.name):
            return declares_fp8_kv(declared)
    has_kv_scales = quant_method(declared) in ("fp8", "modelopt") or declared.get("kv_cache_scheme")
    if settings.kv_cache_dtype == "fp8_e5m2" and has_kv_scales and precision.is_declared:
        raise InputError(f"--kv-cache-dtype fp8_e5m2: vLLM refuses it for a checkpoint such as {model.name}. Use fp8.")
    return settings.kv_cache_dtype.startswith("fp8")


def _check_tensor_parallel_size(model: ModelSpec, precision: Precision, tp: int, ep: int) -> None:
    """Raises `InputError`, with the sizes that work, if the weights cannot be split over `tp` GPUs."""

    def problem_at(size: int) -> str | None:
        expert_parts = max(1, size // ep)
        return dense_split_problem(model, precision, size) or expert_split_problem(model, precision, expert_parts)

    if problem := problem_at(tp):
        sizes = [size for size in range(1, _MAX_TENSOR_PARALLEL_SIZE + 1) if not problem_at(size)]
        message = f"--tensor-parallel-size {tp} {problem}. These sizes work: {sizes}."
        if not dense_split_problem(model, precision, tp):
            message += " Or keep the experts whole with expert parallelism (--enable-expert-parallel)."
        raise InputError(message)


def needs_bfloat16(model: ModelSpec) -> bool:
    """Says whether vLLM refuses to run the model in float16."""
    return model.family in _BFLOAT16_FAMILIES or quant_method(model.quantization) == "mxfp4"


def _expert_parallel_size(settings: Settings, model: ModelSpec) -> int:
    tp, everyone = settings.tensor_parallel_size, settings.tensor_parallel_size * settings.replicas
    ep = settings.expert_parallel_size or (everyone if settings.enable_expert_parallel else 1)
    if settings.enable_expert_parallel is False and ep > 1:
        raise InputError("--expert-parallel-size conflicts with --no-enable-expert-parallel. Leave one out.")
    if model.experts is None:
        if ep > 1 or settings.enable_expert_parallel:
            raise InputError(f"--enable-expert-parallel needs a model with experts, and {model.name} has none.")
        return 1
    count = model.experts.count
    sizes = [n for n in range(1, min(everyone, count) + 1) if everyone % n == 0 and 0 in (tp % n, n % tp)]
    if ep not in sizes:
        raise InputError(f"{count} experts cannot be shared out over {ep} GPUs. --expert-parallel-size can be {sizes}.")
    return ep
