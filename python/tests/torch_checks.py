"""One rank's checks of the torch.distributed backend.

    allring run -n 3 -- python torch_checks.py cpu|cuda [WORD...]

With words, only the checks whose names hold one of them run. Ranks may share a GPU.
"""

import sys
import time
from datetime import timedelta

import torch.distributed as dist
from checks import (  # noqa: F401
    collectives,
    failures,
    futures,
    groups,
    inference,
    large_messages,
    layouts,
    messages,
    streams,
    timeouts,
    tools,
    training,
)
from checks.calls import all_reduce, blocking
from checks.common import CHECKS, DEVICE, FLOATS, LAST, RANK, RANKS, SIZE, check

TIMEOUT = timedelta(seconds=40)


@check
def init_again_on_one_store():
    for members in ([0, LAST], list(RANKS)):
        dist.destroy_process_group()
        time.sleep(0.2 if RANK == 0 else 0)
        start()
        all_reduce(FLOATS, blocking)
        dist.barrier(dist.new_group(members))


def start():
    device_id = DEVICE if DEVICE.type == "cuda" else None
    dist.init_process_group(
        "allring", store=STORE, rank=RANK, world_size=SIZE, timeout=TIMEOUT, device_id=device_id
    )


STORE, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
start()
for function in CHECKS:
    if any(word in function.__name__ for word in sys.argv[2:] or [""]):
        function()
        if RANK == 0:
            print(f"{function.__name__}: right", flush=True)
dist.barrier()
dist.destroy_process_group()
