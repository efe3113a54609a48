"""Loads that tell a live server's costs apart, sized as it goes to the server's speed."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import count, cycle

import numpy as np

from testbed.config.engines.registry import engine_profile
from testbed.config.settings import Settings, flag_name
from testbed.config.units import NS_PER_MS, NS_PER_S, delay_ns
from testbed.cost.gpus import find_gpu
from testbed.errors import InputError
from testbed.interop.importers.measured_speculation import MeasuredDrafts, with_measured_drafts
from testbed.interop.importers.measurements import Measurement
from testbed.results.records import REJECTED, collect, latencies_ns
from testbed.studies.backends.base import BackendResult
from testbed.studies.backends.remote import RemoteBackend
from testbed.studies.runs import Reporter
from testbed.workload.client import Client
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

SURVEY = "4min"
_TYPICAL = {"input_len": "128-384", "output_len": "16-48"}
_SHARES_OF_CAPACITY = (0.25, 0.55, 0.1, 0.4, 0.7)
_STEADY_LOADS = 10
# A series of growing loads ends with the first that takes this share of all the time, and this long.
_LONGEST_SHARE, _MIN_LONGEST_S = 1 / 80, 1.0
_SHORT, _ANSWER = 16, 24


class Survey:
    """Lone prompts, then batches of decodes with short and long contexts, then Poisson loads of typical requests."""

    def __init__(self, remote: RemoteBackend, settings: Settings, report: Reporter | None) -> None:
        """`settings` describe the server to the simulator."""
        self._remote, self._settings, self._report = remote, settings, report
        self._seconds = delay_ns(settings.duration or SURVEY) / NS_PER_S
        lengths = {name: getattr(settings, name) or default for name, default in _TYPICAL.items()}
        self._typical = LoadSource(settings.replace(**lengths, duration=None))
        self._seeds = count(settings.seed)
        self._room = (settings.max_model_len or remote.limits.get("max_model_len", 2048)) - 2 * _ANSWER
        self._began_s = time.monotonic()
        self.measurements: list[Measurement] = []
        self.warnings: dict[str, None] = {}
        # Of each load: its requests, and the most that were being answered at once.
        self._peaks: list[tuple[int, int]] = []

    def run(self) -> list[Measurement]:
        """Raises `InputError` if a request fails."""
        if self._typical.sample(0, 1000).input_tokens.max() > self._room:
            raise InputError(f"--input-len: the server has room for prompts of {self._room:,} tokens. Lower it.")
        self._measure("a warm-up", _even(4, _SHORT, _SHORT))
        self.measurements.clear()
        lengths = [length for length in (_SHORT << power for power in range(11)) if length <= self._room]
        self._series((f"lone prompts of {own}", _even(2, own, _SHORT // 2), 1) for own in lengths)
        sizes = [1 << power for power in range(11)]
        self._series((f"{own} short requests at once", _even(own, _SHORT, _ANSWER), None) for own in sizes)
        self._settle_limits()
        long = min(self._room, 1024)
        self._series((f"{own} long requests at once", _even(own, long, _ANSWER), None) for own in sizes[1::2])
        bursts = ((f"{own} requests at once", self._typical.sample(next(self._seeds), own), None) for own in sizes[2:])
        capacity = self._series(bursts)
        each_s = max(self._left_s(), self._seconds / 3) / _STEADY_LOADS
        for done, share in enumerate(cycle(_SHARES_OF_CAPACITY)):
            if self._left_s() < each_s / 2 and done >= len(_SHARES_OF_CAPACITY):
                break
            rate = share * capacity
            workload = self._typical.workload(rate, next(self._seeds), max(3, round(rate * each_s)))
            self._measure(f"{rate:.3g} requests/s", workload)
        return self.measurements

    def _settle_limits(self) -> None:
        """A server does not tell its limits, but two bursts that level off alike show the one on sequences."""
        (requests, before), (_, last) = self._peaks[-2:]
        found = before == last < requests
        last = math.ceil(last / self._settings.replicas)
        usual_budget, usual_seqs = default_batch_limits(self._settings)
        seqs = self._settings.max_num_seqs or (last if found else max(last, usual_seqs))
        budget = self._settings.max_num_batched_tokens or max(seqs, usual_budget)
        limits = {"max_num_batched_tokens": budget, "max_num_seqs": seqs}
        guessed = [name for name in limits if not (getattr(self._settings, name) or (found and name == "max_num_seqs"))]
        if guessed:
            flags = " and ".join(f"{flag_name(name)} {limits[name]}" for name in guessed)
            self.warnings[f"The server is taken to have {flags}. If it has not, calibrate again with its own."] = None
        self._settings = self._settings.replace(**limits)
        self.measurements = [replace(own, settings=own.settings.replace(**limits)) for own in self.measurements]

    def _with_drafts(self, served: BackendResult, seen: Workload) -> Settings:
        """Adds to the server's settings how its drafts fared under one load."""
        if self._remote.server.speculates:
            figures = served.figures
            counts = figures.get("num_drafts", 0), figures.get("draft_tokens", 0), figures.get("accepted_tokens", 0)
            drafts = MeasuredDrafts.from_counts(*counts, int((seen.output_tokens - 1).sum()))
            return with_measured_drafts(self._settings, drafts)
        if not self._settings.speculative_config and any(text.startswith("A chunk held") for text in served.warnings):
            doubt = "Chunks held several tokens. If the server speculates, calibrate with its --speculative-config."
            self.warnings[doubt] = None
        return self._settings

    def _left_s(self) -> float:
        return self._began_s + self._seconds - time.monotonic()

    def _series(self, loads: Iterable[tuple[str, Workload, int | None]]) -> float:
        """Returns the most requests a second that any got done."""
        most = 0.0
        for name, workload, concurrency in loads:
            seconds = self._measure(name, workload, concurrency)
            most = max(most, len(workload) / seconds)
            if seconds > max(_LONGEST_SHARE * self._seconds, _MIN_LONGEST_S):
                break
        return most

    def _measure(self, name: str, workload: Workload, concurrency: int | None = None) -> float:
        """Notes the load as it really was, and returns the seconds that it took."""
        served = self._remote.serve(Client(workload, concurrency), 0, None)
        if served.figures["partial"]:
            raise KeyboardInterrupt
        assert served.workload_info
        requests = collect(served.logs, served.workload_info).requests
        if (requests["ending"] >= REJECTED).any():
            raise InputError(f"--url: requests failed in {name}. {' '.join(served.warnings[:1]) or 'They timed out.'}")
        if any(own.startswith("The server") for own in served.warnings):
            self.warnings["The server gave no usage, or had other requests, so the profile may be wrong."] = None
        self._peaks.append((len(workload), served.figures["peak_running"]))
        sent_ns = requests["sent_ns"] - requests["sent_ns"].min()
        arrival_ns = np.zeros_like(sent_ns) if concurrency else np.maximum.accumulate(sent_ns)
        seen = Workload(arrival_ns, requests["input_tokens"], requests["output_tokens"])
        latencies = latencies_ns(requests | {"due_ns": requests["sent_ns"]})
        means = {f"mean_{own}_ms": values[values > 0] / NS_PER_MS for own, values in latencies.items() if own != "e2e"}
        measured = {key: float(values.mean()) for key, values in means.items() if len(values)}
        settings = self._with_drafts(served, seen).replace(max_concurrency=concurrency)
        self.measurements.append(Measurement(name, settings, partial(seen.first, len(seen)), measured))
        if self._report:
            # The time that the reporter takes does not count.
            self._report("Seconds", round(passed_s := time.monotonic() - self._began_s), round(self._seconds))
            self._began_s = time.monotonic() - passed_s
        return int(requests["finish_ns"].max()) / NS_PER_S


def default_batch_limits(settings: Settings) -> tuple[int, int]:
    """Returns vLLM's token budget and sequences on the server's GPU, or on a small one if `--gpu` is not given."""
    if "gpu" not in settings.model_fields_set:
        return engine_profile(settings).batch_limits("", 0)
    gpu = find_gpu(settings.gpu)
    return engine_profile(settings).batch_limits(gpu.name, gpu.memory_bytes)


def _even(requests: int, input_tokens: int, output_tokens: int) -> Workload:
    return Workload(np.full(requests, 0), np.full(requests, input_tokens), np.full(requests, output_tokens))
