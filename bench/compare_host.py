#!/usr/bin/env python3
"""Times allring beside Open MPI, MPICH, Intel MPI and Gloo on this machine, and prints the ratios.

One C program times allring, through its C ABI, and each MPI, and checks their results. Each round
runs every library once, in a new order, so that the machine's drift falls on all alike. A ratio is
the best peer's median over allring's: above 1, allring is faster.

The peers are installed under target/peers on first use. To run with no network, copy that folder,
and name a build of allring with --allring.
"""

import argparse
import ctypes
import fcntl
import itertools
import json
import os
import random
import socket
import statistics
import struct
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from contenders import PEERS, ROOT, Allring, Case, Contender, Times, output_of

ODD_SIZES = (12, 1_004, 33_332, 1_000_004, 17_000_012, 130_000_004)

CASES = {
    "all-reduce": Case(),
    "all-gather": Case("all-gather"),
    "reduce-scatter": Case("reduce-scatter"),
    "broadcast": Case("broadcast", in_place=True),
    "all-to-all": Case("all-to-all"),
    "tcp": Case(transport="tcp"),
    "bf16": Case(data_type="bfloat16"),
    "in-place": Case(in_place=True),
    "rewritten": Case(rewrite=True),
    "odd-sizes": Case(sizes=ODD_SIZES),
    "shared-buffers": Case(shared_buffers=True, sizes=(32 << 10, 1 << 20, 16 << 20)),
}


def leave_the_network() -> None:
    """Moves this process to a network with only loopback, so that no library picks another."""
    new_user, new_network, set_flags, up = 0x10000000, 0x40000000, 0x8914, 0x1
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(new_network | (new_user if user else 0)) != 0:
        print("cannot make a network namespace, so the peers see every interface", file=sys.stderr)
        return
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def print_table(case: Case, rounds: dict[str, list[Times]]) -> None:
    peers = [name for name in rounds if name not in ("allring", "before")]
    print(f"{'bytes':>10}", *(f"{name:>11}" for name in rounds), f"{'ratio':>7}  range over rounds")
    ratios = []
    for index, size in enumerate(case.sizes):
        times = {name: [run[index] for run in runs] for name, runs in rounds.items()}
        medians = {name: statistics.median(values) for name, values in times.items()}
        best = min(peers, key=medians.__getitem__)
        ratios.append(medians[best] / medians["allring"])
        each = [theirs / ours for theirs, ours in zip(times[best], times["allring"], strict=True)]
        columns = (f"{median:>11.3f}" for median in medians.values())
        print(f"{size:>10}", *columns, f"{ratios[-1]:>7.2f}  {min(each):.2f} to {max(each):.2f}")
    print(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}\n", flush=True)


def plot(case: Case, rounds: dict[str, list[Times]], path: Path) -> None:
    """Has `allring bench` draw each library's medians."""
    with tempfile.TemporaryDirectory() as folder:
        for name, runs in rounds.items():
            results = [
                {"size": size, "type": case.data_type, "out_of_place": {"time_us": time}}
                for size, time in zip(
                    case.sizes, map(statistics.median, zip(*runs, strict=True)), strict=True
                )
            ]
            run = {"version": 1, "collective": case.collective, "ranks": case.ranks}
            Path(folder, f"{name}.json").write_text(json.dumps(run | {"results": results}))
        command = [f"{ROOT}/target/release/allring", "bench", "--plot", str(path), "--overlay"]
        output_of([*command, *(f"{folder}/{name}.json" for name in rounds)], dict(os.environ))


def compare(case: Case, contenders: list[Contender], count: int) -> dict[str, list[Times]]:
    contenders = [contender for contender in contenders if contender.can_run(case)]
    rounds: dict[str, list[Times]] = {contender.name: [] for contender in contenders}
    for _ in range(count):
        for contender in random.sample(contenders, len(contenders)):
            rounds[contender.name].append(contender.measure(case))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    add("--ranks", type=int, nargs="+", default=[2])
    add("--sizes", type=int, nargs="+", help="bytes in a rank's larger buffer")
    add("--rounds", type=int, default=7)
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--no-single-copy", action="store_true", help="set ALLRING_SINGLE_COPY=0")
    add("--allring", type=Path, help="allring's libnccl.so, if it is built already")
    add("--before", type=Path, help="another build of it, to time beside it")
    add("--plots", type=Path, metavar="FOLDER", help="draw CASE-RANKS.svg there")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}")
    if min(options.rounds, *options.ranks) < 1 or min(options.sizes or [4]) < 4:
        parser.error("--rounds and --ranks must be at least 1, and --sizes at least 4")
    if options.plots and not options.plots.is_dir():
        parser.error(f"{options.plots} is not a folder")

    names = options.cases or list(CASES)
    contenders: list[Contender] = [Allring(library=options.allring)]
    contenders += [Allring("before", options.before)] if options.before else []
    contenders += [PEERS[name] for name in options.peers]
    for contender in contenders:
        if any(contender.can_run(CASES[name]) for name in names):
            print(f"preparing {contender.name}", file=sys.stderr)
            contender.install()
    leave_the_network()
    for name, ranks in itertools.product(names, options.ranks):
        case = replace(CASES[name], ranks=ranks, single_copy=not options.no_single_copy)
        case = replace(case, sizes=tuple(options.sizes or case.sizes))
        print(f"{name} on {ranks} ranks: µs, as medians of {options.rounds} rounds", flush=True)
        rounds = compare(case, contenders, options.rounds)
        print_table(case, rounds)
        if options.plots:
            plot(case, rounds, options.plots / f"{name}-{ranks}.svg")


if __name__ == "__main__":
    main()
