"""One run of gpu_layouts.py: forks the ranks of the job that its argument describes, and prints
their times as JSON. A time is the median of three batches, each of which is its slowest rank's.
"""

import ctypes
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy

CALLS = ["all-reduce", "all-gather", "broadcast", "send-receive", "all-to-all", "after-compute"]
# NCCL's number for each type, and the bytes of an element.
TYPES = {"f32": (7, 4), "bf16": (9, 2)}
FORK = multiprocessing.get_context("fork")

# A kernel that takes 20 ms.
SPIN = b"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry spin() {
  .reg .u64 %end, %now;
  .reg .pred %early;
  mov.u64 %end, %globaltimer;
  add.u64 %end, %end, 20000000;
again:
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %early, %now, %end;
  @%early bra again;
  ret;
}
"""


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Library:
    """A C library whose functions return 0 for success."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)

    def __call__(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} failed with {code}")


class Rank:
    def __init__(self, job: dict[str, Any], rank: int, shared: tuple[Any, Any, Any]) -> None:
        self.rank, self.size = rank, job["hosts"] * job["each"]
        unique_id, self.barrier, self.times = shared
        self.code, self.element = TYPES[job["type"]]
        os.environ["NCCL_HOSTID"] = f"host{rank // job['each']}"
        self.cuda, self.nccl = Library("libcuda.so.1"), Library(job["library"])
        gpus, context = ctypes.c_int(), c_void_p()
        self.stream, self.comm, self.send, self.receive = (c_void_p() for _ in range(4))
        self.cuda("cuInit", 0)
        self.cuda("cuDeviceGetCount", byref(gpus))
        self.cuda("cuDevicePrimaryCtxRetain", byref(context), rank % gpus.value)
        self.cuda("cuCtxPushCurrent_v2", context)
        self.cuda("cuStreamCreate", byref(self.stream), 1)
        longest = c_size_t(max(job["sizes"]))
        for buffer in self.send, self.receive:
            self.cuda("cuMemAlloc_v2", byref(buffer), longest)
        ours = self.values(0, longest.value // self.element, rank)
        self.cuda("cuMemcpyHtoDAsync_v2", self.send, ours.ctypes, longest, self.stream)
        self.cuda("cuStreamSynchronize", self.stream)
        if rank == 0:
            self.nccl("ncclGetUniqueId", byref(unique_id))
        self.barrier.wait()
        own_id = UniqueId.from_buffer_copy(unique_id)
        self.nccl("ncclCommInitRank", byref(self.comm), self.size, own_id, rank)

    def values(self, start: int, count: int, plus: int, times: int = 1) -> numpy.ndarray:
        """Part of a sequence that repeats every 7 elements. Its sums are exact in bf16 too."""
        period = (numpy.arange(start, start + 7 * 1024) % 7 * times + plus).astype("f4").view("u4")
        bits = period if self.element == 4 else (period >> 16).astype("u2")
        return numpy.tile(bits, count // len(bits) + 1)[:count]

    def exchange(self, count: int, routes: list[tuple[int, int, int]]) -> None:
        """A route is the peer to send to, the peer to receive from, and which part to use."""
        self.nccl("ncclGroupStart")
        for to, source, part in routes:
            for name, buffer, peer in ("Send", self.send, to), ("Recv", self.receive, source):
                start = c_void_p((buffer.value or 0) + part * count * self.element)
                arguments = start, c_size_t(count), self.code, peer, self.comm, self.stream
                self.nccl(f"nccl{name}", *arguments)
        self.nccl("ncclGroupEnd")

    def prepare(self, name: str, count: int) -> tuple[Callable[[], None], numpy.ndarray]:
        """A call on a larger buffer of `count` elements, and its right output."""
        rank, size, values, part = self.rank, self.size, self.values, count // self.size

        def collective(function: str, length: int, *more: int) -> Callable[[], None]:
            arguments = self.send, self.receive, c_size_t(length), self.code, *more
            return lambda: self.nccl(function, *arguments, self.comm, self.stream)

        def from_each(start: int) -> numpy.ndarray:
            return numpy.concatenate([values(start, part, peer) for peer in range(size)])

        if name == "all-gather":
            return collective("ncclAllGather", part), from_each(0)
        if name == "broadcast":
            return collective("ncclBroadcast", count, 0), values(0, count, 0)
        if name == "send-receive":
            ring = (rank + 1) % size, (rank - 1) % size, 0
            return lambda: self.exchange(count, [ring]), values(0, count, ring[1])
        if name == "all-to-all":
            routes = [(peer, peer, peer) for peer in range(size)]
            return lambda: self.exchange(part, routes), from_each(rank * part)
        return collective("ncclAllReduce", count, 0), values(0, count, sum(range(size)), size)

    def timed(self, repeats: int, *steps: Callable[[], None]) -> float:
        self.barrier.wait()
        start = time.perf_counter()
        for step in steps * repeats:
            step()
        self.cuda("cuStreamSynchronize", self.stream)
        self.times[self.rank] = (time.perf_counter() - start) / repeats * 1e6
        self.barrier.wait()
        return float(max(self.times))

    def load_spin(self) -> Callable[[], None]:
        module, kernel = c_void_p(), c_void_p()
        self.cuda("cuModuleLoadData", byref(module), SPIN)
        self.cuda("cuModuleGetFunction", byref(kernel), module, b"spin")
        return lambda: self.cuda("cuLaunchKernel", kernel, *[1] * 6, 0, self.stream, None, None)

    def measure(self, name: str, size: int) -> float:
        call, right = self.prepare(name, size // self.element)
        output, length = numpy.empty_like(right), c_size_t(right.nbytes)
        self.cuda("cuMemsetD8Async", self.receive, 0xFF, length, self.stream)
        self.timed(1, call)
        self.cuda("cuMemcpyDtoHAsync_v2", output.ctypes, self.receive, length, self.stream)
        self.cuda("cuStreamSynchronize", self.stream)
        assert numpy.array_equal(output, right), f"{name} of {size} bytes is wrong"
        if name == "after-compute":
            spin = self.load_spin()
            self.timed(1, spin)
            return self.timed(20, spin, call) - self.timed(20, spin)
        repeats = max(1, min(100, int(30_000 / self.timed(1, call))))
        return statistics.median(self.timed(repeats, call) for _ in range(3))


def run_rank(job: dict[str, Any], number: int, shared: tuple[Any, Any, Any]) -> None:
    rank = Rank(job, number, shared)
    sizes = {name: job["sizes"][: 2 if name == "after-compute" else None] for name in job["calls"]}
    times = {name: [rank.measure(name, size) for size in sizes[name]] for name in sizes}
    rank.nccl("ncclCommDestroy", rank.comm)
    if number == 0:
        print(json.dumps(times), flush=True)


def main() -> None:
    job = json.loads(sys.argv[1])
    size = job["hosts"] * job["each"]
    shared = FORK.RawValue(UniqueId), FORK.Barrier(size, timeout=60), FORK.RawArray("d", size)
    ranks = [FORK.Process(target=run_rank, args=(job, rank, shared)) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
