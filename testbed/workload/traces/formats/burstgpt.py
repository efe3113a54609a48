"""The BurstGPT traces."""

from testbed.workload.trace import Trace
from testbed.workload.traces.rows.table_format import TableFormat
from testbed.workload.traces.trace_file import TraceFile


def matches(file: TraceFile) -> bool:
    has_main_names = file.main_names == ("timestamp", "requesttokens", "responsetokens")
    return has_main_names and bool({"logtype", "totaltokens"} & set(file.all_names))


def read(file: TraceFile) -> Trace:
    note = "BurstGPT records failed requests so."
    return file.read_rows(TableFormat("BurstGPT", time_unit="s", zero_tokens_note=note))
