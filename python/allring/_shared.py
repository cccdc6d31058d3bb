"""Arrays in memory that the other ranks of a host can read where it is."""

import importlib
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

from ._errors import InvalidArgumentError
from ._native import CudaMemory, SharedMemory


class CudaBytes(CudaMemory):
    """Memory that PyTorch and CuPy can make an array of, which then keeps it."""

    def __init__(self, device: int, len: int) -> None:
        array = {"shape": (len,), "typestr": "|u1", "data": (self.address, False), "version": 2}
        self.__cuda_array_interface__ = array


def empty(
    shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any, *, cuda_device: int | None = None
) -> Any:
    """A new array that collectives pass to ranks on this host without copying it first.

    A PyTorch `dtype` gives a CPU tensor, and any other a NumPy array. It works with every
    communicator, and each rank may use one or not. A forked child does not inherit its memory, and
    must not read or write it.

    With `cuda_device` it is a CUDA tensor or a CuPy array, which peers can map once it is
    registered as a window. That takes a multiple of 2 MiB.
    """
    try:
        lengths = [operator.index(shape)]  # type: ignore[arg-type]
    except TypeError:
        lengths = [operator.index(length) for length in shape]  # type: ignore[union-attr]
    if any(length < 0 for length in lengths):
        raise InvalidArgumentError(f"the shape {tuple(lengths)} has a negative length")

    if cuda_device is not None and operator.index(cuda_device) < 0:
        raise InvalidArgumentError(f"there is no CUDA device {cuda_device}")

    def allocate(itemsize: int) -> Any:
        # PyTorch takes no empty buffer.
        size = min(max(math.prod(lengths), 1) * itemsize, sys.maxsize)
        return SharedMemory(size) if cuda_device is None else CudaBytes(cuda_device, size)

    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        memory = allocate(dtype.itemsize)
        if cuda_device is None:
            flat = torch.frombuffer(memory, dtype=dtype)
        else:
            flat = torch.as_tensor(memory, device=f"cuda:{cuda_device}")
        return flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), 0, lengths)

    import numpy as np

    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise InvalidArgumentError("a shared array cannot hold Python objects")
    if cuda_device is None:
        return np.ndarray(lengths, dtype, allocate(dtype.itemsize))

    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(cuda_device):
        return cupy.ndarray(lengths, dtype, cupy.asarray(allocate(dtype.itemsize)).data)
