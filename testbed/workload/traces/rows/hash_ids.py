"""Turns the ids of a prompt's blocks into prefix identities."""

import re
from typing import Any

import numpy as np

from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import CellError, Cells, is_blank
from testbed.workload.workload import Column, Prefix

_ID = re.compile(r"""[^\s,;|\[\]()"']+""")
_MAX_BLOCK_BITS = 40


def id_counts(cells: Cells) -> Column:
    """Returns how many ids each row has. Raises `CellError`."""
    counts = []
    for index, value in enumerate(cells.values):
        ids = value if isinstance(value, list) else _parse_ids(cells, index, value)
        counts.append(len(ids))
    return np.array(counts, dtype=np.int64)


def read_prefixes(
    context: ReadContext, cells: Cells, inputs: Column, block_size: int | None, salts: list[str] | None
) -> list[Prefix] | None:
    """Returns each row's prefix, or None if no row has ids. Raises `InputError` and `CellError`.

    Without a `block_size`, it is told from how many ids the rows have. Rows with different `salts` share nothing.
    """
    ids_by_row = [_parse_ids(cells, index, value) for index, value in enumerate(cells.values)]
    counts = np.fromiter(map(len, ids_by_row), np.int64, len(ids_by_row))
    has_ids = counts > 0
    if not has_ids.any():
        return None
    block_size = block_size or _infer_block_size(context, cells.name, counts[has_ids], inputs[has_ids])
    blocks = -(-inputs // block_size)
    if (counts > blocks).any():
        index = int(np.argmax(counts > blocks))
        cause = f"it has {counts[index]} {cells.name}, but {inputs[index]} tokens make {blocks[index]} of {block_size}"
        hint = "If an id covers fewer tokens in this file, say how many with --trace-block-size"
        raise CellError(cells.rows[index], f"{cause}. {hint}")
    return _build_prefixes(ids_by_row, inputs.tolist(), block_size, salts or [""] * len(ids_by_row))


def _build_prefixes(ids_by_row: list[list[Any]], lengths: list[int], block_size: int, salts: list[str]) -> list[Prefix]:
    identities: dict[tuple[int, int | str], int] = {}
    root_by_salt = {"": -1}
    prefixes: list[Prefix] = []
    for ids, length, salt in zip(ids_by_row, lengths, salts, strict=True):
        prefix = []
        identity = root_by_salt.setdefault(salt, -1 - len(root_by_salt))
        end = 0
        for block_id in ids:
            # An identity must stand for all that came before it too, even in a file whose ids do not.
            identity = identities.setdefault((identity, block_id), len(identities))
            end += block_size
            prefix.append((end, identity))
        # The last id covers whatever is left of the prompt, so it is shared only up to the prompt's end.
        if end > length:
            prefix[-1] = (length, identity)
        prefixes.append(prefix)
    return prefixes


def _parse_ids(cells: Cells, index: int, value: Any) -> list[Any]:
    if isinstance(value, list):
        if set(map(type, value)) <= {int, str} or all(map(_is_whole_number, value)):
            return value
    elif is_blank(value):
        return []
    elif isinstance(value, str):
        # NumPy shortens a long array when it prints one.
        if "..." in value:
            raise cells.error(index, "It has been shortened with '...'. Write every id")
        return _ID.findall(value)
    raise cells.error(index, "It must be a list of ids")


def _is_whole_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _infer_block_size(context: ReadContext, column_name: str, counts: Column, inputs: Column) -> int:
    """Returns the block size that fits every row. A file names either only the full blocks, or the partial one too."""
    if_full_only = _sizes_for_full_blocks(counts, inputs)
    if_partial_too = _sizes_with_partial_block(counts, inputs)
    # Two of each are enough to tell none, one and several apart.
    sizes = {*if_full_only[:2], *if_partial_too[:2]}
    if len(sizes) == 1:
        return sizes.pop()
    powers_of_two = [1 << bits for bits in range(_MAX_BLOCK_BITS + 1)]
    fitting = [size for size in powers_of_two if size in if_full_only or size in if_partial_too]
    if len(fitting) == 1:
        context.warnings.append(
            f"Several block sizes fit the counts of {column_name}. An id is taken to cover {fitting[0]} tokens, "
            "the only power of two among them."
        )
        return fitting[0]
    problem = "several block sizes fit" if sizes else "no block size fits"
    raise context.error(
        f"{problem} the counts of {column_name}. Say how many tokens an id covers with --trace-block-size, "
        "or do without prefixes with --trace-columns hash_ids=none"
    )


def _sizes_for_full_blocks(counts: Column, inputs: Column) -> range:
    """Returns the sizes for which every count is `floor(input / size)`."""
    smallest = int((inputs // (counts + 1)).max()) + 1
    largest = int((inputs // counts).min())
    return range(smallest, largest + 1)


def _sizes_with_partial_block(counts: Column, inputs: Column) -> range:
    """Returns the sizes for which every count is `ceil(input / size)`."""
    smallest = int((-(-inputs // counts)).max())
    has_several = counts > 1
    upper_bounds = (inputs[has_several] - 1) // (counts[has_several] - 1)
    largest = int(upper_bounds.min(initial=1 << _MAX_BLOCK_BITS))
    return range(smallest, largest + 1)
