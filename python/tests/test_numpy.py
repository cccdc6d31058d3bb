"""What the API has for NumPy programs: numbers, uneven parts, Fortran order and a job of one."""

import asyncio
import math
import os
import subprocess
import sys
import time

import allring
import numpy as np
import pytest
from thread_ranks import on_threads


def same(got, expected):
    assert repr(got) == repr(expected)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("kind", [int, float, complex, np.int16, np.float32, np.float64])
def test_numbers_come_back_as_their_own_type(random, kind, started):
    every = [kind(number) for number in (random.random(3) * 30 + 1).tolist()]
    total = (every[0] + every[1]) + every[2]

    def body(comm):
        def call(name, *arguments, **keywords):
            result = getattr(comm.start if started else comm, name)(*arguments, **keywords)
            return result.wait() if started else result

        rank, own = comm.rank, every[comm.rank]
        same(call("all_reduce", own), total)
        same(call("reduce", own, root=1), total if rank == 1 else None)
        same(call("broadcast", own, root=2), every[2])
        same(call("all_gather", own), every)
        same(call("gather", own, root=1), every if rank == 1 else None)
        # To the other ranks, a number is an array of one element.
        same(call("all_reduce", own if rank else np.array([own]), out := np.array([own])), None)
        assert out[0] == total
        with comm.group() as group:
            group.send(own, (rank + 1) % 3)
            group.receive(out, (rank - 1) % 3)
        assert out[0] == every[rank - 1]

    on_threads(3, body)


def test_python_integers_and_booleans_reduce_as_in_python(random):
    numbers, large = random.integers(-1000, 1000, 3).tolist(), 2**63 // 3

    def body(comm):
        own, flag = numbers[comm.rank], comm.rank > 0
        same(comm.all_reduce(own, op="prod"), math.prod(numbers))
        same(comm.all_reduce(own, op="avg"), sum(numbers) / 3)
        same(comm.all_reduce(own, op=allring.PreMulSum(0.5)), sum(numbers) / 2)
        same(comm.all_reduce(own, op="xor"), numbers[0] ^ numbers[1] ^ numbers[2])
        same([comm.all_reduce(flag, op=op) for op in ("sum", "and", "or")], [2, False, True])
        same(comm.all_reduce(large), 3 * large)
        same(comm.all_reduce(2**63 - 1, op="max"), 2**63 - 1)
        for number, op in [(large + 1, "sum"), (-large - 1, "sum"), (-(2**21), "prod")]:
            with pytest.raises(allring.InvalidArgumentError, match="might not fit"):
                comm.all_reduce(number, op=op)
        with pytest.raises(allring.InvalidArgumentError, match="number of the root's type"):
            comm.broadcast(None, root=0)
        with pytest.raises(allring.InvalidArgumentError, match="group"), comm.group() as group:
            group.all_reduce(own)
        comm.barrier()

    on_threads(3, body)


@pytest.mark.parametrize(
    "call",
    [
        lambda comm: comm.all_reduce([0, 0.5][comm.rank]),
        lambda comm: comm.gather(
            np.ones(comm.rank * 3), np.ones(2), root=0, counts=[0, 2 + comm.rank]
        ),
        lambda comm: comm.gather(
            np.ones(1 - comm.rank), np.ones(3), root=0, counts=[1, 2 - 2 * comm.rank]
        ),
        lambda comm: comm.scatter(np.ones(2), np.ones(1), root=comm.rank, counts=[1, 1]),
        lambda comm: comm.gather(np.ones(1), np.ones(2), root=0, counts=[[1, 1], None][comm.rank]),
    ],
    ids=["types", "counts", "a count of zero", "roots", "counts on the root only"],
)
def test_ranks_that_disagree_get_an_error(call):
    def body(comm):
        with pytest.raises(allring.MismatchError):
            call(comm)
            comm.finalize()

    on_threads(2, body)


def test_bad_counts_are_refused():
    [comm] = allring.Communicator.local(1)
    for root, counts, text in [(1, [2], "not exist"), (0, [1, 1], "2 counts"), (0, [3], "add up")]:
        for call in (comm.gather, comm.scatter):
            with pytest.raises(allring.InvalidArgumentError, match=text):
                call(np.ones(2), np.ones(2), root=root, counts=counts)


@pytest.mark.parametrize("how", ["call", "group", "wait", "done", "await", "barrier"])
def test_memory_order_never_changes_a_result(random, how):
    every = random.integers(-99, 99, (3, 6, *random.integers(2, 30, 2)))
    total, rows = every.sum(0), every[0, 0].size * np.array([1, 2, 3])

    def body(comm):
        # Between them the ranks have both orders, and one has a different order for each array.
        rank, (data_order, out_order) = comm.rank, ["FF", "CF", "FC"][comm.rank]

        def make(name, *arguments, **keywords):
            if how == "call":
                return getattr(comm, name)(*arguments, **keywords)
            if how == "group":
                with comm.group() as group:
                    return getattr(group, name)(*arguments, **keywords)
            request = getattr(comm.start, name)(*arguments, **keywords)
            while how == "done" and not request.done():
                time.sleep(0.001)
            if how == "await":
                asyncio.run(asyncio.wait_for(request, 60))
            return request.wait() if how == "wait" else how == "barrier" and comm.barrier()

        def check(name, data, expected, **keywords):
            out = np.zeros_like(expected, order=out_order)
            make(name, np.array(data, order=data_order), out, **keywords)
            np.testing.assert_array_equal(out, expected, name)

        own, part = every[rank], np.split(every[0], [1, 3])[rank]
        check("all_reduce", own, total)
        check("all_gather", own, every)
        check("reduce_scatter", own, np.split(total, 3)[rank])
        check("all_to_all", own, np.stack([np.split(each, 3)[rank] for each in every]))
        check("scatter", own, part, root=0, counts=rows)
        check("gather", part, every[0] * (rank == 1), root=1, counts=rows)
        make("broadcast", data := np.array(own, order=data_order), root=1)
        make("all_reduce", data)
        np.testing.assert_array_equal(data, 3 * every[1])

    on_threads(3, body)


def test_a_fortran_output_is_delivered_once_and_not_shared_meanwhile(random):
    zero, one = allring.Communicator.local(2, timeout=60)
    data, out = random.random((3, 4)), np.zeros((3, 4), order="F")
    request = zero.start.receive(out, None)
    for call in (zero.all_reduce, zero.start.all_reduce):
        with pytest.raises(allring.InvalidArgumentError, match="has not ended"):
            call(out.T[0])
    for first, second in [(data.T, data), (data, data.T)]:
        with pytest.raises(allring.InvalidArgumentError, match="not ended"), one.group() as group:
            group.all_reduce(first)
            group.send(second, 0)
    one.send(data, 0)
    assert request.wait() == 1 and (out == data).all()
    out[:] = 0
    assert request.wait() == 1 and request.done() and not out.any()
    one.start.broadcast(data, root=1)
    with zero:
        zero.start.broadcast(out, root=1)
    assert (out == data).all()


def from_env_in_a_process(variables, options=""):
    program = f"""
import allring
try:
    with allring.Communicator.from_env({options}) as comm:
        comm.all_gather(b"x", out := bytearray(1))
        print(comm.rank, comm.size, out.decode())
except allring.ConfigurationError as error:
    print(error)
"""
    variables = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), **variables}
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=variables, text=True, timeout=60)


@pytest.mark.parametrize("variables", [{}, {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}])
def test_plain_python_is_a_job_of_one_in_a_batch_script_too(variables):
    assert from_env_in_a_process(variables) == "0 1 x\n"


@pytest.mark.parametrize(
    "variable",
    [
        "RANK=0",
        "RANK=",
        "RANK=first",
        "WORLD_SIZE=2",
        "LOCAL_RANK=1",
        "MASTER_ADDR=localhost",
        "OMPI_COMM_WORLD_SIZE=2",
        "PMIX_RANK=1",
        "SLURM_PROCID=1",
        "SLURM_STEP_NUM_TASKS=2",
        "NCCL_COMM_ID=127.0.0.1:1",
    ],
)
def test_part_of_a_launchers_variables_is_an_error(variable):
    name, value = variable.split("=")
    assert f"unset {name}" in from_env_in_a_process({name: value})


def test_an_address_with_no_rank_is_an_error():
    assert "RANK and WORLD_SIZE are not set" in from_env_in_a_process({}, "address='127.0.0.1:1'")
