"""How long a browser waits for a folder of 1,000 runs, and for a run of a million requests.

    python experiments/dashboard_speed.py

It needs Chromium on the PATH, and takes a few minutes. Each page is the first that a new server and a new browser draw.
"""

import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from harness import TESTBED, print_table
from playwright.sync_api import sync_playwright

import testbed

REPEATS = 3
ALL_DRAWN = """() => {
    const figures = [...document.querySelectorAll(".figure")];
    return figures.length && figures.every(figure => figure.querySelector(".cartesianlayer .trace"));
}"""


def seconds_to_draw(folder: Path, page_name: str) -> float:
    command = [*TESTBED, "dashboard", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            # As long as it takes to click on the address.
            time.sleep(2)
            began = time.perf_counter()
            page.goto(f"{url}/{page_name}")
            page.wait_for_function(ALL_DRAWN)
            return time.perf_counter() - began
        finally:
            server.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        many, long = Path(scratch, "many"), Path(scratch, "long")
        grid = {"max_num_seqs": [16, 32, 64, 128, 256], "max_num_batched_tokens": list(range(512, 10_753, 512))[:20]}
        testbed.simulate(**grid, request_rate=list(range(5, 55, 5)), num_prompts=400, slo="p99_e2e<500ms", out=many)
        run = testbed.simulate(input_len=1024, output_len=256, request_rate=10, num_prompts=1_000_000, out=long)
        cases = {
            f"Curves, of {len(list(many.iterdir())):,} runs": (many, ""),
            f"Run, of {run.summary['completed']:,} requests and {run.steps.steps.sum():,} steps": (long, "run"),
        }
        rows = [
            [name, ", ".join(f"{seconds_to_draw(*case):.1f}" for _ in range(REPEATS))] for name, case in cases.items()
        ]
    print_table(["Page", "Seconds until every figure is drawn"], rows)


if __name__ == "__main__":
    main()
