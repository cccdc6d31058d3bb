"""PyTorch's "nccl" backend: training, and the calls that training does not make."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import RANK, SIZE, assert_allring_ran, start_torch

sys.path.append(str(Path(__file__).parent.parent))
from transformer import check_training, with_ddp, with_fsdp

device = start_torch()
TOTAL = sum(range(SIZE))


def filled(count, value):
    return torch.full((count,), float(value), device=device)


def batched_send_and_receive():
    received = filled(1 << 20, -1)
    exchange = [
        dist.P2POp(dist.isend, filled(1 << 20, RANK), (RANK + 1) % SIZE),
        dist.P2POp(dist.irecv, received, (RANK - 1) % SIZE),
    ]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert (received == (RANK - 1) % SIZE).all()


def all_to_all():
    ranks = torch.arange(SIZE, device=device, dtype=torch.float32)
    received = filled(1000 * SIZE, -1)
    dist.all_to_all_single(received, (10 * RANK + ranks).repeat_interleave(1000))
    assert torch.equal(received, (10 * ranks + RANK).repeat_interleave(1000))
    dist.all_to_all_single(received, received)
    assert torch.equal(received, (10 * RANK + ranks).repeat_interleave(1000))
    received = filled(TOTAL, -1)
    dist.all_to_all_single(received, filled(RANK * SIZE, RANK), [*range(SIZE)], [RANK] * SIZE)
    assert torch.equal(received, ranks.repeat_interleave(ranks.long()))


def new_groups():
    everybody, last = dist.new_group(), dist.new_group([SIZE - 1])
    data = filled(10, RANK + 1)
    dist.all_reduce(data, dist._make_nccl_premul_sum(2.0), group=everybody)
    if RANK == SIZE - 1:
        dist.all_reduce(data, group=last)
    assert (data == 2 * (TOTAL + SIZE)).all()


def captured_graph():
    data, graph = filled(100_000, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * data
        dist.all_reduce(doubled)
    for step in range(5):
        data.fill_(RANK + step)
        graph.replay()
        dist.all_reduce(data)
        assert torch.equal(doubled, 2 * data) and (data == TOTAL + SIZE * step).all()


def reused_addresses():
    seen = []
    for step in range(6):
        data = filled((8 + step % 2) << 20, RANK + step)
        seen.append(data.data_ptr())
        dist.all_reduce(data)
        assert (data == TOTAL + SIZE * step).all()
        del data
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    assert len(set(seen)) < len(seen), "no address was reused"


for parallelise in (with_ddp, with_fsdp):
    difference = check_training(parallelise, device)
    print(f"{parallelise.__name__}: losses are within {difference:.1e} of a one-process run")
for check in (batched_send_and_receive, all_to_all, new_groups, reused_addresses, captured_graph):
    check()
    print(f"{check.__name__}: right")
assert_allring_ran()
dist.barrier()
dist.destroy_process_group()
