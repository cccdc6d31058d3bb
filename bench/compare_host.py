#!/usr/bin/env python3
"""Times allring beside Open MPI, MPICH and Intel MPI on this machine, and prints the ratios.

Installs each peer from PyPI under target/peers, and builds allring. Each round runs every
library once, in a new order, so that the machine's drift falls on all alike. A ratio is the best
peer's median over allring's: above 1, allring is faster.
"""

import argparse
import ctypes
import fcntl
import json
import os
import random
import socket
import statistics
import struct
import subprocess
import sys
import venv
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ALLRING = ROOT / "target/release/allring"
TIME_LIMIT_SECONDS = 600

# The sizes of mpi_bench.c, as runs of `allring bench`: smallest, largest, factor.
SWEEPS = [("8", "8", "2"), ("1K", "1M", "32"), ("16M", "128M", "8")]

# Each collective's name in mpi_bench.c.
COLLECTIVES = {
    "all-reduce": "allreduce",
    "all-gather": "allgather",
    "reduce-scatter": "reduce_scatter",
    "broadcast": "bcast",
    "all-to-all": "alltoall",
}

# Microseconds, by bytes.
Times = dict[int, float]


@dataclass(frozen=True)
class Peer:
    """An MPI, and the variables that make it fastest in each setting."""

    name: str
    packages: list[str]
    always: dict[str, str]
    tcp: dict[str, str]
    crowded: dict[str, str] = field(default_factory=dict)
    own_cores: dict[str, str] = field(default_factory=dict)

    @property
    def home(self) -> Path:
        return ROOT / "target/peers" / self.name

    def environment(self, settings: dict[str, str]) -> dict[str, str]:
        paths = {
            "PATH": f"{self.home}/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{self.home}/lib:{self.home}/lib/libfabric",
        }
        ours = {name: value.format(home=self.home) for name, value in self.always.items()}
        return os.environ | paths | ours | settings

    def install(self) -> None:
        if not (self.home / "bin/mpicc").exists():
            print(f"installing {self.name}", file=sys.stderr)
            venv.create(self.home, with_pip=True)
            subprocess.run([self.home / "bin/pip", "install", "-q", *self.packages], check=True)
        source, program = ROOT / "bench/mpi_bench.c", self.home / "mpi_bench"
        compiler = self.home / "bin/mpicc"
        subprocess.run(
            [compiler, "-O2", source, "-o", program], env=self.environment({}), check=True
        )

    def measure(self, options: argparse.Namespace) -> Times:
        crowded = options.ranks > len(os.sched_getaffinity(0))
        settings = self.crowded if crowded else self.own_cores
        if options.transport == "tcp":
            settings = settings | self.tcp
        command = [f"{self.home}/bin/mpiexec", "-n", str(options.ranks), f"{self.home}/mpi_bench"]
        lines = output_of([*command, COLLECTIVES[options.collective]], self.environment(settings))
        return {int(size): float(time) for _, size, time in map(str.split, lines.splitlines())}


OFI_ON_LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}

PEERS = [
    Peer(
        "openmpi",
        ["openmpi"],
        always={
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_btl_tcp_if_include": "lo",
        },
        tcp={"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"},
        crowded={
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
            "PRTE_MCA_hwloc_default_binding_policy": "none",
            "OMPI_MCA_mpi_yield_when_idle": "1",
        },
    ),
    Peer(
        "mpich",
        ["mpich"],
        always={"HYDRA_IFACE": "lo", "UCX_NET_DEVICES": "lo"},
        tcp={"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"} | OFI_ON_LOOPBACK,
        crowded={
            "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
            "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "1",
        },
        own_cores={"HYDRA_BINDING": "core"},
    ),
    Peer(
        "impi",
        ["impi-rt", "impi-devel"],
        always={"I_MPI_ROOT": "{home}", "I_MPI_HYDRA_IFACE": "lo", "I_MPI_FABRICS": "shm"},
        tcp={"I_MPI_COLL_INTRANODE": "pt2pt", "I_MPI_SHM": "off", "I_MPI_FABRICS": "ofi"}
        | OFI_ON_LOOPBACK,
    ),
]


def output_of(command: list[str], environment: dict[str, str]) -> str:
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, timeout=TIME_LIMIT_SECONDS
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} exited with status {done.returncode}")
    return done.stdout


def measure_allring(options: argparse.Namespace) -> Times:
    times = {}
    for smallest, largest, factor in SWEEPS:
        command = [str(ALLRING), "bench", options.collective, "--ranks", str(options.ranks)]
        command += ["-b", smallest, "-e", largest, "-f", factor, "--json"]
        report = output_of(command, os.environ | {"ALLRING_TRANSPORT": options.transport})
        for row in json.loads(report)["results"]:
            if row["size"] > 0:
                times[row["size"]] = row["out_of_place"]["time_us"]
    return times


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


def print_table(rounds: dict[str, list[Times]]) -> None:
    peers = [name for name in rounds if name != "allring"]
    print(f"{'bytes':>10}", *(f"{name:>11}" for name in rounds), f"{'ratio':>7}  range over rounds")
    ratios = []
    for size in sorted(rounds["allring"][0]):
        times = {name: [run[size] for run in runs] for name, runs in rounds.items()}
        medians = {name: statistics.median(values) for name, values in times.items()}
        best = min(peers, key=medians.__getitem__)
        ratios.append(medians[best] / medians["allring"])
        each = [theirs / ours for theirs, ours in zip(times[best], times["allring"], strict=True)]
        columns = (f"{median:>11.3f}" for median in medians.values())
        print(f"{size:>10}", *columns, f"{ratios[-1]:>7.2f}  {min(each):.2f} to {max(each):.2f}")
    mean = statistics.geometric_mean(ratios)
    print(f"times in microseconds; geometric mean of the ratios: {mean:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--transport", choices=["shm", "tcp"], default="shm")
    parser.add_argument("--collective", choices=COLLECTIVES, default="all-reduce")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.ranks < 1 or options.rounds < 1:
        parser.error("--ranks and --rounds must be at least 1")

    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    contenders: dict[str, Callable[[], Times]] = {"allring": partial(measure_allring, options)}
    for peer in PEERS:
        peer.install()
        contenders[peer.name] = partial(peer.measure, options)
    leave_the_network()
    rounds: dict[str, list[Times]] = {name: [] for name in contenders}
    for number in range(1, options.rounds + 1):
        print(f"round {number} of {options.rounds}", file=sys.stderr)
        for name in random.sample(list(contenders), len(contenders)):
            rounds[name].append(contenders[name]())
    print_table(rounds)


if __name__ == "__main__":
    main()
