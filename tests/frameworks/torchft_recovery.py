"""torchft's own manager on allring's group. Replica 1 is killed, replaced, and healed by a peer."""

import os
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from allring.torch.torchft import ProcessGroupAllring
from regression import make_loader, make_model
from torchft.coordination import LighthouseServer

STEPS, KILL_AT = 12, 5


def train(replica: int, lighthouse: str, is_doomed: bool) -> None:
    model, store = make_model(), dist.TCPStore("127.0.0.1", 0, is_master=True)
    manager = torchft.Manager(
        pg=ProcessGroupAllring(timeout=timedelta(seconds=60)),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        quorum_timeout=timedelta(seconds=200),
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica_{replica}",
        hostname="127.0.0.1",
    )
    parallel, batches = torchft.DistributedDataParallel(manager, model), list(make_loader())
    optimiser = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
    while manager.current_step() < STEPS:
        optimiser.zero_grad()
        if is_doomed and manager.current_step() == KILL_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        inputs, targets = batches[manager.current_step() % len(batches)]
        torch.nn.functional.mse_loss(parallel(inputs[replica::2]), targets[replica::2]).backward()
        optimiser.step()
    torch.save(model.state_dict(), f"weights-{replica}")
    manager.shutdown()


def run(kills: bool) -> list[dict[str, torch.Tensor]]:
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2, heartbeat_timeout_ms=2000)
    command = [sys.executable, __file__, lighthouse.address()]
    with subprocess.Popen([*command, "0", "spared"]) as survivor:
        if kills:
            assert subprocess.run([*command, "1", "doomed"]).returncode == -signal.SIGKILL
        subprocess.run([*command, "1", "spared"], check=True)
    assert survivor.returncode == 0
    lighthouse.shutdown()
    return [torch.load(Path(f"weights-{replica}")) for replica in (0, 1)]


if sys.argv[1:]:
    train(int(sys.argv[2]), sys.argv[1], sys.argv[3] == "doomed")
else:
    first, *others = run(kills=False) + run(kills=True)
    assert all(torch.equal(first[name], each[name]) for each in others for name in first)
    assert not any(map(torch.equal, first.values(), make_model().state_dict().values()))
