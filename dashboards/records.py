"""The columns of one stored run that its figures are drawn from."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.cost.work import Work
from testbed.dashboards.step_times import StepTimes, split_steps
from testbed.results.run import Run
from testbed.results.steps import COLUMNS, stretch_ns
from testbed.results.storage.store import read_columns
from testbed.results.storage.tables import OUTLINE
from testbed.results.table import Table

_OF_REQUESTS = (
    "id",
    "replica",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "due_ns",
    "sent_ns",
    "admitted_ns",
    "first_token_ns",
    "finish_ns",
    "max_gap_ns",
    "preemptions",
    "ttft_ms",
    "tpot_ms",
    "e2e_ms",
)


class RunRecords:
    """A long run's `steps` are only its outline. Raises `InputError` for a table that is damaged."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.pools: list[dict[str, Any]] = run.info["pools"]
        self.requests = read_columns(run, "requests", *_OF_REQUESTS)
        if run.path and (run.path / f"{OUTLINE}.parquet").exists():
            self.steps = steps = read_columns(run, OUTLINE, "replica", "weight", *COLUMNS)
        else:
            self.steps = steps = read_columns(run, "steps", "replica", *COLUMNS)
            steps["weight"] = np.ones(len(steps["steps"]))
        # Of each row of steps.
        self.busy_ns = stretch_ns(steps["steps"], steps["duration_ns"], steps["growth_ns"])
        self.end_ns = int(max(self.requests["finish_ns"].max(), 1))
        self.pool_of = {replica: pool for pool in self.pools for replica in pool["replica_ids"]}

    @property
    def prefill_replicas(self) -> list[int]:
        return [replica for replica, pool in self.pool_of.items() if pool["role"] == "prefill"]

    @property
    def prefill_title(self) -> str:
        """For the time from a request's admission to its first token."""
        return "Prefill, KV transfer and hand-over" if self.prefill_replicas else "Prefill"

    def replica_title(self, replica: int) -> str:
        role = self.pool_of[replica]["role"]
        return f"Replica {replica}" + f" ({role})" * (role != "combined")

    def tenants(self) -> NDArray[Any]:
        """Reads each request's tenant, which few pages need."""
        return read_columns(self.run, "requests", "tenant")["tenant"]

    def history_tokens(self) -> NDArray[Any]:
        """Returns the tokens of each prompt that its conversation's turn before left in the same replica's cache."""
        requests = self.requests
        history = np.zeros(len(requests["id"]))
        if not self.pools[0]["engine"]["enable_prefix_caching"] or self.prefill_replicas:
            return history
        # A conversation's turns are neighbouring rows, and all but its first follow a pause.
        follows = ~np.isnan(read_columns(self.run, "requests", "pause_ns")["pause_ns"][1:])
        same_replica = requests["replica"][1:] == requests["replica"][:-1]
        history[1:] = np.where(follows & same_replica, (requests["input_tokens"] + requests["output_tokens"])[:-1], 0)
        return np.minimum(history, requests["input_tokens"])

    @cached_property
    def long_prompts(self) -> tuple[float, float]:
        """The p90 of the prompts' lengths, and the most tokens that a request has had to be admitted with."""
        prompts, preempted = self.requests["input_tokens"], self.requests["preemptions"] > 0
        longest = (prompts + preempted * self.requests["output_tokens"])[~np.isnan(self.requests["admitted_ns"])]
        return float(np.quantile(prompts, 0.9)), float(longest.max())

    @cached_property
    def step_times(self) -> list[StepTimes]:
        """Where the time of each pool's steps went."""
        return [split_steps(*pool_steps, self.run) for pool_steps in self.by_pool]

    @cached_property
    def by_pool(self) -> list[tuple[dict[str, Any], Table, NDArray[np.int64]]]:
        """Each pool, its steps, and how long each row of those took."""
        if len(self.pools) == 1:
            return [(self.pools[0], self.steps, self.busy_ns)]
        rows = [np.isin(self.steps["replica"], pool["replica_ids"]) for pool in self.pools]
        return [
            (pool, {name: column[own] for name, column in self.steps.items()}, self.busy_ns[own])
            for pool, own in zip(self.pools, rows, strict=True)
        ]

    @cached_property
    def worked(self) -> list[tuple[Work, NDArray[np.float64], NDArray[np.float64]] | None]:
        """For each pool whose model's sizes are known: those, and the FLOPs and bytes of a step of each row."""
        works = [Work(**pool["work"]) if pool["work"] else None for pool in self.pools]
        return [(work, *work.in_steps(own[1])) if work else None for work, own in zip(works, self.by_pool, strict=True)]
