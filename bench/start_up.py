#!/usr/bin/env python3
"""Times whole local jobs, from the launch through one checked all-reduce to the last exit, and
counts their data links.
"""

import os
import statistics
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 5


def run(ranks: int) -> tuple[float, int]:
    """Returns seconds, and links."""
    command = [f"{ROOT}/target/release/allring", "bench", "all-reduce", "--ranks", str(ranks)]
    command += ["-b", "8", "-e", "8", "-n", "1", "-w", "0"]
    variables = os.environ | {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "SHM,NET"}
    start = time.perf_counter()
    job = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    # Both ends log a link.
    return time.perf_counter() - start, (job.stdout + job.stderr).count("link to rank") // 2


def main() -> None:
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    for ranks in (8, 16, 32, 64):
        seconds, links = zip(*(run(ranks) for _ in range(ROUNDS)), strict=True)
        print(f"{ranks} ranks: {statistics.median(seconds):.2f} s, {max(links)} links")


if __name__ == "__main__":
    main()
