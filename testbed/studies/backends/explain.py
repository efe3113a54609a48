"""Where a simulated run's memory and step time go."""

from dataclasses import asdict
from typing import Any

import numpy as np

from testbed.config.units import NS_PER_MS
from testbed.cost.memory import plan_memory
from testbed.cost.roofline import Roofline
from testbed.errors import InputError
from testbed.policy.predictor import Batch
from testbed.results.records import Table
from testbed.studies.backends.simulated import SimBackend


class Explainer:
    def __init__(self, backend: SimBackend) -> None:
        pricing = backend.pricing
        if len(backend.pools) > 1 or pricing.config.draft_tokens or pricing.config.max_loras:
            raise InputError(
                "--explain describes one kind of replica, with no drafts or adapters. Simulate that alone."
            )
        if pricing.deployment is None or not isinstance(pricing.cost, Roofline):
            raise InputError("--explain needs the GPU cost model, which --step-time and device profiles replace.")
        self._deployment, self._cost, self._config = pricing.deployment, pricing.cost, pricing.config

    def explain(self, steps: Table) -> dict[str, Any]:
        """`prefill` is the run's average step that has prompt tokens, and `decode` its average other step."""
        memory = plan_memory(self._deployment, self._config.max_num_batched_tokens, self._config.max_num_seqs)
        used = {name: round(size) for name, size in asdict(memory).items() if name != "usable"}
        used["kv_cache"] = round(self._config.num_blocks * self._deployment.block_bytes)
        used["unused"] = max(0, round(self._deployment.gpu.memory_bytes) - sum(used.values()))
        prefills = steps["prefill_tokens"] > 0
        return {
            "memory_bytes": used,
            "prefill": self._average(steps, prefills),
            "decode": self._average(steps, ~prefills),
        }

    def _average(self, steps: Table, rows: np.ndarray) -> dict[str, Any] | None:
        if not rows.any():
            return None
        own = {name: column[rows].astype(float) for name, column in steps.items()}
        own["decode_context"] += own["decode_tokens"] * (own["steps"] - 1) / 2
        mean = {name: float(np.average(column, weights=own["steps"])) for name, column in own.items()}
        decodes = round(mean["decode_tokens"])
        context = round(mean["decode_context"] / mean["decode_tokens"]) if decodes else 0
        pieces: tuple[tuple[int, int], ...] = ()
        if mean["prefill_tokens"]:
            prompts = max(1, round(mean["prefill_samples"]))
            tokens = max(1, round(mean["prefill_tokens"] / prompts))
            start = max(0, round(mean["prefill_pairs"] / mean["prefill_tokens"] - (tokens + 1) / 2))
            pieces = ((start, tokens),) * prompts
        plan = Batch(decodes, decodes * context, pieces).as_plan(self._config.kv_groups.window)
        parts = self._cost.breakdown(plan)
        by_bound = {part.bound: sum(other.time_ns for other in parts if other.bound == part.bound) for part in parts}
        # Making the device faster would gain nothing while it waits for the host.
        waits = [part.bound for part in parts if part.name == "waiting for launches"]
        return {
            "steps": int(own["steps"].sum()),
            "prefill_tokens": plan.tokens - plan.decodes,
            "decodes": plan.decodes,
            "mean_context": context,
            "step_ms": sum(by_bound.values()) / NS_PER_MS,
            "bound": waits[0] if waits else max(by_bound, key=by_bound.__getitem__),
            "parts": [{"name": part.name, "ms": part.time_ns / NS_PER_MS, "bound": part.bound} for part in parts],
        }
