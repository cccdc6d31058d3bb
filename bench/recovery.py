#!/usr/bin/env python3
"""Times a DDP job on the CPU from a rank's kill to the next step that all ranks finish.

    python3 bench/recovery.py [RANKS]

`allring run --max-restarts` replaces the rank, which gets the weights from a peer. torchrun starts
all ranks again, on Gloo, and they read a checkpoint that was written just before the kill.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, KILL_AT = 5, 10


def train(backend: str) -> None:
    import allring.torch  # noqa: F401
    import torch
    import torch.distributed as dist
    from torch._C._distributed_c10d import PrefixStore
    from torch.distributed.rendezvous import rendezvous

    model, killed_at = torch.nn.Linear(1024, 1024), Path("killed")
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

    def attempt() -> None:
        if backend == "gloo" and killed_at.exists():
            model.load_state_dict(torch.load("checkpoint"))
        is_recovering = killed_at.exists()
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(1 if is_recovering else KILL_AT + 1):
            if step == KILL_AT and dist.get_rank() == 1:
                torch.save(model.state_dict(), "checkpoint")
                killed_at.write_text(str(time.time()))
                os.kill(os.getpid(), signal.SIGKILL)
            optimiser.zero_grad()
            parallel(torch.randn(8, 1024)).sum().backward()
            optimiser.step()
        dist.barrier()
        if dist.get_rank() == 0:
            Path("seconds").write_text(str(time.time() - float(killed_at.read_text())))

    if backend == "gloo":
        # torchrun's store outlives an attempt, and Gloo would read the old addresses.
        store, rank, size = next(rendezvous("env://"))
        own = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=size)
    else:
        dist.init_process_group("allring", init_method="allring://")
        if not killed_at.exists():
            try:
                attempt()
            except RuntimeError:
                dist.destroy_process_group()
                dist.init_process_group("allring", init_method="allring://")
    attempt()
    dist.destroy_process_group()


def seconds(launcher: str, backend: str) -> float:
    command = [sys.executable, "-m", *launcher.split(), sys.executable, Path(__file__).resolve()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*map(str, command), backend],
            cwd=folder,
            env=os.environ | loopback,
            check=True,
            capture_output=True,
            timeout=300,
        )
        return float(Path(folder, "seconds").read_text())


def main(ranks: int) -> None:
    launchers = {
        "allring": f"allring run -n {ranks} --max-restarts 1 --",
        "gloo": "torch.distributed.run --standalone --local-addr 127.0.0.1 --max-restarts 1 "
        f"--nproc-per-node {ranks} --no-python",
    }
    rounds = [[seconds(each, name) for name, each in launchers.items()] for _ in range(ROUNDS)]
    for name, times in zip(launchers, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    argument = sys.argv[1] if sys.argv[1:] else "4"
    main(int(argument)) if argument.isdigit() else train(argument)
