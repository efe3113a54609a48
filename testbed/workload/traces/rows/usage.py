"""Completes the counts of an API's usage record, some of which leave out cached or reasoning tokens."""

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.config.tables import plain_name
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.sources.base import CellError
from testbed.workload.workload import Column

_CACHE_ROLES = ("cache_read", "cache_write")


def whole_lengths(reading: ReadContext, columns: Columns, inputs: Column, outputs: Column) -> tuple[Column, Column]:
    """Returns the lengths of the whole prompts and answers. Raises `CellError`.

    Anthropic and Bedrock count cached tokens apart from the input, and Gemini reasoning apart from the output.
    OpenAI includes both. A column of totals settles which it is; otherwise the sizes or the names do.
    """
    # Gemini counts the results of its own tools apart from the prompt, though the model reads them too.
    inputs = inputs + columns.optional_counts("tool_input")
    cached = sum((columns.optional_counts(role) for role in _CACHE_ROLES), np.zeros_like(inputs))
    reasoning = columns.optional_counts("reasoning")
    uncounted = columns.optional_counts("total") - inputs - outputs
    if "input" in columns and cached.any():
        if _shown_by_totals(uncounted, cached, reasoning) or _cache_is_apart(
            reading, columns, inputs, cached, uncounted
        ):
            inputs = inputs + cached
        _warn_of_unknown_prefixes(reading, columns, inputs)
    if "output" in columns and reasoning.any():
        if _shown_by_totals(uncounted, reasoning, cached) or _reasoning_is_apart(reading, columns, outputs, uncounted):
            outputs = outputs + reasoning
    elif reasoning.any():
        # The text of an answer never holds its reasoning.
        outputs = outputs + reasoning
    if (longest := np.maximum(inputs, outputs)).max(initial=0) > MAX_TOKENS:
        row = next(iter(columns.by_role.values()))[0].rows[int(longest.argmax())]
        raise CellError(row, f"its counts add up to over {MAX_TOKENS:,} tokens. Correct them")
    return inputs, outputs


def _shown_by_totals(uncounted: Column, part: Column, other_part: Column) -> bool:
    """Whether every total that has this part is larger than input and output by it."""
    fits = (uncounted == part) | (uncounted == part + other_part)
    return bool(fits[part > 0].all())


def _cache_is_apart(reading: ReadContext, columns: Columns, inputs: Column, cached: Column, uncounted: Column) -> bool:
    input_name = plain_name(columns["input"].name)
    if (cached > inputs).any() or "uncached" in input_name:
        return True
    is_in_totals = not uncounted[cached > 0].any()
    names = [columns[role].name for role in _CACHE_ROLES if role in columns]
    # OpenAI's and OpenTelemetry's names. Gateways copy Anthropic's beside a `prompt_tokens` that includes them.
    if is_in_totals or "prompt" in input_name or "genai" in input_name or "cached" in plain_name("".join(names)):
        return False
    if any("input" in plain_name(name) and "details" not in plain_name(name) for name in names):
        return True
    _warn_of_doubt(reading, columns["input"].name, " and ".join(names))
    return False


def _reasoning_is_apart(reading: ReadContext, columns: Columns, outputs: Column, uncounted: Column) -> bool:
    reasoning = columns.optional_counts("reasoning")
    name = columns["reasoning"].name
    if (reasoning > outputs).any() or "thought" in plain_name(name):
        return True
    if "details" not in plain_name(name) and (uncounted[reasoning > 0] < 0).any():
        _warn_of_doubt(reading, columns["output"].name, name)
    return False


def _warn_of_doubt(reading: ReadContext, whole: str, part: str) -> None:
    reading.warnings.append(f"{whole} is taken to include {part}. If it does not, add a column total_tokens.")


def _warn_of_unknown_prefixes(reading: ReadContext, columns: Columns, inputs: Column) -> None:
    if "hash_ids" not in columns and (hits := int(columns.optional_counts("cache_read").sum())):
        reading.warnings.append(
            f"By {columns['cache_read'].name}, {hits / inputs.sum():.0%} of the prompts' tokens came from a cache. "
            "The trace does not say which prompts share them, so all are computed. A column hash_ids would say."
        )
