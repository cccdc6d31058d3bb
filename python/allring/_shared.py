"""Arrays in memory that the other ranks of a host can read where it is."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

from ._errors import InvalidArgumentError
from ._native import SharedMemory


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any) -> Any:
    """A new array that collectives pass to ranks on this host without copying it first.

    A PyTorch `dtype` gives a CPU tensor, and any other a NumPy array. It works with every
    communicator, and each rank may use one or not. A forked child does not inherit its memory, and
    must not read or write it.
    """
    try:
        lengths = [operator.index(shape)]  # type: ignore[arg-type]
    except TypeError:
        lengths = [operator.index(length) for length in shape]  # type: ignore[union-attr]
    if any(length < 0 for length in lengths):
        raise InvalidArgumentError(f"the shape {tuple(lengths)} has a negative length")

    def allocate(itemsize: int) -> SharedMemory:
        # PyTorch takes no empty buffer.
        return SharedMemory(min(max(math.prod(lengths), 1) * itemsize, sys.maxsize))

    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        storage = torch.frombuffer(allocate(dtype.itemsize), dtype=dtype).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, lengths)

    import numpy as np

    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise InvalidArgumentError("a shared array cannot hold Python objects")
    return np.ndarray(lengths, dtype, allocate(dtype.itemsize))
