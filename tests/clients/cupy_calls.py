"""CuPy's NcclCommunicator, on memory from its pool, from cudaMallocAsync and from the host."""

import pickle

import cupy
import numpy as np
from common import RANK, SIZE, assert_allring_ran, share
from cupy.cuda import nccl

COUNT, FLOAT, SUM = 50_000, nccl.NCCL_FLOAT32, nccl.NCCL_SUM
cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()
unique_id = pickle.loads(share(lambda: pickle.dumps(nccl.get_unique_id())))
comm, random = nccl.NcclCommunicator(SIZE, unique_id, RANK), np.random.default_rng(0)


def exchange(source, target):
    nccl.groupStart()
    comm.send(source, COUNT, FLOAT, (RANK + 1) % SIZE, 0)
    comm.recv(target, COUNT, FLOAT, (RANK - 1) % SIZE, 0)
    nccl.groupEnd()


# Each has a call on two addresses, and its result from the arrays of all ranks.
CHECKS = [
    (lambda *pair: comm.allReduce(*pair, SIZE * COUNT, FLOAT, SUM, 0), lambda all: all.sum(0)),
    (lambda *pair: comm.reduceScatter(*pair, COUNT, FLOAT, SUM, 0), lambda all: all.sum(0)[RANK]),
    (lambda *pair: comm.allGather(*pair, COUNT, FLOAT, 0), lambda all: all[:, 0]),
    (lambda *pair: comm.broadcast(*pair, COUNT, FLOAT, 1, 0), lambda all: all[1, 0]),
    (exchange, lambda all: all[RANK - 1, 0]),
]
MEMORIES = {"pool": cupy.cuda.MemoryPool().malloc, "async": cupy.cuda.malloc_async, "host": None}
for memory, allocator in MEMORIES.items():
    cupy.cuda.set_allocator(allocator)
    arrays = cupy if allocator else np
    for call, result in 2 * CHECKS:
        data = random.integers(-1000, 1000, (SIZE, SIZE, COUNT), np.int16).astype(np.float32)
        pair = arrays.asarray(data[RANK]), arrays.zeros(result(data).shape, np.float32)
        call(*(array.data.ptr if allocator else array.ctypes.data for array in pair))
        np.testing.assert_array_equal(cupy.asnumpy(pair[1]), result(data))
    print(f"{memory} memory: right")
comm.check_async_error()
assert_allring_ran()
comm.destroy()
