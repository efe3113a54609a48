"""Calibrates on vLLM's CPU back end over HTTP, and predicts it at two rates that calibration has not seen.

    python experiments/accuracy/vllm_calibration.py PYTHON

PYTHON has vLLM's CPU build. It takes about 12 minutes.
"""

import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import testbed
from experiments.accuracy.calibration_check import calibrate_and_check
from experiments.harness import flags, vllm_environment
from testbed.serving.remote.launch import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = {"max_num_batched_tokens": 2048, "max_num_seqs": 128, "max_model_len": 2048}
LENGTHS = {"input_len": 200, "output_len": 24}
SHARES = (0.3, 0.6)


def compare(url: str) -> None:
    capacity = testbed.benchmark(url=url, num_prompts=24, out=None, **LENGTHS).summary["request_throughput"]
    rates = {f"{share * capacity:.2f}/s": share * capacity for share in SHARES}
    loads = {
        name: LENGTHS | {"request_rate": rate, "num_prompts": max(4, round(20 * rate))} for name, rate in rates.items()
    }
    calibrate_and_check(ENGINE | LENGTHS, {"url": url}, loads, turns=6)


def main(python: str) -> None:
    url = f"http://127.0.0.1:{(port := free_port())}"
    where = flags(host="127.0.0.1", port=port, dtype="bfloat16", distributed_executor_backend="uni")
    command = [Path(python).with_name("vllm"), "serve", MODEL, *flags(**ENGINE), *where]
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
            compare(url)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
