#!/usr/bin/env python3
"""Times allring's libnccl.so beside NVIDIA's, with all ranks on one GPU, and prints the ratios.

Builds allring and nccl_bench.cu, which checks every result. Each round runs both libraries once, in
a new order, so that the machine's drift falls on both alike. A ratio is NCCL's median over
allring's: above 1, allring is faster. Needs nvcc and cuBLAS.
"""

import argparse
import contextlib
import ctypes
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIZES = [1 << 10, 32 << 10, 1 << 20, 16 << 20, 256 << 20]
COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all"]
CASES = ["mps:2", "mps:4", "threads:2", "threads:4", "threads:8", "processes:2"]

# Microseconds, by what was timed and bytes.
Times = dict[tuple[str, int], float]


@dataclass(frozen=True)
class Case:
    """How many ranks there are, and whether they are threads, processes or MPS clients."""

    kind: str
    ranks: int

    @staticmethod
    def parse(text: str) -> "Case":
        kind, _, ranks = text.partition(":")
        if kind not in ("threads", "processes", "mps") or ranks not in map(str, range(1, 17)):
            raise argparse.ArgumentTypeError("expected threads, processes or mps, then :1 to :16")
        return Case(kind, int(ranks))

    def __str__(self) -> str:
        names = {"mps": "processes under MPS", "processes": "processes, time-sliced"}
        return f"{self.ranks} {names.get(self.kind, self.kind)}"


@dataclass(frozen=True)
class Library:
    """A libnccl.so.2, and the variables that it runs with."""

    name: str
    path: str
    variables: dict[str, str]

    def measure(self, program: Path, case: Case, options: argparse.Namespace) -> Times:
        threads = case.kind == "threads"
        command = [program, "threads" if threads else "processes", case.ranks, options.collective]
        command += [options.type, options.max_ctas, options.calls]
        command += ["overlap" if options.overlap else "time", *options.sizes]
        environment = os.environ | {"LD_PRELOAD": self.path, "NCCL_SOCKET_IFNAME": "lo"}
        if threads:
            environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        output = output_of(list(map(str, command)), environment | self.variables, options.limit)
        rows = (line.split() for line in output.splitlines() if line.partition(" ")[0].isdigit())
        return {(name, int(size)): float(time) for size, name, time in rows}


def nvidia_library(path: str, case: Case) -> Library | None:
    """NCCL, set up to share a GPU, if it can do that for this case."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code))
    except OSError as error:
        sys.exit(f"cannot load NCCL: {error}")
    name = f"NCCL {code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    files = {Path(file) for file in mapped if "libnccl" in file} | {Path(path)}
    if any(file.is_file() and b"MULTI_RANK_GPU_ENABLE" in file.read_bytes() for file in files):
        return Library(name, path, {"NCCL_MULTI_RANK_GPU_ENABLE": "1"})
    if case.kind == "threads":
        print(f"{name} refuses threads that share a GPU, so allring runs alone.")
        return None
    print(f"{name} refuses to share a GPU, so each of its ranks claims a host of its own.")
    print("Its data then goes through SOCKETS: the ratios say nothing about its kernels.")
    return Library(name, path, {"SEPARATE_HOSTS": "1"})


def output_of(command: list[str], environment: dict[str, str], seconds: float) -> str:
    """Ends all of the command's processes if it fails."""
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, env=environment, stdout=output, process_group=0) as process,
    ):
        try:
            process.wait(seconds)
        finally:
            if process.returncode != 0:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return output.read()


@contextlib.contextmanager
def private_mps() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        os.environ.update(variables)
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        try:
            yield
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit\n", check=False)
            for name in variables:
                del os.environ[name]


def build(folder: Path, allring: Path) -> Path:
    """Links the program to a libnccl.so.2, which a preloaded one then replaces."""
    program, source = folder / "nccl_bench", ROOT / "bench/nccl_bench.cu"
    command = ["nvcc", "-O2", "-std=c++17", "-arch=native", f"-I{ROOT}/crates/nccl/include"]
    libraries = [f"-L{allring.parent}", f"-l:{allring.name}", "-lcublas"]
    subprocess.run([*command, source, "-o", program, *libraries], check=True)
    return program


def print_table(rounds: dict[str, list[Times]]) -> None:
    ours, *theirs = rounds.values()
    headings = "".join(f"{name:>14}{'range':>22}" for name in rounds)
    print(f"{'':14}{'bytes':>10}{headings}", "   ratio  range over rounds" * len(theirs), sep="")
    for key in sorted(ours[0]):
        line = f"{key[0]:14}{key[1]:>10}"
        times = [[run[key] for run in runs] for runs in rounds.values()]
        for values in times:
            spread = f"{min(values):.2f} to {max(values):.2f}"
            line += f"{statistics.median(values):>14.2f}{spread:>22}"
        for values in times[1:]:
            each = [peer / own for peer, own in zip(values, times[0], strict=True)]
            ratio = statistics.median(values) / statistics.median(times[0])
            line += f"{ratio:>8.2f}  {min(each):.2f} to {max(each):.2f}"
        print(line)


def compare(program: Path, allring: Path, case: Case, options: argparse.Namespace) -> None:
    print(f"\n{case}: {options.type} {options.collective}, in microseconds")
    nvidia = None if options.alone else nvidia_library(options.nccl, case)
    libraries = [Library("allring", str(allring), {}), *filter(None, [nvidia])]
    rounds: dict[str, list[Times]] = {library.name: [] for library in libraries}
    with private_mps() if case.kind == "mps" else contextlib.nullcontext():
        for _ in range(options.rounds):
            for library in random.sample(libraries, len(libraries)):
                try:
                    rounds[library.name].append(library.measure(program, case, options))
                except subprocess.SubprocessError as error:
                    if library is not nvidia:
                        sys.exit(f"allring failed: {error}")
                    print(f"{library.name} failed, and is left out: {error}")
                    libraries.remove(library)
                    del rounds[library.name]
    print_table(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", type=Case.parse, metavar="CASE", help=f"default: {' '.join(CASES)}")
    add("--collective", choices=COLLECTIVES, default="all-reduce")
    add("--type", choices=["f32", "bf16"], default="f32")
    add("--sizes", type=int, nargs="+", default=SIZES, help="bytes in a rank's larger buffer")
    add("--max-ctas", type=int, default=0, help="the most blocks that a call may take")
    add("--calls", type=int, default=0, help="in a batch: 20, or 400 for threads below 16 MiB")
    add("--overlap", action="store_true", help="time a matrix product beside one call")
    add("--rounds", type=int, default=5)
    add("--limit", type=float, default=120, help="seconds after which a run counts as hung")
    add("--nccl", default="libnccl.so.2", help="NVIDIA's library; default: the installed one")
    add("--alone", action="store_true", help="leave NCCL out")
    add("--allring", type=Path, help="allring's libnccl.so, if it is built already")
    options = parser.parse_args()
    if min(options.rounds, *options.sizes) < 1 or min(options.max_ctas, options.calls) < 0:
        parser.error("--rounds and --sizes must be at least 1, and no count can be negative")

    if options.allring is None:
        subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    allring = (options.allring or ROOT / "target/release/libnccl.so").resolve()
    with tempfile.TemporaryDirectory() as folder:
        program = build(Path(folder), allring)
        for case in options.cases or map(Case.parse, CASES):
            compare(program, allring, case, options)


if __name__ == "__main__":
    main()
