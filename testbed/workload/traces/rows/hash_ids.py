"""Turns the ids of a prompt's blocks into prefix identities."""

import re
from typing import Any

import numpy as np

from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import CellError, Cells, is_blank
from testbed.workload.workload import Column, Prefix

_ID = re.compile(r"""[^\s,;|\[\]()"']+""")


def id_counts(cells: Cells) -> Column:
    """How many ids each row has. Raises `CellError`."""
    counts = (
        len(value if isinstance(value, list) else _ids(cells, index, value)) for index, value in enumerate(cells.values)
    )
    return np.fromiter(counts, np.int64, len(cells.values))


def read_prefixes(
    reading: ReadContext, cells: Cells, inputs: Column, block_size: int | None, salts: list[str] | None
) -> list[Prefix] | None:
    """The last id covers whatever is left of the prompt, so it is shared only up to the prompt's end.

    Without a `block_size`, it is told from how many ids the rows have. Rows with different `salts` share nothing.
    Raises `InputError` and `CellError`.
    """
    rows = [_ids(cells, index, value) for index, value in enumerate(cells.values)]
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    if not counts.any():
        return None
    size = block_size or _block_size(reading, cells.name, counts[counts > 0], inputs[counts > 0])
    most = -(-inputs // size)
    if (counts > most).any():
        at = int(np.argmax(counts > most))
        cause = f"it has {counts[at]} {cells.name}, but {inputs[at]} tokens make {most[at]} of {size}"
        mend = "If an id covers fewer tokens in this file, say how many with --trace-block-size"
        raise CellError(cells.rows[at], f"{cause}. {mend}")
    identities: dict[tuple[int, int | str], int] = {}
    prefixes: list[Prefix] = []
    roots = {"": -1}
    for ids, length, salt in zip(rows, inputs.tolist(), salts or [""] * len(rows), strict=True):
        prefix, identity, end = [], roots.setdefault(salt, -1 - len(roots)), 0
        for name in ids:
            # An identity must stand for all that came before it too, even in a file whose ids do not.
            identity = identities.setdefault((identity, name), len(identities))
            end += size
            prefix.append((end, identity))
        if end > length:
            prefix[-1] = length, identity
        prefixes.append(prefix)
    return prefixes


def _ids(cells: Cells, index: int, value: Any) -> list[Any]:
    if isinstance(value, list):
        if set(map(type, value)) <= {int, str}:
            return value
        if all(type(name) is int or (type(name) is float and name.is_integer()) for name in value):
            return value
    elif is_blank(value):
        return []
    elif isinstance(value, str):
        # NumPy shortens a long array when it prints one.
        if "..." in value:
            raise cells.error(index, "It has been shortened with '...'. Write every id")
        return _ID.findall(value)
    raise cells.error(index, "It must be a list of ids")


def _block_size(reading: ReadContext, name: str, counts: Column, inputs: Column) -> int:
    """A file names either only the full blocks, or the last and partial one too."""
    full = range(int((inputs // (counts + 1)).max()) + 1, int((inputs // counts).min()) + 1)
    several = counts > 1
    largest = ((inputs[several] - 1) // (counts[several] - 1)).min(initial=1 << 40)
    begun = range(int((-(-inputs // counts)).max()), int(largest) + 1)
    if len(sizes := {*full[:2], *begun[:2]}) == 1:
        return sizes.pop()
    powers = [1 << bits for bits in range(41) if 1 << bits in full or 1 << bits in begun]
    if len(powers) == 1:
        reading.warnings.append(
            f"Several block sizes fit the counts of {name}. An id is taken to cover {powers[0]} tokens, "
            "the only power of two among them."
        )
        return powers[0]
    raise reading.error(
        f"{'several block sizes fit' if sizes else 'no block size fits'} the counts of {name}. Say how many tokens "
        "an id covers with --trace-block-size, or do without prefixes with --trace-columns hash_ids=none"
    )
