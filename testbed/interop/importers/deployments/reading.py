"""Tells a deployment file's format by its content, and reads it into plain settings."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from testbed.config.fields import key_name
from testbed.errors import InputError
from testbed.interop.importers.deployments.autoscalers import with_autoscalers
from testbed.interop.importers.deployments.compose import compose_processes
from testbed.interop.importers.deployments.documents import file_text, mapping_at, yaml_documents
from testbed.interop.importers.deployments.export_comment import commented_values, with_comment
from testbed.interop.importers.deployments.fleet import fleet_values
from testbed.interop.importers.deployments.kubernetes import Manifests
from testbed.interop.importers.deployments.processes import Process, script_processes
from testbed.interop.importers.deployments.redaction import redacted
from testbed.interop.importers.deployments.service_files import (
    DOCKERFILE_START,
    UNIT_START,
    dockerfile_processes,
    unit_processes,
)
from testbed.interop.importers.deployments.variables import with_references

# The first line of YAML or JSON that is no comment. No command starts so.
_YAML_START = re.compile(r"""\s*(---|%YAML|\{\s*"|\{\{|- +\w+:|["']?[\w./-]+["']? *:(\s|$))""")
_COMMENT_OR_FENCE = re.compile(r"(?m)^[ \t]*(#|```).*$")
_SGLANG_KEYS = {"model_path", "tp_size", "mem_fraction_static", "chunked_prefill_size", "max_running_requests"}
_TRTLLM_KEYS = {"kv_cache_config", "cuda_graph_config", "max_num_tokens", "enable_attention_dp", "scheduler_config"}


def read_deployment(path: Path, given: Mapping[str, Any], warnings: list[str]) -> dict[str, Any]:
    """Returns the settings of the deployment in a file. Raises `InputError`.

    `given` holds the settings that will override it, which the file therefore need not tell.
    """
    text = file_text(path)
    try:
        commented = commented_values(text, warnings)
        values = fleet_values(_processes(text, path), {**commented, **given}, warnings)
        if "kind: HorizontalPodAutoscaler" in text and _YAML_START.match(_COMMENT_OR_FENCE.sub("", text)):
            values = with_autoscalers(values, yaml_documents(text), warnings)
        return with_comment(values, commented)
    except InputError as error:
        reason = redacted(with_references(str(error)), reads_flags=False)
    except RecursionError:
        reason = "it is nested too deeply. Check that it is the right file."
    # Outside the handler, so that no earlier error with the file's text hangs on this one.
    raise InputError(f"--deployment {path}: {reason}")


def _processes(text: str, path: Path) -> list[Process]:
    file = Process(place="", folder=path.parent)
    # A Markdown fence comes along when a command is copied from a page.
    text = re.sub(r"(?m)^```.*$", "", text)
    uncommented = _COMMENT_OR_FENCE.sub("", text)
    if UNIT_START.match(uncommented):
        return list(unit_processes(text, file))
    if DOCKERFILE_START.match(uncommented):
        return dockerfile_processes(text, file)
    if not _YAML_START.match(uncommented):
        return list(script_processes(text, replace(file, is_on_host=True)))
    documents = yaml_documents(text)
    contents = [mapping_at(document) for document in documents]
    if any(content.keys() & {"kind", "modelArtifacts"} for content in contents):
        return list(Manifests(documents, file).processes())
    if len(contents) != 1 or not contents[0]:
        return []
    if "services" in contents[0]:
        return list(compose_processes(contents[0], file))
    keys = set(map(key_name, contents[0]))
    engine = "vllm"
    if keys & _SGLANG_KEYS:
        engine = "sglang"
    elif keys & _TRTLLM_KEYS:
        engine = "trtllm"
    elif "servingEngineSpec" in keys:
        raise InputError("it holds a Helm chart's values. Give the manifests that `helm template` writes from them.")
    return [replace(file, program=engine, words=["--config", path.name], files={path.name: text})]
