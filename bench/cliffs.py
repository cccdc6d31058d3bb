#!/usr/bin/env python3
"""Looks for cliffs: how a call's time changes from each power of two to the next, up to 1 GiB.

Each time is the median of several sweeps of two ranks in shared memory. It needs 16 GiB.
"""

import argparse
import json
import os
import statistics

from contenders import ROOT, build, output_of

COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "broadcast", "all-to-all"]
ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("collectives", nargs="*", default=COLLECTIVES)
    collectives = parser.parse_args().collectives
    build()
    for collective in collectives:
        command = [f"{ROOT}/target/release/allring", "bench", collective, "--json", "-c", "0"]
        reports = (output_of([*command, "-e", "1G"], dict(os.environ)) for _ in range(ROUNDS))
        sweeps = [json.loads(report)["results"] for report in reports]
        for placement in ("out_of_place", "in_place"):
            if sweeps[0][0][placement] is None:
                continue
            times = [
                statistics.median(row[placement]["time_us"] for row in rows)
                for rows in zip(*sweeps, strict=True)
            ]
            steps = [(times[n] / times[n - 1], sweeps[0][n]["size"]) for n in range(1, len(times))]
            extremes = (f"{step:.2f} at {size} bytes" for step, size in (min(steps), max(steps)))
            print(f"{collective} {placement}: steps from", " to ".join(extremes), flush=True)


if __name__ == "__main__":
    main()
