"""Reads what a row asks besides its tokens: its tenant, priority, adapter and limit on the answer."""

import unicodedata
from dataclasses import replace

import numpy as np

from testbed.workload.traces.cells.numbers import labels, whole_numbers
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.sources.base import Cells, shown
from testbed.workload.workload import Column, Workload

_UNNAMED_TENANT = "default"
_MAX_PRIORITY = 1 << 31


def with_terms(reading: ReadContext, workload: Workload, columns: Columns) -> Workload:
    """Adds those that the trace has. `columns` has a row for each request. Raises `CellError`."""
    if "tenant" in columns:
        tenant, tenant_names = tenants(_one_spelling(reading, columns["tenant"]))
        workload = replace(workload, tenant=tenant, tenant_names=tenant_names)
    if "priority" in columns:
        advice = "It must be a whole number. To do without priorities, add --trace-columns priority=none"
        priority = whole_numbers(
            columns["priority"].filled(0), columns.delimiter, -_MAX_PRIORITY, _MAX_PRIORITY, advice
        )
        workload = replace(workload, priority=priority)
    if "adapter" in columns:
        adapter, adapter_names = adapters(labels(columns["adapter"]))
        workload = replace(workload, adapter=adapter, adapter_names=adapter_names)
    if (limits := columns.optional_counts("max_tokens")).any():
        workload = replace(workload, max_tokens=np.maximum(limits, workload.output_tokens))
    if "model" in columns and len(models := {str(name) for name in columns["model"].values if name}) > 1:
        reading.warnings.append(
            f"{columns['model'].name} names {len(models):,} models, whose requests all go to the one model. "
            "Keep one model's rows to size it alone."
        )
    return workload


def tenants(names: list[str]) -> tuple[Column | None, tuple[str, ...]]:
    """Numbered in order of first arrival."""
    if not any(names):
        return None, ()
    return _numbered([name or _UNNAMED_TENANT for name in names], {})


def adapters(names: list[str]) -> tuple[Column | None, tuple[str, ...]]:
    """Numbers the adapters. The base model, whose name is blank, is 0."""
    return _numbered(names, {"": 0}) if any(names) else (None, ())


def _numbered(names: list[str], indices: dict[str, int]) -> tuple[Column, tuple[str, ...]]:
    column = np.array([indices.setdefault(name, len(indices)) for name in names], dtype=np.int64)
    # JSON can spell half of a surrogate pair, which could be neither printed nor stored.
    return column, tuple(name.encode(errors="backslashreplace").decode() for name in indices)


def _one_spelling(reading: ReadContext, cells: Cells) -> list[str]:
    """Names that differ only in letter case or in how Unicode spells them take the first one's form."""
    names = labels(cells)
    firsts: dict[str, str] = {}
    forms = {name: unicodedata.normalize("NFKC", name) for name in dict.fromkeys(names)}
    spelling = {name: firsts.setdefault(form.casefold(), form) for name, form in forms.items()}
    if other := next((name for name, form in forms.items() if spelling[name] != form), None):
        reading.warnings.append(
            f"Tenants that differ only in letter case, as {shown(spelling[other])} and {shown(other)} do, count as one."
        )
    return [spelling[name] for name in names]
