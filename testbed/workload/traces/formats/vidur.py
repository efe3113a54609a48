"""The traces of the Vidur simulator."""

from testbed.workload.trace import Trace
from testbed.workload.traces.rows.table_format import TableFormat
from testbed.workload.traces.trace_file import TraceFile


def matches(file: TraceFile) -> bool:
    return file.main_names == ("arrivedat", "numprefilltokens", "numdecodetokens")


def read(file: TraceFile) -> Trace:
    return file.read_rows(TableFormat("Vidur", time_unit="s"))
