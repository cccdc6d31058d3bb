"""`allring.empty`, for NumPy and PyTorch."""

import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import allring
import numpy as np
import pytest
import torch


def is_shared(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:allring" in line
    return False


def test_ranks_may_mix_shared_arrays_tensors_and_ordinary_ones():
    print("seed", seed := np.random.SeedSequence().entropy)
    inputs = np.random.default_rng(seed).random((3, 300, 701), np.float32)
    arrays = [
        allring.empty((300, 701), np.float32),
        allring.empty(torch.Size([300, 701]), torch.float32),
        np.empty((300, 701), np.float32),
    ]
    assert is_shared(arrays[0].ctypes.data) and is_shared(arrays[1].data_ptr())

    def body(comm):
        np.asarray(arrays[comm.rank])[:] = inputs[comm.rank]
        comm.all_reduce(arrays[comm.rank])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(body, allring.Communicator.local(3, timeout=60)))
    for array in arrays:
        assert np.array_equal(array, (inputs[0] + inputs[1]) + inputs[2])


@pytest.mark.parametrize("shape", [(), 0, 5, np.int64(5), (2, 0, 3), [4, 3], np.array([4, 3])])
def test_shapes_are_those_of_numpy(shape):
    expected = np.empty(shape).shape
    assert allring.empty(shape, "int16").shape == expected
    tensor = allring.empty(shape, torch.bfloat16)
    assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == (expected, torch.bfloat16, True)


@pytest.mark.parametrize("dtype", [np.int32, torch.int32])
def test_the_memory_lives_as_long_as_any_view(dtype):
    view = allring.empty(100_000, dtype)[7:]
    gc.collect()
    view[:] = 3
    address = np.asarray(view).ctypes.data
    assert is_shared(address) and view.sum() == 3 * 99_993
    del view
    assert not is_shared(address)


def test_bad_requests_say_why():
    with pytest.raises(allring.InvalidArgumentError, match="negative"):
        allring.empty((-2, -3), float)
    with pytest.raises(allring.InvalidArgumentError, match="Python objects"):
        allring.empty(3, object)
    for length in (1 << 45, 1 << 80):
        with pytest.raises(MemoryError, match="allocating"):
            allring.empty(length, float)
