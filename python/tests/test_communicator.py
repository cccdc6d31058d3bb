"""The calls, on each kind of array, between threads and between processes."""

import array
import gc
import multiprocessing
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import allring
import numpy as np
import pytest
import torch
from thread_ranks import on_threads

COMMAND = [sys.executable, "-m", "allring"]


def launch(size, *program, **keywords):
    command = [*COMMAND, "run", "-n", str(size), "--", sys.executable, *program]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "i8", "c8"])
def test_every_call_matches_numpy(random, dtype, wrap, started):
    count = int(random.integers(1, 40_000))
    noise = 50 * random.standard_normal((2, 3, 3 * count)).clip(-2, 2)
    every = (noise[0] + 1j * noise[1] if dtype == "c8" else noise[0]).astype(dtype)
    total, parts = (every[0] + every[1]) + every[2], every.reshape(3, 3, count)
    counts = [count, 0, 2 * count]

    def body(comm):
        rank, own = comm.rank, every[comm.rank]

        def check(name, data, expected, **keywords):
            out = wrap(np.zeros_like(expected))
            result = getattr(comm.start if started else comm, name)(wrap(data), out, **keywords)
            assert (result.wait() if started else result) is None
            np.testing.assert_array_equal(np.asarray(out), expected, name)

        check("all_reduce", own, total)
        check("all_reduce", own, 2 * total, op=allring.PreMulSum(2))
        check("reduce", own, total * (rank == 2), root=2)
        check("all_gather", own, every)
        check(
            "all_gather", own[: counts[rank]], np.r_[parts[0, 0], every[2, :-count]], counts=counts
        )
        check("gather", own, every * (rank == 1), root=1)
        check("scatter", own, parts[2, rank], root=2)
        joined = np.r_[parts[0, 0], every[2, :-count]]
        for root in (0, 1):
            check("gather", own[: counts[rank]], joined * (rank == root), root=root, counts=counts)
            part = np.split(every[root], [count, count])[rank]
            check("scatter", own, part, root=root, counts=np.array(counts))
        check("reduce_scatter", own, total.reshape(3, -1)[rank])
        check("reduce_scatter", own, np.split(total, [count, count])[rank], counts=counts)
        check("all_to_all", own, parts[:, rank])
        uneven = np.split(every, [count, count], axis=1)[rank].copy()
        check("all_to_all", own, uneven, send_counts=counts, receive_counts=3 * [counts[rank]])
        comm.broadcast(data := wrap(own), root=1)
        np.testing.assert_array_equal(np.asarray(data), every[1])
        with comm.group() as group:
            group.send(own, (rank + 1) % 3, tag=7)
            group.receive(data, (rank - 1) % 3, tag=7)
        np.testing.assert_array_equal(np.asarray(data), every[rank - 1])
        comm.finalize()

    on_threads(3, body)


def test_other_kinds_of_array_are_used_in_place():
    def body(comm):
        arrays = [
            bytearray([comm.rank + 1]),
            array.array("H", [comm.rank + 1]),
            np.full((), comm.rank + 1, np.float16),
            torch.full((1, 1), comm.rank + 1, dtype=torch.bfloat16),
            torch.tensor([9.0, comm.rank + 1]).to(torch.float8_e4m3fn)[1:],
        ]
        for data in arrays:
            comm.all_reduce(data)
        comm.all_reduce(flags := np.array([True, comm.rank == 0]), op="and")
        comm.all_reduce(np.empty((0, 3)))
        comm.all_gather(bytes([comm.rank]), both := bytearray(2))
        assert (flags.tolist(), both) == ([True, False], b"\0\1")
        return [data.item() if hasattr(data, "item") else data[0] for data in arrays]

    assert on_threads(2, body) == 2 * [5 * [3]]


class OnlyDlpack:
    """Hides an array's buffer protocol. Before DLPack 1.0 there was no `max_version`."""

    def __init__(self, data, versioned):
        self.__dlpack_device__ = data.__dlpack_device__
        self.__dlpack__ = data.__dlpack__ if versioned else lambda: data.__dlpack__()


@pytest.mark.parametrize("versioned", [False, True])
def test_dlpack_takes_each_type_and_any_stride_on_an_axis_of_one(random, versioned):
    numbers = random.integers(0, 50, (2, 5))
    kinds = "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()

    def body(comm):
        for kind in kinds:
            data = numbers[comm.rank].astype(kind)
            view = np.lib.stride_tricks.as_strided(
                data, (1, 5, 1), np.array([7, 1, 3]) * data.itemsize
            )
            comm.all_reduce(OnlyDlpack(view, versioned))
            comm.all_reduce(OnlyDlpack(np.empty((3, 0), kind).T, versioned))
            assert (data == numbers.sum(0)).all(), kind

    on_threads(2, body)


FLOATS = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "text"),
    [
        ([b"1234"], {}, ValueError, "output is read-only"),
        ([OnlyDlpack(np.frombuffer(b"1234", "u1"), True)], {}, ValueError, "output is read-only"),
        ([FLOATS, np.zeros(3, np.float32)], {}, ValueError, "4 elements, but the output has 3"),
        ([FLOATS, np.zeros(4, np.int32)], {}, ValueError, "differ in type"),
        ([FLOATS[:3], FLOATS[1:]], {}, ValueError, "overlap"),
        ([FLOATS[::2]], {}, ValueError, "not contiguous"),
        ([np.zeros((4, 3), order="F")[:2]], {}, ValueError, "not contiguous"),
        ([np.frombuffer(b"1234", "u1").reshape(2, 2).T], {}, ValueError, "output is read-only"),
        ([FLOATS[:1], 0.0], {}, TypeError, r"output \(float\) has neither"),
        ([2**63], {"op": "max"}, ValueError, "might not fit"),
        ([1j], {"op": "max"}, TypeError, "complex"),
        ([1], {"op": "mean"}, ValueError, "'mean' is not sum"),
        ([torch.zeros(2, 3).T], {}, ValueError, "not contiguous"),
        ([torch.zeros(1).expand(5)], {}, ValueError, "not contiguous"),
        ([torch.zeros(2, requires_grad=True)], {}, TypeError, "detach"),
        ([np.zeros(2, ">f4")], {}, TypeError, "not supported"),
        ([np.zeros(2, object)], {}, TypeError, "not supported"),
        ([[1.0, 2.0]], {}, TypeError, r"\(list\) has neither"),
        ([None], {}, ValueError, "needs an array"),
        ([np.zeros(2, bool)], {}, TypeError, "sum is not defined for booleans"),
        ([np.zeros(2, complex)], {"op": "max"}, TypeError, "complex"),
        ([FLOATS], {"op": "mean"}, ValueError, "'mean' is not sum"),
        ([np.zeros(2, int)], {"op": allring.PreMulSum(0.5)}, ValueError, "scaled by 0.5"),
    ],
)
def test_bad_arguments_are_refused_and_harm_nothing(arguments, keywords, error, text):
    [comm] = allring.Communicator.local(1)
    for calls in (comm, comm.start):
        with pytest.raises(error, match=text) as caught:
            calls.all_reduce(*arguments, **keywords)
        assert isinstance(caught.value, allring.Error)
    comm.barrier()


def test_bad_set_up_is_named():
    for make, text in [
        (lambda: allring.Communicator(b"short", 0, 1), "128 bytes"),
        (lambda: allring.Communicator(allring.unique_id(interfaces="lo"), -1, 1), "cannot be -1"),
        (lambda: allring.Communicator.local(10**12), "1 to 4096"),
        (lambda: allring.Communicator.local(1, transport="pigeon"), "pigeon"),
        (lambda: allring.Communicator.local(1, timout=1), "timout"),
        (lambda: allring.Communicator.local(1, timeout=float("nan")), "above zero"),
    ]:
        with pytest.raises(allring.InvalidArgumentError, match=text):
            make()
    with allring.Communicator.local(1)[0] as comm:
        pass
    with pytest.raises(allring.InvalidArgumentError, match="closed"):
        comm.barrier()


def test_errors_carry_their_ranks_even_through_pickle():
    def body(comm):
        with pytest.raises(allring.MismatchError, match=r"1 x f64.*2 x f64") as caught:
            comm.all_reduce(np.zeros(comm.rank + 1))
        copy = pickle.loads(pickle.dumps(caught.value))
        return copy.rank, copy.peers

    assert on_threads(2, body) == [(0, (0, 1)), (1, (0, 1))]
    ranks = allring.Communicator.local(2, timeout=0.3)
    with pytest.raises(TimeoutError) as caught:
        ranks[0].barrier()
    assert caught.value.peers == (1,) and "timed out" in str(ranks[0].health())


def test_a_request_holds_its_array_and_can_be_cancelled():
    zero, one = allring.Communicator.local(2, timeout=60)
    unwanted = one.start.receive(np.zeros(1), 0, tag=5)
    data = np.arange(100_000.0)
    held, sending = weakref.ref(data), zero.start.send(data, 1)
    del data
    gc.collect()
    assert held() is not None and not sending.done()
    unwanted.cancel()
    with pytest.raises(allring.CancelledError):
        unwanted.wait()
    assert one.receive(out := np.zeros(100_000), None) == 0 and out[-1] == 99_999
    sending.wait()
    gc.collect()
    assert held() is None


def test_split_orders_by_key():
    def body(comm):
        part = comm.split(None if comm.rank == 1 else 0, -comm.rank)
        return part and (part.rank, part.size)

    assert on_threads(3, body) == [(1, 2), None, (0, 2)]


@pytest.mark.parametrize("waits", ["call", "request", "init", "split"])
def test_ctrl_c_interrupts_a_wait(waits):
    ranks = allring.Communicator.local(2, timeout=60)
    wait = {
        "call": ranks[0].barrier,
        "request": lambda: ranks[0].start.receive(bytearray(1), 1).wait(),
        "init": lambda: allring.Communicator(allring.unique_id(interfaces="lo"), 0, 2, timeout=60),
        "split": lambda: ranks[0].split(0),
    }[waits]
    # The timer can only run if the wait has released the interpreter's lock.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        wait()
    signal.signal(signal.SIGINT, previous)
    assert caught.value.__context__ is None


SURVIVOR = """
import os, sys, array, ctypes, allring
assert "numpy" not in sys.modules and "torch" not in sys.modules
comm = allring.Communicator.from_env(peer_timeout=1)
if comm.rank == 2:
    ctypes.PyDLL(None).sleep(3)  # holds the interpreter's lock
comm.barrier()
if comm.rank == 1:
    comm.receive(bytearray(1), 0), comm.receive(bytearray(1), 2)
    os._exit(0)
try:
    comm.send(b"x", 1)
    comm.barrier()
except allring.PeerLostError as error:
    assert error.peers == (1,), error
except allring.CancelledError:
    pass
shrunk = comm.shrink()
shrunk.communicator.all_reduce(total := array.array("i", [comm.rank + 1]))
print(shrunk.survivors, shrunk.completed, total[0])
"""


def test_processes_outlast_a_busy_rank_and_shrink_past_a_dead_one():
    result = launch(3, "-c", SURVIVOR)
    assert sorted(result.stdout.splitlines()) == ["[0] [0, 2] 1 4", "[2] [0, 2] 1 4"], result


def test_the_numpy_example_runs():
    result = launch(4, Path(__file__).parent.parent / "examples/numpy_mean.py")
    assert result.stdout == "[0] mean 3.0, deviation 2.0\n", result


def test_the_ddp_example_runs_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = Path(__file__).parent.parent / "examples/ddp.py"
    output = subprocess.check_output([*torchrun, "--local-addr=127.0.0.1", script], timeout=200)
    assert b"step 100: loss 0.0000" in output


def test_the_package_carries_libnccl():
    script = 'eval "$("$@" env)"; "$1" -c "import ctypes; ctypes.CDLL(None).ncclResetDebugInit()"'
    command = ["env", "NCCL_DEBUG=VERSION", "sh", "-c", script, "sh", *COMMAND]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert f"allring version {allring.__version__}" in result.stderr, result


def test_closing_beside_a_blocked_call_ends_it():
    zero, _one = allring.Communicator.local(2, timeout=200)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(zero.barrier)
        while not zero.health().stalls:
            time.sleep(0.01)
        zero.close()
        assert isinstance(blocked.exception(30), allring.CancelledError)


def test_closing_beside_a_blocked_receive_loses_nothing_that_was_sent():
    zero, one = allring.Communicator.local(2, timeout=200)
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(zero.receive, np.zeros(1), 1)
        while not zero.health().stalls:
            time.sleep(0.01)
        zero.send(np.arange(3.0), 1)
        zero.close()
        assert isinstance(blocked.exception(30), allring.CancelledError)
    one.receive(got := np.zeros(3), 0)
    assert got.tolist() == [0, 1, 2]


def test_a_forked_worker_that_returns_has_ended_cleanly():
    id, kept = allring.unique_id(), []

    def work():
        kept.append(allring.Communicator(id, 0, 2, timeout=60))
        kept[0].start.broadcast(np.arange(1e6), root=0)

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    with allring.Communicator(id, 1, 2, timeout=60) as comm:
        worker.join(60)
        comm.broadcast(got := np.zeros(10**6), root=0)
    assert worker.exitcode == 0 and (got == np.arange(1e6)).all()


def test_an_exception_in_a_with_block_aborts():
    zero, one = allring.Communicator.local(2, timeout=60)
    with pytest.raises(KeyError), zero:
        raise KeyError
    with pytest.raises(allring.Error, match="rank 0 aborted"):
        one.barrier()


def test_closing_finishes_what_was_started():
    def body(comm):
        data = np.ones(100_000)
        if comm.rank == 0:
            with comm:
                unanswered = comm.start.receive(np.zeros(1), 1)
                comm.start.send(np.arange(3.0), 1)
                comm.start.all_reduce(data)
            assert unanswered.done()
        else:
            time.sleep(0.3)
            comm.all_reduce(data)
            comm.receive(message := np.zeros(3), 0)
            assert message.tolist() == [0, 1, 2]
        return data[-1]

    assert on_threads(2, body) == [2, 2]


@contextmanager
def kept_busy():
    """Gives the library's own thread requests that keep moving, until the block ends."""
    ranks = allring.Communicator.local(2, timeout=200)
    pairs = [(comm, np.ones(1 << 23, np.float32)) for comm in ranks]
    requests = [comm.start.all_reduce(data, op="max") for _ in range(1000) for comm, data in pairs]
    try:
        yield requests[-1]
    finally:
        for comm in ranks:
            comm.abort()


def test_a_deadline_fires_while_another_communicator_is_busy():
    zero, _one = allring.Communicator.local(2, timeout=0.1)
    with kept_busy() as last:
        stuck = zero.start.barrier()
        while not stuck.done():
            time.sleep(0.01)
        assert not last.done()
    with pytest.raises(allring.DeadlineError):
        stuck.wait()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_beside_busy_requests_has_communicators_of_its_own():
    def in_child():
        with allring.Communicator.local(1, timeout=30)[0] as own:
            own.start.barrier().wait()

    children = [multiprocessing.get_context("fork").Process(target=in_child) for _ in range(4)]
    with kept_busy():
        for child in children:
            child.start()
    for child in children:
        child.join(20)
        child.kill()
    assert [child.exitcode for child in children] == [0] * 4
