"""Azure's LLM inference traces, whose times are dates."""

from testbed.workload.trace import Trace
from testbed.workload.traces.rows.table_format import TableFormat
from testbed.workload.traces.trace_file import TraceFile


def matches(file: TraceFile) -> bool:
    return file.main_names == ("timestamp", "contexttokens", "generatedtokens")


def read(file: TraceFile) -> Trace:
    return file.read_rows(TableFormat("Azure"))
