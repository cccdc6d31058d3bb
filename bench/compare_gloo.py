#!/usr/bin/env python3
"""Times all_reduce and a DDP step through torch.distributed, with allring and with tuned Gloo.

Needs torch and the allring package. Each round starts new ranks for each backend, in a new order,
so that the machine's drift falls on both alike. Ranks are pinned to cores, and Gloo's run under
SCHED_BATCH, which makes it several times faster. A time is the median over batches of the slowest
rank's mean. A ratio is Gloo's median over allring's: above 1, allring is faster.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection

import allring.torch  # noqa: F401
import torch
import torch._dynamo  # DDP imports it, which would take each rank seconds.
import torch.distributed as dist
from torch import nn

BACKENDS = ["allring", "gloo"]
SIZES = [8, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 128 << 20]
BATCHES, BATCH_SECONDS = 7, 0.05
LAYERS, WIDTH, SAMPLES = 8, 1024, 32
TARGET = 5
TIME_LIMIT_SECONDS = 300

DDP_STEP, LONE_STEP = "DDP step", "step alone"

# Microseconds, by the name of a table's row.
Times = dict[str, float]


def time_batch(call: Callable[[], object], calls: int) -> float:
    """Seconds per call on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def microseconds(call: Callable[[], object]) -> float:
    call()
    calls = 1
    while time_batch(call, calls) * calls < BATCH_SECONDS / 2:
        calls *= 2
    return 1e6 * statistics.median(time_batch(call, calls) for _ in range(BATCHES))


def time_all_reduce(size: int) -> float:
    # Zeros stay finite however often they are summed in place.
    data = torch.zeros(size // 4)
    result = microseconds(partial(dist.all_reduce, data))
    pattern, ranks = torch.arange(len(data), dtype=torch.int32) % 251, dist.get_world_size()
    dist.all_reduce(data.copy_(pattern + dist.get_rank()))
    if not torch.equal(data, (pattern * ranks + sum(range(ranks))).float()):
        sys.exit(f"all_reduce of {size} bytes gave a wrong result")
    return result


def time_training(wrap: Callable[[nn.Module], nn.Module]) -> float:
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))
    model, samples = wrap(nn.Sequential(*layers)), torch.randn(SAMPLES, WIDTH)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimiser.zero_grad()
        model(samples).square().mean().backward()
        optimiser.step()

    return microseconds(step)


def be_rank(backend: str, rank: int, ranks: int, store: str, results: Connection) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    if backend == "gloo":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), ranks, rank)
    times = {str(size): time_all_reduce(size) for size in SIZES}
    times[DDP_STEP] = time_training(nn.parallel.DistributedDataParallel)
    times[LONE_STEP] = time_training(lambda model: model)
    dist.destroy_process_group()
    if rank == 0:
        results.send(times)


def measure(backend: str, ranks: int) -> Times:
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            fork.Process(
                target=be_rank, args=(backend, rank, ranks, f"{folder}/store", theirs), daemon=True
            )
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIME_LIMIT_SECONDS)
            if process.exitcode != 0:
                sys.exit(f"a rank of {backend} failed or ran out of time")
    times: Times = ours.recv()
    return times


def print_row(name: str, rounds: dict[str, list[Times]]) -> float:
    """Prints one measurement, and returns its ratio."""
    ours, theirs = ([times[name] for times in rounds[backend]] for backend in BACKENDS)
    ratio = statistics.median(theirs) / statistics.median(ours)
    each = [gloo / allring for gloo, allring in zip(theirs, ours, strict=True)]
    columns = (f"{statistics.median(times):>11.1f}" for times in (ours, theirs))
    print(f"{name:>10}", *columns, f"{ratio:>7.2f}  {min(each):.2f} to {max(each):.2f}")
    return ratio


def print_table(rounds: dict[str, list[Times]]) -> None:
    print(f"{'bytes':>10}", *(f"{name:>11}" for name in BACKENDS), "  ratio  range over rounds")
    mean = statistics.geometric_mean([print_row(str(size), rounds) for size in SIZES])
    print(f"times in microseconds; geometric mean of the ratios: {mean:.2f} (target {TARGET})")
    print(f"\ntraining {LAYERS} layers of {WIDTH} x {WIDTH} on {SAMPLES} samples a rank:")
    print_row(DDP_STEP, rounds)
    print_row(LONE_STEP, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.ranks < 1 or options.rounds < 1:
        parser.error("--ranks and --rounds must be at least 1")

    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    rounds: dict[str, list[Times]] = {backend: [] for backend in BACKENDS}
    for number in range(1, options.rounds + 1):
        print(f"round {number} of {options.rounds}", file=sys.stderr)
        for backend in random.sample(BACKENDS, len(BACKENDS)):
            rounds[backend].append(measure(backend, options.ranks))
    print_table(rounds)


if __name__ == "__main__":
    main()
