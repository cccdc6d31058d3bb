"""What the scripts for NCCL's clients share. Each runs under `allring run --nccl -n 2`."""

import hashlib
import os
import socket
import tempfile
import time
from pathlib import Path

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
JOB = hashlib.sha256(os.environ["ALLRING_JOB_KEY"].encode()).hexdigest()[:16]
SCRATCH = Path(tempfile.gettempdir()) / f"allring-client-{JOB}"


def assert_allring_ran():
    assert "memfd:allring" in Path("/proc/self/maps").read_text(), "allring did not carry the calls"


def share(make):
    """Gives both of two ranks the bytes that `make` returns on rank 0."""
    if RANK == 0:
        SCRATCH.with_suffix(".new").write_bytes(data := make())
        SCRATCH.with_suffix(".new").rename(SCRATCH)
        return data
    while not SCRATCH.exists():
        time.sleep(0.01)
    data = SCRATCH.read_bytes()
    SCRATCH.unlink()
    return data


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "{}:{}".format(*probe.getsockname()).encode()


def start_torch():
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = f"tcp://{share(free_address).decode()}"
    dist.init_process_group("nccl", store, rank=RANK, world_size=SIZE, device_id=device)
    return device
