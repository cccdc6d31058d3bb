"""The torch.distributed backend, between real processes."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from torch import __version__ as torch_version

CHECKS = Path(__file__).with_name("torch_checks.py")
PYTHON = [sys.executable, "-W", "ignore::FutureWarning"]
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

needs_backend_class = pytest.mark.skipif(torch_version < "2.14", reason="needs PyTorch 2.14")

PRELUDE = """
import os, signal, sys
import allring.torch, torch, torch.distributed as dist
store, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("allring", f"file://{store}", rank=rank, world_size=size)
"""


@contextmanager
def started(*command):
    """The process ends with the block, as do its children."""
    with subprocess.Popen(
        command,
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def run_ranks(folder, script, size=2, **variables):
    """Each rank's status and output. There is no launcher to end one when the other fails."""
    settings = [f"{name}={value}" for name, value in variables.items()]
    command = ["env", *settings, *PYTHON, "-c", PRELUDE + script, folder / "store"]
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(*command, str(n), str(size))) for n in range(size)]
        outputs = [process.communicate(timeout=60)[0] for process in ranks]
        return [process.returncode for process in ranks], outputs


@pytest.mark.parametrize("ranks", [2, 3])
def test_checks_on_cpu(ranks):
    launcher = [sys.executable, "-m", "allring", "run", "-n", str(ranks), "--"]
    with started(*launcher, *PYTHON, CHECKS, "cpu") as job:
        output, _ = job.communicate(timeout=180)
    assert job.returncode == 0, output
    sources = "".join(file.read_text() for file in [CHECKS, *CHECKS.parent.glob("checks/*.py")])
    assert output.count(": right") == sources.count("@check\n"), output


def test_ddp_names_a_killed_rank(tmp_path):
    script = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for step in range(5):
    loss = model(torch.ones(4)).sum()
    if (rank, step) == (1, 3):
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
"""
    statuses, outputs = run_ranks(tmp_path, script)
    assert statuses == [1, -signal.SIGKILL], outputs
    assert "PeerLostError" in outputs[0] and "rank 1 (pid" in outputs[0], outputs[0]


def test_a_rank_exits_with_a_future_outstanding(tmp_path):
    script = """
if rank == 0:
    dist.irecv(torch.ones(1), 1).get_future()
    sys.exit(3)
try:
    dist.recv(torch.ones(1), 0)
except allring.Error as error:
    print(error.peers)
"""
    statuses, outputs = run_ranks(tmp_path, script)
    assert statuses == [3, 0] and "(0,)" in outputs[1], outputs


def test_a_rank_that_exits_first_finishes_its_collective(tmp_path):
    script = """
import time
dist.barrier()
data = torch.ones(100_000, 2)[:, 0]
if rank == 0:
    dist.irecv(torch.ones(1), 1).get_future()
    dist.all_reduce(data, async_op=True).get_future()
else:
    time.sleep(1)
    dist.all_reduce(data)
    print("sum", data[-1].item())
"""
    statuses, outputs = run_ranks(tmp_path, script)
    assert statuses == [0, 0] and "sum 2.0" in outputs[1], outputs


@needs_backend_class
def test_shrink_group_carries_on_without_a_killed_rank(tmp_path):
    script = """
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    dist.all_reduce(torch.ones(1))
except allring.PeerLostError as error:
    dist.shrink_group(list(error.peers), shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
dist.all_reduce(data := torch.tensor(10**rank))
print("sum", data.item(), "on rank", dist.get_rank(), "of", dist.get_world_size())
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))(torch.ones(4)).sum().backward()
dist.destroy_process_group()
"""
    statuses, outputs = run_ranks(tmp_path, script, size=3)
    assert statuses == [0, -signal.SIGKILL, 0], outputs
    assert "sum 101 on rank 0 of 2" in outputs[0] and "sum 101 on rank 1 of 2" in outputs[2]


@needs_backend_class
def test_debug_wrapper_and_flight_recorder(tmp_path):
    script = """
import gc, json
gc.collect()
dist.barrier()
dist.all_reduce(torch.ones(7))
allring.torch.check()
dump = torch._C._distributed_c10d._dump_fr_trace_json
trace = json.loads(dump(backend="allring") if "backend" in dump.__doc__ else dump())
print([entry["profiling_name"] for entry in trace["entries"] if entry["input_sizes"] == [[7]]])
dist.all_reduce(torch.ones((2, 3) if rank else (3, 2)))
"""
    variables = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "TORCH_FR_BUFFER_SIZE": 100}
    statuses, outputs = run_ranks(tmp_path, script, **variables)
    assert statuses == [1, 1], outputs
    for output in outputs:
        assert re.search("'(c10d|allring):all_?reduce'", output), output
        assert "Detected mismatch" in output, output


@needs_backend_class
def test_the_examples_logits_have_the_same_bits_on_any_number_of_ranks():
    example, lines = CHECKS.parents[1] / "examples/same_logits.py", set()
    for ranks in "1248":
        with started(
            sys.executable, "-m", "allring", "run", "-n", ranks, "--", *PYTHON, example
        ) as job:
            output, _ = job.communicate(timeout=180)
        assert job.returncode == 0, output
        lines.add(re.search(r"deviation (\S+) and SHA-256 (\w+)", output).groups())
    [(deviation, _)] = lines
    assert 0.5 < float(deviation) < 2
