"""Trains with PyTorch's DistributedDataParallel on allring's libnccl, beside a one-process run.

LD_PRELOAD=target/release/libnccl.so allring run -n 2 -- python3 tests/ddp.py
"""

import copy
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
store = Path(tempfile.gettempdir()) / f"allring-ddp-{os.getppid()}"
dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=size, device_id=device)

torch.manual_seed(0)
layers = [torch.nn.Linear(512, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 512)]
alone = torch.nn.Sequential(*layers).to(device).double()
shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1)
runs = [(model, torch.optim.SGD(model.parameters(), lr=0.5)) for model in (alone, shared)]
for _ in range(20):
    batch = torch.randn(size, 16, 512, device=device, dtype=torch.float64)
    for (model, optimiser), data in zip(runs, (batch, batch[rank]), strict=True):
        optimiser.zero_grad()
        (model(data) - data).square().mean().backward()
        optimiser.step()
for expected, actual in zip(alone.parameters(), shared.parameters(), strict=True):
    torch.testing.assert_close(actual, expected)

sent, received = torch.full((1 << 20,), rank, device=device), torch.empty(1 << 20, device=device)
exchange = [
    dist.P2POp(dist.isend, sent.float(), (rank + 1) % size),
    dist.P2POp(dist.irecv, received, (rank - 1) % size),
]
for work in dist.batch_isend_irecv(exchange):
    work.wait()
assert (received == (rank - 1) % size).all()

assert "memfd:allring" in Path("/proc/self/maps").read_text(), "allring did not carry the calls"
dist.destroy_process_group()
print("DDP matches the one-process run")
