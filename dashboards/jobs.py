"""What-if simulations. Each is a `testbed sim` process, so it is the very command shown, and can be stopped."""

import json
import math
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from testbed.config.fields import listed
from testbed.config.settings import parse_settings
from testbed.dashboards.form import arguments
from testbed.errors import InputError
from testbed.serving.scratch import scratch_folder
from testbed.workload.presets import PRESETS

# A job's runs are in a folder of its name below this one.
FOLDER = "what-if"
# Shares of the most that the deployment can serve.
_LADDER = (0.05, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 1.0, 1.15)
_BURST = "1000"
_MAX_AT_ONCE = 4
# The fewest requests with which most runs show whether they are steady, and the most that a page waits for.
_MIN_REQUESTS = 3000
_MAX_REQUESTS = 20_000


class WhatIfProcess:
    def __init__(self, values: dict[str, str], root: Path) -> None:
        """Without a `request_rate`, it chooses rates from idle to overload, and without `num_prompts` a length."""
        self.name = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self.values = values
        self.done = 0
        self.state: Literal["running", "done", "cancelled", "failed"] = "running"
        self.error = ""
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._run, args=[root.absolute() / FOLDER / self.name], daemon=True).start()

    @property
    def total(self) -> int:
        return len(listed(self.values.get("request_rate")))

    def cancel(self) -> None:
        with self._lock:
            if self.state == "running":
                self.state = "cancelled"
                if self._process and self._process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(self._process.pid, signal.SIGTERM)

    def _run(self, out: Path) -> None:
        error = ""
        try:
            if "request_rate" not in self.values:
                self.values = self.values | {"request_rate": self._rates()}
            if "num_prompts" not in self.values:
                self.values = self.values | {"num_prompts": str(self._length())}
            for _ in self._simulate(self.values, out):
                self.done += 1
        except (InputError, OSError, ValueError) as fault:
            error = str(fault)
        with self._lock:
            if self.state == "running":
                self.error, self.state = error, "failed" if error else "done"

    def _rates(self) -> str:
        burst = {name: value for name, value in self.values.items() if name != "burstiness"} | {"num_prompts": _BURST}
        if "think_time" in PRESETS.get(burst.get("workload", ""), ()):
            burst["think_time"] = "0s"
        (summary,) = self._simulate(burst, None)
        if not summary["completed"]:
            raise InputError(" ".join(summary["warnings"]))
        rates = (float(f"{share * summary['request_throughput']:.2g}") for share in _LADDER)
        return ",".join(f"{rate:g}" for rate in dict.fromkeys(rates))

    def _length(self) -> int:
        """Returns enough requests for the fastest run to warm up, which takes minutes with conversations."""
        rates = [rate for rate in parse_settings("sim", self.values).request_rate if rate < math.inf]
        if not rates:
            return _MIN_REQUESTS
        pilot = {"request_rate": f"{statistics.median(rates):g}", "num_prompts": _BURST, "trim": "on"}
        (summary,) = self._simulate(self.values | pilot, None)
        wanted = max(rates) * (summary["window"] or {}).get("wanted_s", 0)
        return min(_MAX_REQUESTS, max(_MIN_REQUESTS, int(round(wanted, -3))))

    def _simulate(self, values: dict[str, str], out: Path | None) -> Iterator[dict[str, Any]]:
        # In an empty folder no name can stand for a file.
        with scratch_folder("what-if") as empty, tempfile.TemporaryFile("w+", errors="replace") as errors:
            line = [sys.executable, "-m", "testbed", "sim", *arguments(values), "--json", "--out", str(out or empty)]
            with self._lock:
                if self.state != "running":
                    raise InputError("It was cancelled.")
                self._process = process = subprocess.Popen(
                    line, cwd=empty, stdout=subprocess.PIPE, stderr=errors, text=True, start_new_session=True
                )
            with process:
                yield from map(json.loads, process.stdout or ())
            if process.returncode:
                errors.seek(0)
                last = errors.read().strip().rpartition("\n")[2].removeprefix("Error: ")
                raise InputError(last or f"The simulation ended with status {process.returncode}.")


class Jobs(dict[str, WhatIfProcess]):
    def start(self, values: dict[str, str], root: Path) -> WhatIfProcess:
        """Raises `InputError`."""
        if sum(job.state == "running" for job in list(self.values())) >= _MAX_AT_ONCE:
            raise InputError(f"{_MAX_AT_ONCE} simulations are running already. Wait for one, or cancel it.")
        job = WhatIfProcess(values, root)
        self[job.name] = job
        return job

    def newest_running(self) -> str | None:
        return next((job.name for job in reversed(list(self.values())) if job.state == "running"), None)

    def cancel(self, *names: str | None) -> None:
        for name in names:
            if name and name in self:
                self[name].cancel()
