#!/usr/bin/env python3
"""Times all-reduce with the fixed order and with ALLRING_REPRODUCIBLE=0, in interleaved rounds.

Hosts are network namespaces on 1 Gbit/s links, so this needs root, ip and tc.
"""

import json
import os
import secrets
import statistics
import subprocess
from pathlib import Path

from shaped_hosts import PREFIX, network

ROOT = Path(__file__).resolve().parent.parent
ROUNDS = 3
SIZE = "16M"
# Hosts, and ranks on each.
SHAPES = [(1, 4), (4, 1), (3, 3)]


def measure(hosts: int, each: int, data_type: str, reproducible: int) -> tuple[float, str]:
    """Returns milliseconds, and the algorithm."""
    common = os.environ | {
        "WORLD_SIZE": str(hosts * each),
        "ALLRING_COMM_ID": "10.9.0.1:29500",
        "ALLRING_JOB_KEY": secrets.token_hex(),
        "ALLRING_REPRODUCIBLE": str(reproducible),
        "ALLRING_TIMEOUT": "60",
    }
    bench = [f"{ROOT}/target/release/allring", "bench", "all-reduce", "--json"]
    bench += ["-b", SIZE, "-e", SIZE, "-d", data_type, "-n", "3", "-c", "0"]
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", f"{PREFIX}{rank // each}", *bench],
            env=common | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(hosts * each)
    ]
    report = [rank.communicate()[0] for rank in ranks][0]
    row = json.loads(report)["results"][0]
    return row["out_of_place"]["time_us"] / 1000, row["algorithm"]


def main() -> None:
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    with network(max(hosts for hosts, _ in SHAPES)):
        for hosts, each in SHAPES:
            for data_type in ["float", "bfloat16"]:
                rounds = [
                    [measure(hosts, each, data_type, mode) for mode in (1, 0)]
                    for _ in range(ROUNDS)
                ]
                fixed, free = (statistics.median(r[mode][0] for r in rounds) for mode in (0, 1))
                print(
                    f"{hosts} x {each} {data_type}: fixed {fixed:.1f} ms ({rounds[0][0][1]}),",
                    f"free {free:.1f} ms ({rounds[0][1][1]}), ratio {fixed / free:.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
