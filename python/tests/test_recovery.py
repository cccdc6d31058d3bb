"""Jobs that grow, or whose ranks are replaced."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import allring
import numpy as np
import pytest
from test_torch import PYTHON, needs_backend_class, started
from thread_ranks import on_threads

EXAMPLE = Path(__file__).parents[1] / "examples" / "ddp_recover.py"


def run(ranks, restarts, *program):
    launcher = [sys.executable, "-m", "allring", "run", "-n", str(ranks)]
    with started(*launcher, "--max-restarts", str(restarts), "--", *PYTHON, *program) as job:
        output = job.communicate(timeout=200)[0]
    assert job.returncode == 0, output
    return output


def test_an_encrypted_communicator_grows_and_is_suspended():
    id, options = allring.unique_id(), {"encrypt": True, "transport": "tcp", "timeout": 60}

    def use(comm):
        with comm:
            comm.suspend()
            assert comm.memory_stats() == allring.MemoryStats(0, 0, is_suspended=True)
            comm.resume()
            comm.all_reduce(total := np.array([comm.rank]))
            return comm.rank, total[0], comm.recovery

    with ThreadPoolExecutor(1) as pool:
        newcomer = pool.submit(lambda: use(allring.Communicator(id, 2, 3, **options)))
        members = on_threads(2, lambda comm: use(comm.grow(id, 3)), **options)
    assert [*members, newcomer.result()] == [(rank, 3, None) for rank in range(3)]


def test_survivors_and_a_replacement_are_told_the_same():
    script = """
import allring, os, signal
comm = allring.Communicator.from_env()
if comm.recovery is None:
    for _ in range(3):
        comm.barrier()
    if comm.rank == 0:
        for peer in 1, 2:
            comm.receive(bytearray(1), peer)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        comm.send(bytearray(1), 0)
        comm.barrier()
    except (allring.PeerLostError, allring.CancelledError):
        comm = comm.recover()
print(comm.recovery)
comm.barrier()
"""
    assert run(3, 1, "-c", script).count("replaced=[0], completed=3,") == 3


@pytest.mark.parametrize("leaver", [0, 1])
def test_nobody_waits_for_a_rank_that_has_ended_for_good(leaver):
    script = f"""
import allring, pytest
comm = allring.Communicator.from_env()
comm.barrier()
if comm.rank != {leaver}:
    with pytest.raises(allring.DeadlineError, match="rank {leaver} .* will not be replaced"):
        comm.recover()
"""
    run(2, 1, "-c", script)


@pytest.mark.timeout(400)
def test_ddp_ends_with_the_same_bits_through_kills():
    outputs = [run(3, 2, EXAMPLE), run(3, 2, EXAMPLE, "0:20", "2:70")]
    assert [output.count("is replaced") for output in outputs] == [0, 2]
    hashes = re.findall(r"after 100 steps the weights hash to (\w+)", "".join(outputs))
    assert len(hashes) == 6 and len(set(hashes)) == 1, outputs


@needs_backend_class
def test_reconfigure_changes_the_ranks_and_the_size(tmp_path):
    script = """
import os, signal, sys
import allring.torch, pytest, torch, torch.distributed as dist
me, store = int(sys.argv[2]), dist.FileStore(sys.argv[1])
dist.init_process_group("allring", store=store, rank=me, world_size=3, enable_reconfigure=True)
assert dist._supports_reconfigure()
with pytest.raises(allring.InvalidArgumentError, match="reconfigure"):
    dist.barrier()
store.set(f"handle {me}", dist._get_reconfigure_handle())

def reconfigure(uuid, members, collect=list):
    dist._reconfigure(uuid, collect(store.get(f"handle {n}").decode() for n in members)).wait()
    assert (dist.get_rank(), dist.get_world_size()) == (members.index(me), len(members))
    dist.broadcast(last := torch.tensor([me]), src=len(members) - 1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([[6.0 * me]])).backward()
    assert (last, model.module.weight.grad) == (members[-1], 6 * sum(members) / len(members))
    store.set(f"done {uuid} {me}", "")
    store.wait([f"done {uuid} {n}" for n in members])

if me < 2:
    reconfigure(1, [0, 1], set)
reconfigure(2, [2, 0, 1])
if me == 0:
    os.kill(os.getpid(), signal.SIGKILL)
with pytest.raises(allring.Error):
    dist.barrier()
reconfigure(3, [1, 2])
dist.destroy_process_group()
"""
    command = [*PYTHON, "-c", script, tmp_path / "store"]
    with started(*command, "0") as one, started(*command, "1") as two:
        with started(*command, "2") as three:
            outputs = [each.communicate(timeout=100)[0] for each in (one, two, three)]
    assert [each.returncode for each in (one, two, three)] == [-9, 0, 0], outputs
