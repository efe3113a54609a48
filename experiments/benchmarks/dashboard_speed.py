"""How long a browser waits for a folder of 1,000 runs, and for a run of a million requests.

    python experiments/benchmarks/dashboard_speed.py [DIR]

It needs Chromium on the PATH, and takes a few minutes, or less if DIR holds the runs from an earlier time.
Each page is drawn by a new server, in a new browser or in a tab that is on the What if page.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

import testbed
from experiments.harness import TESTBED, print_table

REPEATS = 3
ALL_DRAWN = """() => {
    const figures = [...document.querySelectorAll(".figure")];
    return figures.length && figures.every(figure => figure.querySelector(".cartesianlayer .trace"));
}"""


def seconds_to_draw(folder: Path, page_name: str, in_open_tab: bool) -> float:
    command = [*TESTBED, "dashboard", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            if in_open_tab:
                page.goto(f"{url}/what-if")
            # As long as it takes to click on the address.
            time.sleep(2)
            began = time.perf_counter()
            if in_open_tab:
                page.click(f"header a[href='/{page_name}']")
            else:
                page.goto(f"{url}/{page_name}")
            page.wait_for_function(ALL_DRAWN)
            return time.perf_counter() - began
        finally:
            server.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        many, long = (Path(*sys.argv[1:2] or [scratch], name) for name in ("many", "long"))
        grid = {"max_num_seqs": [16, 32, 64, 128, 256], "max_num_batched_tokens": list(range(512, 10_241, 512))}
        if not many.exists():
            testbed.simulate(**grid, request_rate=list(range(5, 55, 5)), num_prompts=400, slo="p99_e2e<500ms", out=many)
        if not long.exists():
            testbed.simulate(input_len=1024, output_len=256, request_rate=10, num_prompts=1_000_000, out=long)
        cases = {"Curves, of 1,000 runs": (many, ""), "Run, of a million requests": (long, "run")}
        rows = [
            [name, *(f"{median(seconds_to_draw(*case, tab) for _ in range(REPEATS)):.1f}" for tab in (True, False))]
            for name, case in cases.items()
        ]
    print_table(["Page", "From an open tab, s", "In a new browser, s"], rows)


if __name__ == "__main__":
    main()
