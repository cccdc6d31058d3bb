"""Suspending gives back to the driver what the statistics say, and a graph works afterwards."""

import ctypes

import cupy
from common import RANK, SIZE, assert_allring_ran, shared_id

COUNT, FLOAT, SUM, SUSPEND_MEM = 1 << 22, 7, 0, 1
nccl = ctypes.CDLL(None)


def statistic(number):
    value = ctypes.c_uint64()
    assert nccl.ncclCommMemStats(comm, number, ctypes.byref(value)) == 0
    return value.value


def barrier():
    """On host memory, which works while the communicator is suspended."""
    word = ctypes.byref(ctypes.c_float())
    assert nccl.ncclAllReduce(word, word, ctypes.c_size_t(1), FLOAT, SUM, comm, None) == 0


def free_bytes():
    barrier()
    free = cupy.cuda.runtime.memGetInfo()[0]
    barrier()
    return free


def enqueue():
    ours, theirs = (ctypes.c_void_p(each.data.ptr) for each in (data, received))
    count, on = ctypes.c_size_t(COUNT), ctypes.c_void_p(stream.ptr)
    assert nccl.ncclAllReduce(ours, ours, count, FLOAT, SUM, comm, on) == 0
    nccl.ncclGroupStart()
    nccl.ncclSend(ours, count, FLOAT, (RANK + 1) % SIZE, comm, on)
    nccl.ncclRecv(theirs, count, FLOAT, (RANK - 1) % SIZE, comm, on)
    assert nccl.ncclGroupEnd() == 0


gpus = cupy.cuda.runtime.getDeviceCount()
cupy.cuda.Device(RANK % gpus).use()
comm, stream = ctypes.c_void_p(), cupy.cuda.Stream(non_blocking=True)
unique_id = shared_id(nccl)
assert nccl.ncclCommInitRank(ctypes.byref(comm), SIZE, unique_id, RANK) == 0
with stream:
    data, received = cupy.ones((2, COUNT), cupy.float32)
    stream.begin_capture()
    enqueue()
    graph = stream.end_capture()
    for value in 1, 2, 3:
        data.fill(value)
        graph.launch(stream)
        assert (received == value * SIZE).all()
        before = free_bytes()
        assert nccl.ncclCommSuspend(comm, SUSPEND_MEM) == 0
        freed, sharers = free_bytes() - before, len(range(RANK % gpus, SIZE, gpus))
        assert freed >= sharers * statistic(0) > 0, (freed, statistic(0))
        assert nccl.ncclCommResume(comm) == 0
print(f"suspending freed {freed // sharers >> 20} MiB a rank, and {statistic(2) >> 10} KiB stayed")
assert_allring_ran()
assert nccl.ncclCommDestroy(comm) == 0
