"""Time the picture and the page of a saved log: ``python benchmarks/render.py LOG.sarif``.

Each time is that of a whole ``opcheck show`` command. Exits with 1 if a limit is passed.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opcheck import Report

MOST_SECONDS = 5
MOST_PAGE_BYTES = 3_000_000
REPEATS = 3
OUTPUTS = (("--graph", "graph.svg"), ("--graph", "graph.png"), ("--html", "report.html"))


def seconds_to_write(log, flag, path):
    start = time.perf_counter()
    command = [sys.executable, "-m", "opcheck", "show", log, flag, path]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main(log):
    print(f"{sum(len(run.nodes) for run in Report.load(log).runs):,} checked nodes")
    within_limits = True
    with tempfile.TemporaryDirectory() as folder:
        for flag, name in OUTPUTS:
            path = Path(folder, name)
            seconds = statistics.median(seconds_to_write(log, flag, path) for _ in range(REPEATS))
            size = path.stat().st_size
            print(f"{name:12} {seconds:5.2f} s {size / 1e6:6.2f} MB")
            within_limits &= seconds < MOST_SECONDS and (flag != "--html" or size < MOST_PAGE_BYTES)
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
