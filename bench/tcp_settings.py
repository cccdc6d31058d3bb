#!/usr/bin/env python3
"""Times all-reduce over TCP with a setting off and on, in interleaved rounds.

Usage: tcp_settings.py ALLRING VARIABLE [ROUNDS], where VARIABLE is ALLRING_CHECKSUM or
ALLRING_ENCRYPT. The shaped links need root, ip and tc.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable

from shaped_hosts import PREFIX, network

SIZES = [8, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 128 << 20]
# Hosts, and the rate of their links.
SHAPES = [(4, "1gbit"), (2, "10gbit")]


def bench(size: int, calls: int) -> list[str]:
    flags = f"-b {size} -e {size} -n {calls} -w {1 + calls // 10} -c 0 --json"
    return [sys.argv[1], "bench", "all-reduce", *flags.split()]


def microseconds(output: bytes) -> float:
    return float(json.loads(output)["results"][0]["out_of_place"]["time_us"])


def on_loopback(size: int, environment: dict[str, str]) -> float:
    command = bench(size, max(3, min(5000, (256 << 20) // size)))
    environment = environment | {"NCCL_SOCKET_IFNAME": "lo"}
    return microseconds(subprocess.check_output(command, env=environment))


def on_hosts(hosts: int, environment: dict[str, str]) -> float:
    job = {"WORLD_SIZE": str(hosts), "NCCL_COMM_ID": "10.9.0.1:29500", "ALLRING_JOB_KEY": "bench"}
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", f"{PREFIX}{rank}", *bench(16 << 20, 3)],
            env=environment | job | {"RANK": str(rank), "NCCL_SOCKET_IFNAME": "eth0"},
            stdout=subprocess.PIPE,
        )
        for rank in range(hosts)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        sys.exit("a rank failed")
    return microseconds(outputs[0])


def compare(case: str, time: Callable[[int, dict[str, str]], float], argument: int) -> float:
    times: dict[str, list[float]] = {"0": [], "1": []}
    for turn in range(int(sys.argv[3]) if sys.argv[3:] else 11):
        for value in sorted(times, reverse=turn % 2 == 1):
            chosen = {"ALLRING_TRANSPORT": "tcp", sys.argv[2]: value}
            times[value].append(time(argument, os.environ | chosen))
    ratio = statistics.median(on / off for off, on in zip(times["0"], times["1"], strict=True))
    off, on = map(statistics.median, times.values())
    print(f"{case}: {off:,.1f} us without, {on:,.1f} with, ratio {ratio:.3f}", flush=True)
    return ratio


def main() -> None:
    ratios = [compare(f"loopback, {size} B", on_loopback, size) for size in SIZES]
    print(f"loopback, geometric mean: {statistics.geometric_mean(ratios):.3f}", flush=True)
    for hosts, rate in SHAPES:
        with network(hosts, rate):
            compare(f"{hosts} hosts at {rate}, 16 MiB", on_hosts, hosts)


if __name__ == "__main__":
    main()
