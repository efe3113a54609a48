"""Reads a GPU from a node's label, and an engine's release from an image's tag."""

import re

from testbed.config.engines.deploy_rule import deploy_rule
from testbed.config.engines.registry import load_profile
from testbed.errors import InputError
from testbed.interop.importers.deployments.processes import Process

# The first pattern that matches a label counts. None stands for a variant that differs from the GPU after it.
_GPU_PATTERNS = {
    r"\bmig\b|shared|h[12]00 nvl|a100.*pcie|rtx.*max q": None,
    r"gb300|a4x max": "gb300",
    r"gb200|a4x": "gb200",
    r"\bb300": "b300",
    r"\bb200|\ba4 high": "b200",
    r"\bh200|\bp5en?\b|\ba3 ultra": "h200",
    r"\bh100.*pcie": "h100_pcie",
    r"\bh100|\bp5\b|\ba3 (high|mega|edge)|\bnd\w* h100": "h100",
    r"\ba100.*40 ?g|tesla a100$|\bp4d\b|\ba2 (high|mega)": "a100_40gb",
    r"\ba100|\bp4de\b|\ba2 ultra": "a100",
    r"\bl40s\b|\bg6e\b": "l40s",
    r"\bl20\b": "l20",
    r"\bl4\b|\bg6\b|\bg2 standard": "l4",
    r"\ba10g\b|\bg5\b": "a10g",
    r"rtx ?pro ?6000.*workstation": "rtx_pro_6000_workstation",
    r"rtx ?pro ?6000": "rtx_pro_6000",
    r"rtx ?4090": "rtx_4090",
    r"rtx ?5090": "rtx_5090",
    r"mi300x": "mi300x",
    r"mi325x": "mi325x",
    r"mi355x": "mi355x",
}
# The images whose tags are releases of their engine, each with what goes before such a tag.
_TAGGED_BY_RELEASE = {
    r"/(vllm(-openai|-cpu)?[\w-]*|sglang|tensorrt-llm/release)$": "",
    r"/(tensorrt|trt)llm-runtime$": "dynamo-",
}


def gpu_of(process: Process) -> str | None:
    """Returns the GPU that a process's node labels choose, or None if it has none. Raises `InputError`."""
    gpus = {gpu_named(label) for label in process.gpu_labels}
    labels = " or ".join(process.gpu_labels)
    if None in gpus:
        raise InputError(
            f"{process.place} runs on {labels}, which is no GPU that `testbed catalog` lists. Give --gpu, with a "
            "name from there or a YAML file that describes it."
        )
    if len(gpus) > 1:
        raise InputError(f"{process.place} may run on {labels}. Say which with --gpu.")
    return next(iter(gpus), None)


def gpu_named(label: str) -> str | None:
    """Returns the catalog's GPU for a node's label or a driver's name, or None."""
    text = re.sub(r"[^a-z0-9]+", " ", label.lower())
    return next((gpu for pattern, gpu in _GPU_PATTERNS.items() if re.search(pattern, text)), None)


def release_of(process: Process) -> str | None:
    """Returns the known release that a server's image is tagged with, or None."""
    repository, _, tag = (process.image or "").partition("@sha")[0].rpartition(":")
    if repository.endswith(f"/{deploy_rule(process.program).dynamo_runtime}"):
        held = deploy_rule(process.program).release_in_dynamo.get(tag.removeprefix("v"))
        if held:
            return held
    for pattern, prefix in _TAGGED_BY_RELEASE.items():
        # Dynamo's other images hold some release of the engine that their tag does not tell.
        if re.search(pattern, f"/{repository}") and (prefix or not repository.endswith("-runtime")):
            try:
                return load_profile(process.program).parse_release(prefix + tag)
            except ValueError:
                return None
    return None
