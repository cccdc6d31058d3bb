#!/usr/bin/env python3
"""Times the end of a tensor-parallel layer in a CUDA graph: all-reduce, add the residual, RMSNorm.

    allring run -n 2 -- python3 bench/tensor_parallel.py      # under MPS, if ranks share a GPU

It uses bf16 and a hidden size of 8,192. The peer is the better of the one-shot and two-shot kernels
of PyTorch's symmetric memory, followed by one Triton kernel for the residual and the norm. A ratio
is the peer's time over allring's on a window. With `layers` it also times the row-parallel layer.
"""

import os
import statistics
import sys
from collections.abc import Callable
from functools import partial

os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"

import allring
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import triton
import triton.language as tl
from allring.torch import RowParallelLinear, all_reduce_rms_norm, register_window
from torch import Tensor

HIDDEN, CALLS, ROUNDS, TOKENS = 8192, 50, 7, (1, 32, 128, 2048)

Step = Callable[[], object]


@triton.jit  # type: ignore[misc]
def add_and_norm(x, residual, weight, out, HIDDEN: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.arange(0, HIDDEN)
    at = tl.program_id(0) * HIDDEN + column
    total = tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)
    tl.store(residual + at, total)
    factor = tl.rsqrt(tl.sum(total * total) / HIDDEN + 1e-6)
    tl.store(out + at, total * factor * tl.load(weight + column))


def microseconds(steps: dict[str, Step]) -> dict[str, float]:
    """The slowest rank's median, over rounds that each replay every step's graph."""
    graphs = {name: torch.cuda.CUDAGraph() for name in steps}
    for name, step in steps.items():
        step()
        with torch.cuda.graph(graphs[name]):
            for _ in range(CALLS):
                step()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            dist.barrier()
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / CALLS)
    medians = torch.tensor([statistics.median(each) for each in times.values()])
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return dict(zip(steps, medians.tolist(), strict=True))


def show(title: str, times: dict[str, float], ratio: float) -> None:
    if dist.get_rank() == 0:
        columns = "  ".join(f"{name} {time:7.1f}" for name, time in times.items())
        print(f"{dist.get_world_size()} ranks, {title:22} {columns}  ratio {ratio:.2f}", flush=True)


def time_the_end(tokens: int, device: torch.device, group: str) -> None:
    shape, dtype = (tokens, HIDDEN), torch.bfloat16
    plain, residual, out = torch.randn(3, *shape, device=device, dtype=dtype)
    weight = torch.ones(HIDDEN, device=device, dtype=dtype)
    theirs = symmetric.empty(*shape, device=device, dtype=dtype).copy_(plain)
    symmetric.rendezvous(theirs, group)  # type: ignore[arg-type]
    ours = allring.empty(shape, dtype, cuda_device=device.index).copy_(plain)
    peers: dict[str, Callable[[], Tensor]] = {
        "one-shot": partial(torch.ops.symm_mem.one_shot_all_reduce, theirs, "sum", group),
        "two-shot": partial(torch.ops.symm_mem.two_shot_all_reduce_, theirs, "sum", group),
    }

    def then_norm(total: Callable[[], Tensor]) -> None:
        add_and_norm[(tokens,)](total(), residual, weight, out, HIDDEN, num_warps=16)

    buffers = {"window": ours, "ordinary": plain}
    sums: dict[str, Step] = {name: partial(dist.all_reduce, x) for name, x in buffers.items()}
    fused: dict[str, Step] = {
        name: partial(all_reduce_rms_norm, x, residual, weight) for name, x in buffers.items()
    }
    sums |= peers
    fused |= {name: partial(then_norm, total) for name, total in peers.items()}
    with register_window(ours):
        for title, steps in ("sum", sums), ("with the norm", fused):
            # Repeated sums overflow.
            for x in ours, plain, theirs:
                x.normal_()
            times = microseconds(steps)
            show(
                f"{tokens} tokens, {title}",
                times,
                min(map(times.__getitem__, peers)) / times["window"],
            )


def time_the_layer(tokens: int, device: torch.device) -> None:
    """Beside one matrix product and an all-reduce in bf16."""
    weight = torch.randn(HIDDEN, HIDDEN, device=device, dtype=torch.bfloat16)
    layer, own = RowParallelLinear(weight), weight.chunk(dist.get_world_size(), 1)[0].contiguous()
    x = torch.randn(tokens, own.shape[1], device=device, dtype=torch.bfloat16)
    times = microseconds(
        {"usual": lambda: dist.all_reduce(x @ own.T), "in pieces": lambda: layer(x)}
    )
    show(f"{tokens} tokens", times, times["usual"] / times["in pieces"])


def main() -> None:
    dist.init_process_group("allring")
    device = torch.device("cuda", dist.get_node_local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    peer_group = dist.new_group(backend="gloo")
    assert isinstance(peer_group, dist.ProcessGroup)
    for tokens in TOKENS:
        time_the_end(tokens, device, peer_group.group_name)
    for tokens in TOKENS if sys.argv[1:] == ["layers"] else ():
        time_the_layer(tokens, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
