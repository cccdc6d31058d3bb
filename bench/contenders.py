"""The libraries that compare_host.py times: how each is installed, set up and run."""

import os
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT_SECONDS = 600

# Microseconds, for each of a case's sizes.
Times = list[float]


@dataclass(frozen=True)
class Case:
    """A size is that of the larger buffer, in bytes."""

    collective: str = "all-reduce"
    ranks: int = 2
    transport: str = "shm"
    data_type: str = "float"
    in_place: bool = False
    rewrite: bool = False
    shared_buffers: bool = False
    single_copy: bool = True
    sizes: tuple[int, ...] = (8, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 128 << 20)

    @property
    def crowded(self) -> bool:
        return self.ranks > len(os.sched_getaffinity(0))

    def arguments(self) -> list[str]:
        """For mpi_bench.c."""
        flags = self.in_place, self.rewrite, self.data_type == "bfloat16"
        return [self.collective, *(str(int(flag)) for flag in flags), *map(str, self.sizes)]


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def can_run(self, case: Case) -> bool: ...

    def install(self) -> None: ...

    def measure(self, case: Case) -> Times: ...


def output_of(command: list[str], environment: dict[str, str]) -> str:
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, timeout=TIME_LIMIT_SECONDS
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} exited with status {done.returncode}")
    return done.stdout


def build() -> None:
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)


def install_from_pypi(home: Path, packages: list[str]) -> None:
    venv.create(home, with_pip=True)
    subprocess.run([home / "bin/pip", "install", "-q", *packages], check=True)


def compile_benchmark(home: Path, *flags: str) -> None:
    source, program = ROOT / "bench/mpi_bench.c", home / "mpi_bench"
    subprocess.run(["cc", "-O2", source, "-o", program, *flags], check=True)


@dataclass(frozen=True)
class Allring:
    """A build of libnccl.so. Without one, it is built here."""

    name: str = "allring"
    library: Path | None = None

    @property
    def home(self) -> Path:
        return ROOT / "target/peers" / self.name

    def can_run(self, case: Case) -> bool:
        return True

    def install(self) -> None:
        if self.library is None:
            build()
        self.home.mkdir(parents=True, exist_ok=True)
        library = self.home / "libnccl.so.2"
        shutil.copyfile(self.library or ROOT / "target/release/libnccl.so", library)
        compile_benchmark(self.home, "-DALLRING", f"-I{ROOT}/crates/nccl/include", str(library))

    def measure(self, case: Case) -> Times:
        variables = {
            "LD_LIBRARY_PATH": str(self.home),
            "RANKS": str(case.ranks),
            "SHARED_BUFFERS": str(int(case.shared_buffers)),
            "ALLRING_SINGLE_COPY": str(int(case.single_copy)),
            "ALLRING_TRANSPORT": case.transport,
            "NCCL_SOCKET_IFNAME": "lo",
            # With a GPU, each call would wait for a stream, and ncclMemAlloc would give its memory.
            "CUDA_VISIBLE_DEVICES": "",
        }
        output = output_of([f"{self.home}/mpi_bench", *case.arguments()], os.environ | variables)
        return list(map(float, output.split()))


class Gloo:
    """It is always in place, and always uses TCP."""

    name = "Gloo"
    home = ROOT / "target/peers/gloo"

    def can_run(self, case: Case) -> bool:
        worth_timing = case.transport == "tcp" or case.data_type != "float"
        return case.collective == "all-reduce" and worth_timing and not case.rewrite

    def install(self) -> None:
        if any(self.home.glob("lib/python*/site-packages/torch")):
            return
        if shutil.which("micromamba"):
            create = ["micromamba", "create", "-qy", "-p", str(self.home), "-c", "conda-forge"]
            subprocess.run([*create, "pytorch-cpu>=2.11", "python=3.12"], check=True)
        else:
            install_from_pypi(self.home, ["torch>=2.11"])

    def measure(self, case: Case) -> Times:
        command = [f"{self.home}/bin/python", f"{ROOT}/bench/torch_timing.py", str(case.ranks)]
        command += [case.data_type, *map(str, case.sizes)]
        return list(map(float, output_of(command, dict(os.environ)).split()))


@dataclass(frozen=True)
class Mpi:
    """An MPI, and the variables that make it fastest in each setting."""

    name: str
    folder: str
    packages: list[str]
    library: str
    always: dict[str, str]
    tcp: dict[str, str]
    crowded: dict[str, str] = field(default_factory=dict)
    own_cores: dict[str, str] = field(default_factory=dict)

    @property
    def home(self) -> Path:
        return ROOT / "target/peers" / self.folder

    def environment(self, settings: dict[str, str]) -> dict[str, str]:
        paths = {
            "PATH": f"{self.home}/bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{self.home}/lib:{self.home}/lib/libfabric",
        }
        ours = {name: value.format(home=self.home) for name, value in self.always.items()}
        return os.environ | paths | ours | settings

    def can_run(self, case: Case) -> bool:
        """For bf16, which MPI lacks, it sums floats of as many bytes."""
        return True

    def install(self) -> None:
        if not (self.home / "include/mpi.h").exists():
            install_from_pypi(self.home, self.packages)
        libraries = self.home / "lib"
        flags = f"-I{self.home}/include", f"-L{libraries}", f"-Wl,-rpath-link,{libraries}"
        compile_benchmark(self.home, *flags, f"-l:{self.library}")

    def measure(self, case: Case) -> Times:
        settings = self.crowded if case.crowded else self.own_cores
        if case.transport == "tcp":
            settings = settings | self.tcp
        command = [f"{self.home}/bin/mpiexec", "-n", str(case.ranks), f"{self.home}/mpi_bench"]
        command += case.arguments()
        return list(map(float, output_of(command, self.environment(settings)).split()))


OFI_ON_LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}

MPIS = [
    Mpi(
        "Open MPI",
        "openmpi",
        ["openmpi"],
        "libmpi.so.40",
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
    Mpi(
        "MPICH",
        "mpich",
        ["mpich"],
        "libmpi.so.12",
        always={"HYDRA_IFACE": "lo", "UCX_NET_DEVICES": "lo"},
        tcp={"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi"} | OFI_ON_LOOPBACK,
        crowded={
            "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
            "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "1",
        },
        own_cores={"HYDRA_BINDING": "core"},
    ),
    Mpi(
        "Intel MPI",
        "impi",
        ["impi-rt", "impi-devel"],
        "libmpi.so.12",
        always={"I_MPI_ROOT": "{home}", "I_MPI_HYDRA_IFACE": "lo", "I_MPI_FABRICS": "shm"},
        tcp={"I_MPI_COLL_INTRANODE": "pt2pt", "I_MPI_SHM": "off", "I_MPI_FABRICS": "ofi"}
        | OFI_ON_LOOPBACK,
    ),
]

PEERS: dict[str, Contender] = {**{mpi.folder: mpi for mpi in MPIS}, "gloo": Gloo()}
