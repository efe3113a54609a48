"""Recognises the published formats, which fix the unit of time and the size of a block."""

from typing import Any, NamedTuple

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.config.tables import plain_name
from testbed.workload.traces.cells.numbers import is_number, labels, whole_numbers
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.rows.hash_ids import id_counts
from testbed.workload.traces.rows.roles import UNIT_OF
from testbed.workload.traces.sources.base import CellError, Cells, TableSource, is_blank, shown
from testbed.workload.workload import Column


class Format(NamedTuple):
    name: str
    time_unit: str | None = None
    tokens_per_id: int | None = None


AZURE = Format("Azure")
BAILIAN = Format("Bailian", "s", 16)
BURSTGPT = Format("BurstGPT", "s")
MOONCAKE = Format("Mooncake", "ms", 512)
VIDUR = Format("Vidur", "s")
_MOONCAKE_FIELDS = {"timestamp", "inputlength", "outputlength"}
_AIPERF_FIELDS = _MOONCAKE_FIELDS | {"sessionid", "delay", "hashids", "type", "extra"}


def refuse_unsupported(reading: ReadContext, record: dict[str, Any]) -> None:
    """Raises `InputError` for a format whose nested structure would be lost if it were read as rows."""
    if _has_objects(record, "benchmarks"):
        name = "a GuideLLM report"
    elif _has_objects(record, "resourceSpans") or _has_objects(record, "scopeSpans"):
        name = "an OpenTelemetry export"
    elif _has_objects(record, "turns"):
        name = "an AIPerf multi-turn or DAG file"
    elif _has_objects(record, "requests") and ("hash_id_scope" in record or {"id", "block_size"} <= record.keys()):
        name = "a Weka trace"
    else:
        return
    raise reading.error(
        f"it is {name}, a format that is not supported. "
        "Save its requests as a table of arrival_s, input_tokens and output_tokens"
    )


def _has_objects(record: dict[str, Any], field: str) -> bool:
    value = record.get(field)
    return isinstance(value, list) and any(isinstance(item, dict) for item in value[:1])


def recognise(reading: ReadContext, grid: TableSource, columns: Columns, inputs: Column) -> Format:
    """Returns the table's format, overridden by any unit or block size that is stated. Raises `CellError`."""
    stated_unit = _stated_unit(columns)
    stated_size = _stated_block_size(reading, columns)
    names = set(map(plain_name, grid.names))
    main = tuple(plain_name(columns[role].name) if role in columns else "" for role in ("time", "input", "output"))
    known = Format(f"{grid.kind} table")
    if main == ("timestamp", "contexttokens", "generatedtokens"):
        known = AZURE
    elif main == ("arrivedat", "numprefilltokens", "numdecodetokens"):
        known = VIDUR
    elif main == ("timestamp", "requesttokens", "responsetokens") and names & {"logtype", "totaltokens"}:
        known = BURSTGPT
    elif main[0] in ("timestamp", "") and main[1:] == ("inputlength", "outputlength"):
        if {"chatid", "parentchatid"} <= names:
            known = BAILIAN
        elif stated_size in (None, MOONCAKE.tokens_per_id) and _is_mooncake(reading, grid, columns, inputs):
            known = MOONCAKE
    return Format(known.name, stated_unit or known.time_unit, stated_size or known.tokens_per_id)


def _is_mooncake(reading: ReadContext, grid: TableSource, columns: Columns, inputs: Column) -> bool:
    """Other traces have Mooncake's names with times in seconds, so the names alone are not enough."""
    names = [plain_name(name) for name in grid.names]
    is_aiperf = grid.kind.startswith("JSON") and "delay" in names and set(names) <= _AIPERF_FIELDS
    if "time" not in columns and not is_aiperf:
        return False
    if "hashids" in names:
        index = names.index("hashids")
        ids = columns["hash_ids"] if "hash_ids" in columns else Cells.whole("hash_ids", grid.columns([index])[0])
        counts = np.where(inputs > 0, id_counts(ids), 0)
        if counts.any():
            return _ids_fit_mooncake(reading, columns, counts, inputs)
    if is_aiperf:
        return True
    is_bare = grid.kind.startswith("JSON") and set(names) - {"hashids"} == _MOONCAKE_FIELDS
    if is_bare and not reading.settings.trace_time_unit and any(map(_is_fractional, columns["time"].values)):
        reading.warnings.append(
            f"{columns['time'].name} is read in ms, as in Mooncake's traces, but theirs have no fractions. "
            "If it is in seconds, add --trace-time-unit s."
        )
    return is_bare


def _is_fractional(value: Any) -> bool:
    return isinstance(value, float) and value % 1 > 0


def _ids_fit_mooncake(reading: ReadContext, columns: Columns, counts: Column, inputs: Column) -> bool:
    """Raises `CellError` if they do not, and the file's times then have no unit."""
    size = MOONCAKE.tokens_per_id or 1
    blocks = -(-inputs // size)
    if (counts <= blocks).all():
        return True
    has_unit = reading.settings.trace_time_unit or "time_unit" in columns
    if "time" in columns and is_number(columns["time"].values[0]) and not has_unit:
        row = int(np.argmax(counts > blocks))
        raise CellError(
            row,
            f"it has {counts[row]} hash_ids, but {inputs[row]} tokens make {blocks[row]} of Mooncake's {size}. "
            "If this is another format, give the unit of its times with --trace-time-unit s, ms, us or ns",
        )
    return False


def _stated_unit(columns: Columns) -> str | None:
    if not (cells := _constant(columns, "time_unit")):
        return None
    if unit := UNIT_OF.get(str(cells.values[0]).strip().lower()):
        return unit
    raise cells.error(0, "It must be s, ms, us or ns")


def _stated_block_size(reading: ReadContext, columns: Columns) -> int | None:
    if "hash_ids" not in columns:
        return None
    if given := reading.use("trace_block_size"):
        return int(given)
    if not (cells := _constant(columns, "block_size")):
        return None
    return int(whole_numbers(cells, columns.delimiter, 1, MAX_TOKENS, "It must be a whole number of tokens")[0])


def _constant(columns: Columns, role: str) -> Cells | None:
    """The first filled cell of a column that describes the whole file. Raises `CellError` if another differs."""
    if role not in columns:
        return None
    cells = columns[role]
    cells = cells.only([index for index, value in enumerate(cells.values) if not is_blank(value)])
    texts = labels(cells)
    for index, text in enumerate(texts):
        if text != texts[0]:
            raise cells.error(index, f"It is {shown(cells.values[0])} above, and must be the same in every row")
    return cells.only([0]) if texts else None
