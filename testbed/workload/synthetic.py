"""What synthetic requests ask: lengths, system prompts and conversations, tenant by tenant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from testbed.config.distributions import DistributionSpec, parse_lengths, parse_pauses
from testbed.config.groups.load import DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN, MAX_REQUESTS
from testbed.config.settings import CONTENT_SETTINGS, Settings, flag_name
from testbed.errors import InputError
from testbed.workload.draws import Stream, draw, generator, mean_of, pick
from testbed.workload.presets import PRESETS
from testbed.workload.workload import Column, Prefix, Workload

_DEFAULTS = {
    "input_len": DEFAULT_INPUT_LEN,
    "output_len": DEFAULT_OUTPUT_LEN,
    "shared_prefix_len": 0,
    "num_prefixes": 1,
    "turns": 1,
    "turn_len": 64,
    "think_time": "0s",
}


def content_settings(settings: Settings, own: Mapping[str, Any]) -> dict[str, Any]:
    """A tenant's `own` settings come first, then the study's, and then its preset or else the study's."""
    study = {name: value for name in CONTENT_SETTINGS if (value := getattr(settings, name)) is not None}
    layers = (PRESETS.get(own.get("workload") or settings.workload or "", {}), study, own)
    return _DEFAULTS | {name: value for layer in layers for name, value in layer.items() if name in CONTENT_SETTINGS}


@dataclass(frozen=True)
class Content:
    """Of one tenant."""

    input_len: DistributionSpec
    output_len: DistributionSpec
    turns: DistributionSpec
    turn_len: DistributionSpec
    think_time: DistributionSpec
    shared_prefix_len: int
    num_prefixes: int
    max_tokens: int | None

    @classmethod
    def of(cls, settings: Settings, own: Mapping[str, Any]) -> "Content":
        values = content_settings(settings, own)
        spreads = (parse_lengths(str(values[name])) for name in ("input_len", "output_len", "turns", "turn_len"))
        input_len, output_len, turns, turn_len = spreads
        shared = values["shared_prefix_len"]
        if shared > input_len.high and own.get("shared_prefix_len", settings.shared_prefix_len):
            raise InputError(f"--shared-prefix-len must be at most --input-len, which is {values['input_len']}.")
        pauses, limit = parse_pauses(values["think_time"]), own.get("max_tokens", settings.max_tokens)
        return cls(input_len, output_len, turns, turn_len, pauses, shared, values["num_prefixes"], limit)


class Synthetic:
    def __init__(self, settings: Settings, loads: Sequence[Mapping[str, Any]], shares: Sequence[float]) -> None:
        """`loads` and `shares` are the tenants'. Raises `InputError`."""
        self._contents = contents = [Content.of(settings, own) for own in loads]
        for name, needed, used in (
            ("turn_len", "--turns above 1", [content.turns.high > 1 for content in contents]),
            ("think_time", "--turns above 1", [content.turns.high > 1 for content in contents]),
            ("num_prefixes", "--shared-prefix-len", [content.shared_prefix_len > 0 for content in contents]),
        ):
            idle_own = any(name in own and not uses for own, uses in zip(loads, used, strict=True))
            if idle_own or (settings.changed(name) and not any(used)):
                raise InputError(f"{flag_name(name)} does nothing without {needed}. Add that, or leave it out.")
        # A share is of requests, and tenants are drawn by conversation.
        self._weights = [share / mean_of(content.turns) for share, content in zip(shares, contents, strict=True)]
        self.mean_turns = sum(shares) / sum(self._weights)

    def requests(self, seed: int, count: int) -> Workload:
        """Conversation after conversation, all at time 0. More of them leave the first ones as they are."""
        owners = pick(self._weights, seed, count)
        turns = self._draw("turns", Stream.TURNS, seed, owners)
        needed = int(np.searchsorted(np.cumsum(turns), count)) + 1
        session = np.repeat(np.arange(needed), np.minimum(turns[:needed], count))[:count]
        tenant, opens = owners[session], np.diff(session, prepend=-1) > 0
        outputs = self._draw("output_len", Stream.OUTPUT, seed, tenant)
        limits = np.array([content.max_tokens or 0 for content in self._contents])[tenant]
        outputs = np.where(limits, np.minimum(outputs, limits), outputs)
        inputs, pause_ns = self._draw("input_len", Stream.INPUT, seed, tenant), None
        if converses := any(content.turns.high > 1 for content in self._contents):
            added = np.where(opens, inputs, self._draw("turn_len", Stream.TURN_LENGTH, seed, tenant)) + outputs
            ends = np.cumsum(added)
            inputs = ends - (ends - added)[opens][session] - outputs
            pause_ns = np.where(opens, -1, self._draw("think_time", Stream.PAUSE, seed, tenant))
        prefixes = self._system_prompts(seed, owners[:needed], inputs[opens])
        if converses:
            ends_and_sessions = zip((inputs + outputs).tolist(), session.tolist(), strict=True)
            prefixes = [(*(prefixes[own] if prefixes else ()), (end, -1 - own)) for end, own in ends_and_sessions]
        return Workload(
            np.zeros(count, dtype=np.int64),
            inputs,
            outputs,
            max_tokens=np.maximum(limits, outputs) if limits.any() else None,
            prefixes=prefixes,
            session=session if converses else None,
            pause_ns=pause_ns,
            tenant=tenant,
        )

    def _draw(self, name: str, stream: Stream, seed: int, tenants: Column) -> Column:
        values = np.empty(len(tenants), dtype=np.int64)
        for index, content in enumerate(self._contents):
            own = tenants == index
            values[own] = draw(getattr(content, name), generator(seed, stream, index), int(own.sum()))
        return values

    def _system_prompts(self, seed: int, owners: Column, first_prompts: Column) -> list[Prefix] | None:
        """Tenants share none. A first prompt that is shorter than its system prompt is the start of it."""
        lengths = np.minimum(np.array([content.shared_prefix_len for content in self._contents])[owners], first_prompts)
        if not lengths.any():
            return None
        counts = np.array([content.num_prefixes for content in self._contents])[owners]
        identities = owners * MAX_REQUESTS + (generator(seed, Stream.PREFIX).random(len(owners)) * counts).astype(int)
        distinct: dict[tuple[int, int], Prefix] = {}
        segments = zip(lengths.tolist(), identities.tolist(), strict=True)
        return [distinct.setdefault(segment, (segment,) if segment[0] else ()) for segment in segments]
