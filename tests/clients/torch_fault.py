"""Rank 1 is killed, or passes another shape, while rank 0 waits in an all-reduce."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from common import RANK, start_torch

weights = torch.zeros(1000, device=start_torch(), requires_grad=True)
optimiser = torch.optim.SGD([weights], lr=1)
for step in range(3):
    weights.grad = gradient = torch.ones_like(weights)
    if step == 2 and RANK == 1:
        time.sleep(0.5)
        print(f"fault at {time.time()}", flush=True)
        if sys.argv[1] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = gradient[1:]
    try:
        if work := dist.all_reduce(gradient, async_op=sys.argv[2] == "async"):
            work.wait()
    except dist.DistError as error:
        sys.exit(f"raised: {error}")
    optimiser.step()
    print(f"step {step} gave {weights[0].item()}", flush=True)
