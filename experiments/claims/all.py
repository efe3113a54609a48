"""Runs every study in the simulator, one on each core.

python experiments/claims/all.py [--out FOLDER]
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def study(script: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, script, *sys.argv[1:]], stdout=subprocess.PIPE, text=True, check=False)


if __name__ == "__main__":
    scripts = sorted(Path(__file__).parent.glob("[0-9]*.py"))
    began_s = time.monotonic()
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        # The longest are near the end of the list.
        results = list(threads.map(study, scripts[::-1]))[::-1]
    print(*(result.stdout for result in results), f"That took {time.monotonic() - began_s:.0f} s.", sep="")
    sys.exit(any(result.returncode for result in results))
