"""A config's maxCTAs bounds a communicator's blocks, and a split inherits it or has its own."""

import ctypes
import os
import re
from pathlib import Path

import cupy
from common import RANK, SCRATCH, SIZE, assert_allring_ran, shared_id

COUNT, FLOAT, SUM, UNSET = 1 << 22, 7, 0, -(2**31)
LOG = Path(f"{SCRATCH}-log-{RANK}")
os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="TUNING", NCCL_DEBUG_FILE=str(LOG))
nccl = ctypes.CDLL(None)


class Config(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        *((name, ctypes.c_int) for name in ("blocking", "cgaClusterSize", "minCTAs", "maxCTAs")),
    )


def config(max_ctas):
    fields = ctypes.sizeof(Config), 0xCAFEBEEF, 22800, UNSET, UNSET, UNSET, max_ctas
    return ctypes.byref(Config(*fields))


def blocks_taken(comm):
    data = cupy.ones(COUNT, cupy.float32)
    start = ctypes.c_void_p(data.data.ptr)
    assert nccl.ncclAllReduce(start, start, ctypes.c_size_t(COUNT), FLOAT, SUM, comm, None) == 0
    assert (data == SIZE).all()
    return int(re.findall(r"on (\d+) blocks", LOG.read_text())[-1])


cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()
world, unique_id = ctypes.c_void_p(), shared_id(nccl)
own = config(5 + RANK)
assert nccl.ncclCommInitRankConfig(ctypes.byref(world), SIZE, unique_id, RANK, own) == 0
assert blocks_taken(world) == 5
for given, expected in [(None, 5), (config(2), 2), (config(7), 7)]:
    part = ctypes.c_void_p()
    assert nccl.ncclCommSplit(world, 0, RANK, ctypes.byref(part), given) == 0
    assert blocks_taken(part) == expected
    assert nccl.ncclCommDestroy(part) == 0
assert_allring_ran()
assert nccl.ncclCommDestroy(world) == 0
LOG.unlink()
print("maxCTAs: right")
