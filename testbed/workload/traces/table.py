"""Makes requests of a grid with a row for each: Azure, Mooncake, Bailian, BurstGPT, or anyone's own table."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np

from testbed.config.units import NS_PER_S
from testbed.workload.trace import Trace
from testbed.workload.traces.cells.numbers import is_number, labels, token_counts
from testbed.workload.traces.cells.token_counter import TokenCounter
from testbed.workload.traces.chats import prompt_lengths
from testbed.workload.traces.context import ReadContext, counted
from testbed.workload.traces.formats import BURSTGPT, MOONCAKE, recognise
from testbed.workload.traces.rows.attributes import with_terms
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.rows.hash_ids import read_prefixes
from testbed.workload.traces.rows.outcomes import served_rows
from testbed.workload.traces.rows.roles import TEXT_ROLES
from testbed.workload.traces.rows.sessions import schedule, session_names, session_numbers
from testbed.workload.traces.rows.usage import whole_lengths
from testbed.workload.traces.sources.base import TableSource, is_blank
from testbed.workload.workload import Column, Workload


def read_table(reading: ReadContext, grid: TableSource, columns: Columns) -> Trace:
    """Raises `InputError` and `CellError`."""
    served = served_rows(reading, columns)
    inputs, outputs = _lengths_of_served(reading, columns, served)
    known = recognise(reading, grid, columns, inputs)
    failed = " BurstGPT records failed requests so." if known.name == BURSTGPT.name else ""
    has_tokens = (inputs > 0) & (outputs > 0)
    usable = usable_rows(reading, has_tokens[served], f"with no input or no output tokens.{failed}")
    if not served.all():
        usable = np.flatnonzero(has_tokens).tolist()
    sessions = session_names(columns)
    rows, arrival_ns, pause_ns = schedule(reading, columns, usable, sessions, known)
    if "time" not in columns:
        _warn_of_unmapped_times(reading, grid, columns)
    elif known.name != MOONCAKE.name:
        _warn_of_ties(reading, arrival_ns if pause_ns is None else arrival_ns[pause_ns < 0])
    columns = columns.only(rows)
    kept = np.array(rows)
    inputs, outputs = inputs[kept], outputs[kept]
    prefixes = None
    if "hash_ids" in columns:
        salts = labels(columns["cache_salt"]) if "cache_salt" in columns else None
        block_size = known.tokens_per_id or reading.default_block_size
        prefixes = read_prefixes(reading, columns["hash_ids"], inputs, block_size, salts)
    session = session_numbers(sessions, rows) if sessions else None
    workload = Workload(arrival_ns, inputs, outputs, prefixes=prefixes, session=session, pause_ns=pause_ns)
    return Trace(with_terms(reading, workload, columns), known.name, timed="time" in columns)


def usable_rows(reading: ReadContext, usable: np.ndarray, why_not: str) -> Sequence[int]:
    """Counts the others in a warning. Raises `InputError` if none is left."""
    if not usable.any():
        raise reading.error(f"it holds no requests{' with both input and output tokens' if len(usable) else ''}")
    if usable.all():
        return range(len(usable))
    reading.warnings.append(f"Left out {int((~usable).sum()):,} of the trace's {len(usable):,} requests, {why_not}")
    return np.flatnonzero(usable).tolist()


def _lengths_of_served(reading: ReadContext, columns: Columns, served: np.ndarray) -> tuple[Column, Column]:
    """Every row's input and output. A failed row's are 0, since its cells may be blank."""
    counter = TokenCounter(reading)
    filled = columns if served.all() else columns.only(np.flatnonzero(served).tolist())
    if "input" not in filled and "messages" in filled:
        prompts = prompt_lengths(filled, counter)
    else:
        prompts = _lengths(reading, filled, "input", counter)
    answers = _lengths(reading, filled, "output", counter)
    inputs, outputs = np.zeros((2, len(served)), dtype=np.int64)
    inputs[served], outputs[served] = whole_lengths(reading, filled, prompts, answers)
    return inputs, outputs


def _lengths(reading: ReadContext, columns: Columns, role: str, counter: TokenCounter) -> Column:
    if role in columns:
        return token_counts(columns[role], columns.delimiter)
    cells = columns[TEXT_ROLES[role]]
    if TEXT_ROLES[role] not in map(str.lower, reading.settings.trace_columns or {}):
        # A column called `prompt` or `output` may hold either the text or its length.
        first = [value for value in cells.values[:100] if not is_blank(value)]
        if 2 * sum(map(is_number, first)) >= len(first):
            return token_counts(cells, columns.delimiter)
    for index, value in enumerate(cells.values):
        if isinstance(value, list | dict):
            raise cells.error(index, f"It must be text. Or name a column of counts with --trace-columns {role}=NAME")
    lengths = counter.count(list(map(str, cells.filled("").values)))
    if role == "input" and "system" in columns:
        lengths += counter.count(list(map(str, columns["system"].filled("").values)))
    return lengths


def _warn_of_ties(reading: ReadContext, arrival_ns: Column) -> None:
    if not (arrival_ns % NS_PER_S).any() and (ties := int((np.diff(arrival_ns) == 0).sum())):
        reading.warnings.append(
            f"The trace's times are whole seconds, with {counted(ties, 'request')} in the same second as the one "
            "before. Those arrive together, in the file's order."
        )


def _warn_of_unmapped_times(reading: ReadContext, grid: TableSource, columns: Columns) -> None:
    if "time" in map(str.lower, reading.settings.trace_columns or {}):
        return
    used = {cells.name for role in columns.by_role for cells in columns.each(role)}
    dated, numbered = [], []
    for index, name in enumerate(grid.names):
        if name in used or not name or re.search(r"(?i)token|(\b|_)(id|index)$", name):
            continue
        first = next((value for value in grid.sample(index) if not is_blank(value)), None)
        if isinstance(first, datetime | timedelta) or (isinstance(first, str) and re.search(r"\d:\d\d", first[:40])):
            dated.append(name[:40])
        elif is_number(first):
            numbered.append(name[:40])
    if names := (dated + numbered)[:5]:
        reading.warnings.append(
            f"No column is recognised as the time, so the trace gives only lengths. If it is {' or '.join(names)}, "
            f"say so, as in --trace-columns 'time={names[0]}'."
        )
