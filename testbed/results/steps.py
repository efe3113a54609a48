"""The record of one replica's steps. A row stands for one step, or for a stretch of repeated decode steps."""

import numpy as np
from numpy.typing import NDArray

from testbed.policy.plan import Plan

# Step i of a row takes `duration_ns + i * growth_ns`, and starts when the one before it ends. The tokens
# are those of each step, `decode_context` is that of the first, and the last four hold after the last.
COLUMNS = (
    "start_ns",
    "steps",
    "duration_ns",
    "growth_ns",
    "prefill_tokens",
    "decode_tokens",
    "decode_context",
    "running",
    "waiting",
    "used_blocks",
    "total_preemptions",
)


def stretch_ns(steps: int, duration_ns: int, growth_ns: int) -> int:
    return steps * duration_ns + steps * (steps - 1) // 2 * growth_ns


class StepLog:
    def __init__(self) -> None:
        self._rows: list[tuple[int, ...]] = []

    def add(self, plan: Plan, start_ns: int, duration_ns: int) -> None:
        decodes = plan.decodes
        self._rows.append(
            (start_ns, 1, duration_ns, 0, plan.tokens - decodes, decodes, plan.decode_context, *plan.load)
        )

    def add_stretch(
        self,
        start_ns: int,
        steps: int,
        duration_ns: int,
        growth_ns: int,
        decodes: int,
        context: int,
        load: tuple[int, ...],
    ) -> None:
        self._rows.append((start_ns, steps, duration_ns, growth_ns, 0, decodes, context, *load))

    def table(self) -> dict[str, NDArray[np.int64]]:
        columns = np.array(self._rows, dtype=np.int64).reshape(-1, len(COLUMNS)).T
        table = dict(zip(COLUMNS, columns, strict=True))
        return {"first_step": np.cumsum(table["steps"]) - table["steps"], **table}


def end_times_ns(table: dict[str, NDArray[np.int64]], first_step: int, last_step: int) -> NDArray[np.int64]:
    """When each step of one replica's table ended, from `first_step` to `last_step` inclusive."""
    low, high = np.searchsorted(table["first_step"], [first_step, last_step], "right")
    rows = np.repeat(np.arange(low - 1, high), table["steps"][low - 1 : high])
    offset = table["first_step"][low - 1]
    rows = rows[first_step - offset : last_step - offset + 1]
    done = np.arange(first_step + 1, last_step + 2) - table["first_step"][rows]
    growth = done * (done - 1) // 2 * table["growth_ns"][rows]
    return table["start_ns"][rows] + done * table["duration_ns"][rows] + growth
