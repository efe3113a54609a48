"""Calibrates on vLLM's CPU back end over HTTP, and predicts it at two rates that calibration has not seen.

    python experiments/vllm_calibration.py PYTHON

PYTHON has vLLM's CPU build. Each load is measured once before calibrating and once after. It takes about 15 minutes.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from harness import TESTBED, errors_and_spreads, flags, measure, print_table, vllm_environment

import testbed
from testbed.serving.remote.launch import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = flags(max_num_batched_tokens=2048, max_num_seqs=128, max_model_len=2048)
LENGTHS = {"input_len": 200, "output_len": 24, "out": None}
SHARES = (0.3, 0.6)
SECONDS_PER_RUN = 75
FIGURES = ("mean_tpot_ms", "mean_ttft_ms")


def compare(url: str, profile: Path) -> None:
    capacity = testbed.benchmark(url=url, num_prompts=24, **LENGTHS).summary["request_throughput"]
    loads = [
        LENGTHS | {"request_rate": share * capacity, "duration": f"{SECONDS_PER_RUN}s", "seed": 100} for share in SHARES
    ]
    before = [testbed.benchmark(url=url, **load).summary for load in loads]
    described = [*ENGINE, *flags(**LENGTHS | {"url": url, "out": profile})]
    fit = json.loads(measure(*TESTBED, "calibrate", *described, "--json").output)
    print(json.dumps({key: fit[key] for key in ("fitted_to", "held_out", "async_scheduling", "times", "warnings")}))
    after = [testbed.benchmark(url=url, **load).summary for load in loads]
    rows = [
        [
            f"{load['request_rate']:.2f}",
            *errors_and_spreads(testbed.simulate(profile=profile, **load).summary, own, FIGURES),
        ]
        for load, *own in zip(loads, before, after, strict=True)
    ]
    print_table(["Requests/s", *FIGURES], rows)
    print("Measured before and after:", [[round(run[key], 1) for key in FIGURES] for run in before + after])


def main(python: str) -> None:
    url = f"http://127.0.0.1:{(port := free_port())}"
    where = flags(host="127.0.0.1", port=port, dtype="bfloat16", distributed_executor_backend="uni")
    command = [Path(python).with_name("vllm"), "serve", MODEL, *ENGINE, *where]
    with (
        tempfile.TemporaryDirectory() as folder,
        (log := Path(folder, "log")).open("w") as output,
        subprocess.Popen(command, env=vllm_environment(python), stdout=output, stderr=output) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(1)
            else:
                raise SystemExit(log.read_text()[-3000:])
            compare(url, Path(folder, "profile.json"))
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
