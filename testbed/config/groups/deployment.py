"""The model, and the hardware that it runs on."""

import shlex
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from testbed.config.fields import (
    ENGINES,
    MEASURED,
    PRICED,
    SEARCHES,
    SIMULATED,
    Count,
    Flag,
    Group,
    Number,
    Pairs,
    PathText,
    as_list,
    pairs,
    setting,
)

DEFAULT_MODEL = "meta-llama/Llama-3.1-8B"
# The key of a price that holds for any GPU.
ANY_GPU = "any"
# vLLM's VLLM_RESIDUAL_SP_MIN_TOKENS. Below it, two collectives in the place of one cost more than they save.
SEQUENCE_PARALLEL_MIN_TOKENS = 1024
# The commands that can put an engine on simulated GPUs.
_ON_SIMULATED_GPUS = (*PRICED, "serve")
_SIMULATED_GPU_FLAG = Flag("Deployment", _ON_SIMULATED_GPUS, serve_mode="simulated", fixed_by_device_profile=True)


def _prices(value: Any) -> dict[str, Any]:
    """Reads prices by GPU, or one price for any."""
    if isinstance(value, dict) or "=" in str(value) or "{" in str(value):
        return pairs(value)
    return {ANY_GPU: value}


Prices = Annotated[dict[str, Annotated[Number, Field(ge=0, le=1e6)]], BeforeValidator(_prices)]
WeightFormat = Literal["none", "fp8", "fp8_block", "int8", "w4a16", "nvfp4", "mxfp4"]


def _weight_format(value: Any) -> Any:
    """Reads vLLM's names too, so that an advised line runs here."""
    return {"fp8_per_tensor": "fp8", "fp8_per_block": "fp8_block"}.get(str(value), value)


def _words(value: Any) -> list[str]:
    """Reads a list of words, or text as a shell would split it. A comma is part of a word."""
    if isinstance(value, str):
        return shlex.split(value)
    return [str(word) for word in as_list(value)]


Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
Variables = Annotated[dict[str, str | None], BeforeValidator(pairs)]


def _from_file_flag(commands: tuple[str, ...] = SIMULATED, **properties: Any) -> Flag:
    """Returns the flag of a setting that `--deployment` fills in."""
    return Flag(
        "Deployment",
        commands,
        sweepable=False,
        repeatable=True,
        launchable=False,
        splits_curves=False,
        may_hold_secret=True,
        is_from_file=True,
        **properties,
    )


def _parallel_size_flag(alias: str, search: tuple[int, int]) -> Flag:
    return Flag(
        "Deployment",
        ENGINES,
        (alias,),
        search,
        is_parallel_size=True,
        is_layout=True,
        importable=True,
        fixed_by_device_profile=True,
        search_doubles=True,
    )


class DeploymentSettings(Group):
    """The model, its formats, and how it is laid out on devices."""

    deployment: PathText | None = setting(
        None,
        "What runs now: a launch script, a systemd unit, a Dockerfile, vLLM's YAML, a Compose file or Kubernetes "
        "manifests. Flags override it.",
        Flag("Deployment", SIMULATED, metavar="FILE", stored=False, sweepable=False, scope="cluster", launchable=False),
    )
    model: PathText = setting(
        DEFAULT_MODEL,
        "Catalog name, hub id, folder or config.json.",
        Flag("Deployment", (*ENGINES, "workload"), is_path=True, scope="cluster", launchable=False),
    )
    gpu: PathText = setting(
        "h100",
        "The GPU to simulate: one that `testbed catalog` lists, or a YAML file.",
        Flag(
            "Deployment",
            _ON_SIMULATED_GPUS,
            is_path=True,
            serve_mode="simulated",
            fixed_by_device_profile=True,
            splits_curves=False,
        ),
    )
    device: str = setting(
        "auto",
        "cpu, cuda or cuda:N; auto takes a GPU if any.",
        Flag(
            "Deployment", (*MEASURED, "calibrate", "tune", "advise", "serve"), serve_mode="real", describes_backend=True
        ),
    )
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "auto",
        "dummy makes up random weights, and needs only a config.",
        Flag("Deployment", (*MEASURED, "calibrate", "serve"), serve_mode="real"),
    )
    tensor_parallel_size: Count = setting(
        1,
        "GPUs that share each layer.",
        _parallel_size_flag("-tp", search=(1, 8)),
        ge=1,
        le=64,
    )
    pipeline_parallel_size: Count = setting(
        1,
        "Stages that share out the layers.",
        _parallel_size_flag("-pp", search=(1, 4)),
        ge=1,
        le=64,
    )
    replicas: Count = setting(
        1,
        "Engines behind the router.",
        Flag(
            "Deployment",
            (*PRICED, "real", "serve"),
            ("--data-parallel-size", "-dp"),
            is_parallel_size=True,
            launchable=False,
            importable=True,
            set_by_planner=True,
        ),
        ge=1,
        le=4096,
    )
    attn_dp_size: Count | None = setting(
        None,
        "Make every N replicas the data-parallel attention ranks of one engine, which step together and share its "
        "experts. Default: as many as expert parallelism spans.",
        Flag("Deployment", PRICED, is_parallel_size=True, fixed_by_device_profile=True, search_doubles=True),
        ge=1,
        le=4096,
    )
    enable_expert_parallel: bool | None = setting(
        None,
        "Share out whole experts over all GPUs, or those of --attn-dp-size replicas, which then step together.",
        Flag("Deployment", ENGINES, is_layout=True, importable=True, fixed_by_device_profile=True),
    )
    expert_parallel_size: Count | None = setting(
        None,
        "Share out the experts over only this many GPUs.",
        Flag("Deployment", PRICED, ("-ep",), fixed_by_device_profile=True, search_doubles=True),
        ge=1,
        le=4096,
    )
    enable_eplb: bool = setting(
        False,
        "Balance the expert-parallel GPUs' loads, by moving experts between them.",
        _SIMULATED_GPU_FLAG,
    )
    num_redundant_experts: Count = setting(
        0,
        "Copies of the busiest experts in each layer, rounded up so that all GPUs hold equally many.",
        replace(_SIMULATED_GPU_FLAG, needs=("enable_eplb",)),
        ge=0,
        le=4096,
    )
    enable_sequence_parallelism: bool = setting(
        False,
        f"From {SEQUENCE_PARALLEL_MIN_TOKENS:,} tokens a step, give each tensor-parallel GPU a share of the norms.",
        _SIMULATED_GPU_FLAG,
    )
    distributed_executor_backend: Literal["mp", "ray"] = setting(
        "mp",
        "Where an engine's workers run: as processes on this machine, or on the cluster at --ray-address.",
        Flag("Deployment", (*MEASURED, "serve"), serve_mode="real"),
    )
    gpus_per_node: Count | None = setting(
        None,
        "GPUs in one machine. Default: 4 for GB200 and GB300, and otherwise 8.",
        _SIMULATED_GPU_FLAG,
        ge=1,
        le=4096,
    )
    nvlink_domain_gpus: Count | None = setting(
        None,
        "GPUs joined by the fast interconnect. Default: 72 for GB200 and GB300, and otherwise one node.",
        _SIMULATED_GPU_FLAG,
        ge=1,
        le=4096,
    )
    network_gb_s: Number | None = setting(
        None,
        "Each GPU's bandwidth to the network, in GB/s. Default: 100 for B300 and GB300, and otherwise 50.",
        _SIMULATED_GPU_FLAG,
        ge=0.01,
        le=1e5,
    )
    quantization: Annotated[WeightFormat | None, BeforeValidator(_weight_format)] = setting(
        None,
        "Format of the weights; the real engine has int8, fp8 and w4a16. Default: the checkpoint's.",
        Flag("Deployment", ENGINES, ("-q",), is_format=True, importable=True, fixed_by_device_profile=True),
    )
    quantize_activations: bool | None = setting(
        None,
        "Whether products with int8 or fp8 weights take 8-bit activations. Default: a GPU's large products.",
        Flag("Deployment", (*MEASURED, "serve"), serve_mode="real"),
    )
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"] = setting(
        "auto",
        "Format of the KV cache; auto is FP8 if the checkpoint declares that, and otherwise --dtype.",
        Flag("Deployment", ENGINES, is_format=True, importable=True, fixed_by_device_profile=True),
    )
    mamba_ssm_cache_dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto",
        "Type of the matrices in recurrent layers' state; auto is what the model's config declares.",
        Flag("Deployment", (*PRICED, "serve"), serve_mode="simulated", importable=True, fixed_by_device_profile=True),
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto",
        "Type of the weights, activations and KV; auto is the checkpoint's.",
        Flag("Deployment", ENGINES, scope="cluster", importable=True, describes_backend=True),
    )
    speculative_config: Pairs | None = setting(
        None,
        "Speculative decoding, as JSON or as in 'method=ngram num_speculative_tokens=4'. A simulation also needs "
        "acceptance_rate=0.8, or measured=RUN, and has the methods mtp and eagle3 too.",
        Flag("Deployment", (*PRICED, *MEASURED, "serve"), metavar="PAIRS", adds_step_work=True),
    )
    gpu_price: Prices | None = setting(
        None,
        "Dollars for a GPU-hour: one number, or 'h100=2.5 a100=1.4'. Default: those in `testbed catalog`.",
        Flag("Deployment", SIMULATED, metavar="USD"),
    )
    # A secret among them is a reference such as ${API_KEY}, to a name in `engine_env`.
    extra_args: Words = setting((), "The engine's own words that are not modelled, for the export.", _from_file_flag())
    # A value of None stands for a secret, or for one that the file takes from elsewhere.
    engine_env: Variables | None = setting(None, "The engine's variables, for the export.", _from_file_flag())
    container_image: str | None = setting(
        None, "The engine's image, for the export.", replace(_from_file_flag(), repeatable=False)
    )
    deployment_warnings: Words = setting(
        (), "What the simulation leaves out of --deployment.", _from_file_flag(scope="cluster", advised=False)
    )
    running_config: Pairs | None = setting(
        None,
        "The settings that run now. A search measures its gain against them, and may change them.",
        _from_file_flag(SEARCHES, scope="cluster", advised=False),
    )

    @property
    def devices_per_replica(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def expert_parallel_gpus(self) -> int:
        """Over how many GPUs whole experts are shared out."""
        if self.expert_parallel_size:
            return self.expert_parallel_size
        if self.enable_expert_parallel:
            return self.tensor_parallel_size * (self.attn_dp_size or self.replicas)
        return 1

    @property
    def ranks_per_engine(self) -> int:
        """How many replicas are the data-parallel attention ranks of one engine."""
        return self.attn_dp_size or max(1, self.expert_parallel_gpus // self.tensor_parallel_size)
