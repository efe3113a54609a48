"""Any table with an input and an output column. It reads a file that no other format matches."""

from testbed.workload.trace import Trace
from testbed.workload.traces.rows.table_format import TableFormat
from testbed.workload.traces.trace_file import TraceFile


def read(file: TraceFile) -> Trace:
    return file.read_rows(TableFormat(f"{file.source.kind} table"))
