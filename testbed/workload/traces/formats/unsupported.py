"""Refuses the formats whose nested structure would be lost if they were read as rows."""

from typing import Any

from testbed.workload.trace import Trace
from testbed.workload.traces.trace_file import TraceFile


def matches(file: TraceFile) -> bool:
    return _format_name(file.first_record) is not None


def read(file: TraceFile) -> Trace:
    raise file.context.error(
        f"it is {_format_name(file.first_record)}, a format that is not supported. "
        "Save its requests as a table of arrival_s, input_tokens and output_tokens"
    )


def _format_name(record: dict[str, Any]) -> str | None:
    if _lists_objects(record, "benchmarks"):
        return "a GuideLLM report"
    if _lists_objects(record, "resourceSpans") or _lists_objects(record, "scopeSpans"):
        return "an OpenTelemetry export"
    if _lists_objects(record, "turns"):
        return "an AIPerf multi-turn or DAG file"
    if _lists_objects(record, "requests") and ("hash_id_scope" in record or {"id", "block_size"} <= record.keys()):
        return "a Weka trace"
    return None


def _lists_objects(record: dict[str, Any], field: str) -> bool:
    value = record.get(field)
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)
