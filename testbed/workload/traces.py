"""Readers for the Azure and Mooncake traces, as published or as a spreadsheet saves them."""

import hashlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from testbed.config.settings import MAX_TOKENS
from testbed.config.tables import Table, read_lines
from testbed.config.units import MAX_NS, NS_PER_MS
from testbed.errors import InputError
from testbed.workload.workload import Prefix, Workload

MOONCAKE_TOKENS_PER_ID = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_EXPECTED = "So it is neither an Azure trace, nor a Mooncake one, which has one JSON object on each line"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Row(NamedTuple):
    time_ns: int
    input_tokens: int
    output_tokens: int
    prefix: Prefix = ()


def read_trace(path: Path) -> Workload:
    """The first request arrives at 0. Rows are put in order of time, and equal times keep the file's order."""
    lines, data = read_lines(path, "--trace")
    is_json = next((line for line in lines if line.strip()), "").lstrip().startswith("{")
    rows = sorted((_mooncake if is_json else _azure)(path, lines), key=lambda row: row.time_ns)
    if not rows:
        raise InputError(f"--trace {path}: it holds no requests.")
    if rows[-1].time_ns - rows[0].time_ns > MAX_NS:
        raise InputError(f"--trace {path}: its times span over a century. Check the earliest and the latest.")
    times, inputs, outputs, prefixes = zip(*rows, strict=True)
    return Workload(
        arrival_ns=np.array([time - times[0] for time in times], dtype=np.int64),
        input_tokens=np.array(inputs, dtype=np.int64),
        output_tokens=np.array(outputs, dtype=np.int64),
        prefixes=list(prefixes) if any(prefixes) else None,
        sha256=hashlib.sha256(data).hexdigest(),
    )


def _azure(path: Path, lines: list[str]) -> Iterator[_Row]:
    table = Table(path, lines, _AZURE_COLUMNS, _EXPECTED)
    for number, cells in table.rows():
        try:
            context, generated = (_tokens(name, cells[name.lower()]) for name in _AZURE_COLUMNS[1:])
            row = _Row(_date_ns(cells["timestamp"]), context, generated)
        except ValueError as error:
            raise table.fault(number, error) from None
        yield row


def _date_ns(stamp: str) -> int:
    try:
        # A bare number could be a date, seconds or milliseconds.
        if ":" not in stamp:
            raise ValueError
        moment = datetime.fromisoformat(stamp)
    except ValueError:
        raise ValueError(f"TIMESTAMP is {stamp[:40]!r}. Write it as in 2023-11-16 18:15:46.68") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def _tokens(name: str, value: Any) -> int:
    digits = str(value)
    for zeros in (".0", ".00", ",0", ",00"):
        digits = digits.removesuffix(zeros)
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20 and 0 < int(digits) <= MAX_TOKENS):
        raise ValueError(f"{name} is {str(value)[:40]!r}. It must be a whole number from 1 to {MAX_TOKENS}")
    return int(digits)


def _mooncake(path: Path, lines: list[str]) -> Iterator[_Row]:
    identities: dict[tuple[int, int | str], int] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = _mooncake_row(json.loads(line), identities)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not valid JSON: {error.msg}. Each line is one object.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
        yield row


def _mooncake_row(record: Any, identities: dict[tuple[int, int | str], int]) -> _Row:
    """The last id covers whatever is left of the prompt, so it is shared only up to the prompt's end."""
    if not isinstance(record, dict):
        raise ValueError("each line must be one JSON object")
    record = {name.strip().lower(): value for name, value in record.items()}
    for name in ("timestamp", "input_length", "output_length"):
        if name not in record:
            raise ValueError(f"{name} is missing")
    stamp, ids = record["timestamp"], record.get("hash_ids") or []
    if type(stamp) not in (int, float) or not abs(stamp) < 1e18:
        raise ValueError(f"timestamp is {str(stamp)[:40]!r}. It must be a number of milliseconds")
    length = _tokens("input_length", record["input_length"])
    most = -(-length // MOONCAKE_TOKENS_PER_ID)
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise ValueError("hash_ids must be a list of ids")
    if len(ids) > most:
        raise ValueError(f"it has {len(ids)} hash_ids, but {length} tokens make {most} of {MOONCAKE_TOKENS_PER_ID}")
    prefix, identity = [], -1
    for position, name in enumerate(ids, 1):
        # An identity must stand for all that came before it too, even in a file whose ids do not.
        identity = identities.setdefault((identity, name), len(identities))
        prefix.append((min(position * MOONCAKE_TOKENS_PER_ID, length), identity))
    return _Row(round(stamp * NS_PER_MS), length, _tokens("output_length", record["output_length"]), prefix)
