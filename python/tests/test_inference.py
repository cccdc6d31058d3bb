"""Windows, one-sided calls, narrowing and the fused all-reduce, on NumPy arrays."""

import gc

import allring
import numpy as np
import pytest
from thread_ranks import on_threads


@pytest.fixture
def every(random):
    return random.standard_normal((3, 5, 64), np.float32)


def test_narrowing_rounds_once(every):
    def body(comm):
        out = np.empty((5, 64), np.float16)
        comm.all_reduce(every[comm.rank], out)
        assert (out == (every[0] + every[1] + every[2]).astype(np.float16)).all()
        reduced = np.zeros_like(out)
        comm.reduce(every[comm.rank], reduced, root=1)
        assert (reduced == (out if comm.rank == 1 else 0)).all()

    on_threads(3, body)


def test_the_fused_call_follows_its_documented_arithmetic(every):
    weight, x = every[0, 0].copy(), every[0] + every[1] + every[2] + every[1]
    squares = x * x
    while squares.shape[1] > 1:
        squares = squares[:, ::2] + squares[:, 1::2]
    due = x * (1 / np.sqrt(squares / 64 + np.float32(1e-6))) * weight

    def body(comm):
        data, residual = every[comm.rank].copy(), every[1].copy()
        comm.all_reduce_rms_norm(data, residual, weight)
        assert (residual == x).all() and (data == due).all()

    on_threads(3, body)


def test_puts_land_in_the_window(every):
    def body(comm):
        inbox, others = np.zeros_like(every), {0, 1, 2} - {comm.rank}
        with comm.register_window(inbox) as window:
            for peer in others:
                own = every[comm.rank]
                comm.put_signal(own, peer, window, offset=comm.rank * own.nbytes)
                comm.start.signal(peer).wait()
            for peer in others:
                comm.wait_signal(peer, 2)
                assert (inbox[peer] == every[peer]).all()
            assert not inbox[comm.rank].any()
            with pytest.raises(allring.InvalidArgumentError, match="outside the window"):
                comm.put_signal(every, 0, window, offset=1)
        with pytest.raises(allring.InvalidArgumentError, match="window"):
            comm.put_signal(every, 0, window)
        comm.barrier()

    on_threads(3, body)


def test_a_window_keeps_its_array_and_needs_a_writable_one():
    [comm] = allring.Communicator.local(1)
    window = comm.register_window(np.zeros(1 << 24))
    gc.collect()
    comm.put_signal(np.ones(1 << 24), 0, window)
    comm.wait_signal(0)
    with pytest.raises(allring.InvalidArgumentError, match="read-only"):
        comm.register_window(np.frombuffer(b"1234", np.uint8))
