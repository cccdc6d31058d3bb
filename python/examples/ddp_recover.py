"""Data-parallel training that outlives its ranks. It prints the same hash however many are killed.

allring run -n 3 --max-restarts 2 -- python3 ddp_recover.py              # no fault
allring run -n 3 --max-restarts 2 -- python3 ddp_recover.py 0:20 2:70    # rank:step to die at

With `cuda` as an argument it trains on GPUs.
"""

import hashlib
import os
import signal
import sys
from typing import Any

import allring.torch
import torch
import torch.distributed as dist
from torch import nn

STEPS = 100

device = torch.device("cpu")
if "cuda" in sys.argv:
    device = torch.device("cuda", dist.get_node_local_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
step, is_replacement = 0, False


def catch_up() -> None:
    """Every rank takes the state of the one that is furthest on."""
    global step, is_replacement
    steps = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    steps[dist.get_rank()] = step
    dist.all_reduce(steps)
    is_replacement |= step == 0 and bool(steps.max() > 0)
    state: list[Any] = [model.state_dict(), optimiser.state_dict()]
    dist.broadcast_object_list(state, src=int(steps.argmax()), device=torch.device("cpu"))
    model.load_state_dict(state[0])
    optimiser.load_state_dict(state[1])
    step = int(steps.max())


def train() -> None:
    global step
    rank, parallel = dist.get_rank(), nn.parallel.DistributedDataParallel(model, init_sync=False)
    while step < STEPS:
        if f"{rank}:{step}" in sys.argv and not is_replacement:
            os.kill(os.getpid(), signal.SIGKILL)
        # A batch depends only on the step and the rank, so a replacement draws the same one.
        seed = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
        batch = torch.randn(64, 32, generator=seed).to(device)
        loss = nn.functional.mse_loss(parallel(batch), batch.sum(1, keepdim=True))
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        # On a GPU, a failed all-reduce shows only now. Its gradients must not be used.
        loss.item()
        allring.torch.check()
        optimiser.step()
        step += 1
    dist.barrier()


def attempt() -> None:
    dist.init_process_group("allring", init_method="allring://")
    try:
        catch_up()
        train()
    except RuntimeError:
        # DDP hides the class of an error. If the group has failed, this raises the real one.
        allring.torch.check()
        raise
    finally:
        dist.destroy_process_group()


while True:
    try:
        attempt()
        break
    except (allring.PeerLostError, allring.CancelledError) as error:
        print(f"at step {step}: {error}", flush=True)

weights = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
print(f"after {step} steps the weights hash to {hashlib.sha256(weights).hexdigest()[:16]}")
