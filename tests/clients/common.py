"""What the scripts for NCCL's clients share. Each runs under `allring run --nccl`."""

import ctypes
import hashlib
import os
import tempfile
import time
from pathlib import Path

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
JOB = hashlib.sha256(os.environ["ALLRING_JOB_KEY"].encode()).hexdigest()[:16]
SCRATCH = Path(tempfile.gettempdir()) / f"allring-client-{JOB}"


def assert_allring_ran():
    assert "memfd:allring" in Path("/proc/self/maps").read_text(), "allring did not carry the calls"


def share(make):
    """Gives all ranks the bytes that `make` returns on rank 0."""
    if RANK == 0:
        data = make()
        for rank in range(1, SIZE):
            SCRATCH.write_bytes(data)
            SCRATCH.rename(f"{SCRATCH}-{rank}")
        return data
    own = Path(f"{SCRATCH}-{RANK}")
    while not own.exists():
        time.sleep(0.01)
    data = own.read_bytes()
    own.unlink()
    return data


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def shared_id(nccl):
    """For the scripts that call the library through ctypes."""

    def make():
        unique_id = UniqueId()
        assert nccl.ncclGetUniqueId(ctypes.byref(unique_id)) == 0
        return bytes(unique_id)

    return UniqueId.from_buffer_copy(share(make))


def start_torch():
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device
