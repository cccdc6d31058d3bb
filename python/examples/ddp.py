"""Data-parallel training. Only the import and the backend's name differ from Gloo.

torchrun --standalone --nproc-per-node 2 ddp.py
"""

import allring.torch  # noqa: F401
import torch
import torch.distributed as dist

dist.init_process_group("allring")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(101):
    batch = torch.randn(64, 32)
    loss = torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if dist.get_rank() == 0 and step % 25 == 0:
        print(f"step {step:3}: loss {loss.item():.4f}")
dist.destroy_process_group()
