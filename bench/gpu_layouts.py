#!/usr/bin/env python3
"""Times allring's libnccl.so beside NVIDIA's on one GPU under MPS, with ranks on several "hosts".

A layout is HOSTSxRANKS. Its hosts differ only in NCCL_HOSTID, so they talk over loopback TCP. Each
round runs every library once, in a new order. NCCL runs with its defaults and with two socket
threads of two sockets. It will not share a GPU within a host, so it always has one rank on each,
which for all-reduce puts the same bytes between the hosts. A ratio is the better NCCL's median
over allring's, and a row of them ends with their geometric mean. Every result is checked.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import sys
from pathlib import Path

from compare_nccl import ROOT, SIZES, output_of, private_mps
from layout_ranks import CALLS

TUNED = {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "2"}

# Microseconds at each size, by call.
Times = dict[str, list[float]]


def parse_layout(text: str) -> tuple[int, int]:
    hosts, _, each = text.partition("x")
    if not (hosts.isdigit() and each.isdigit() and 2 <= int(hosts) * int(each) <= 16):
        raise argparse.ArgumentTypeError("expected HOSTSxRANKS, with 2 to 16 ranks in all")
    return int(hosts), int(each)


def measure(
    library: str, variables: dict[str, str], layout: tuple[int, int], options: argparse.Namespace
) -> Times:
    job = {"library": library, "hosts": layout[0], "each": layout[1], "type": options.type}
    job |= {"calls": options.calls, "sizes": options.sizes}
    command = [sys.executable, str(ROOT / "bench/layout_ranks.py"), json.dumps(job)]
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo"} | variables
    times: Times = json.loads(output_of(command, environment, options.limit).splitlines()[-1])
    return times


def compare(layout: tuple[int, int], options: argparse.Namespace) -> None:
    libraries: dict[str, tuple[str, dict[str, str], tuple[int, int]]]
    libraries = {"allring": (options.allring, {}, layout)}
    if layout[0] > 1 and not options.alone:
        libraries["NCCL"] = options.nccl, {}, (layout[0], 1)
        libraries["NCCL, tuned"] = options.nccl, TUNED, (layout[0], 1)
    if options.before:
        libraries["before"] = options.before, {}, layout
    rounds: dict[str, list[Times]] = {name: [] for name in libraries}
    for _ in range(options.rounds):
        for name in random.sample(list(libraries), len(libraries)):
            rounds[name].append(measure(*libraries[name], options))
    title = f"{layout[0]}x{layout[1]}, {options.type}, µs"
    print(f"\n{title:28}" + "".join(f"{size:>11}" for size in options.sizes))
    for call in options.calls:
        medians = {
            name: [statistics.median(each) for each in zip(*(r[call] for r in runs), strict=True)]
            for name, runs in rounds.items()
        }
        for name, row in medians.items():
            print(f"{call:15}{name:13}" + "".join(f"{time:11.1f}" for time in row))
        if rivals := [row for name, row in medians.items() if name.startswith("NCCL")]:
            pairs = zip(medians["allring"], *rivals, strict=True)
            # A time after computing is a difference, which noise can make negative.
            ratios = [max(min(theirs), 1) / max(ours, 1) for ours, *theirs in pairs]
            ratios.append(statistics.geometric_mean(ratios))
            print(f"{call:15}{'ratio':13}" + "".join(f"{ratio:11.2f}" for ratio in ratios))
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("layouts", nargs="*", type=parse_layout, metavar="LAYOUT", help="default: 2x1 4x1 2x4")
    add("--calls", nargs="+", choices=CALLS, default=CALLS)
    add("--type", choices=["f32", "bf16"], default="f32")
    add("--sizes", type=int, nargs="+", default=SIZES, help="bytes in a rank's larger buffer")
    add("--rounds", type=int, default=3)
    add("--limit", type=float, default=120, help="seconds after which a run counts as hung")
    add("--nccl", default="libnccl.so.2", help="NVIDIA's library; default: the installed one")
    add("--alone", action="store_true", help="leave NCCL out")
    add("--allring", default=ROOT / "target/release/libnccl.so", help="allring's library")
    add("--before", help="another build of allring's library, to time beside it")
    add("--no-mps", action="store_true", help="for a GPU to each rank, or a running MPS server")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.sizes) < 64:
        parser.error("--rounds must be at least 1, and --sizes at least 64")
    options.allring = str(Path(options.allring).resolve())
    with contextlib.nullcontext() if options.no_mps else private_mps():
        for layout in options.layouts or [(2, 1), (4, 1), (2, 4)]:
            compare(layout, options)


if __name__ == "__main__":
    main()
