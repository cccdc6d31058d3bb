"""Importing this registers the torch.distributed backend "allring", for CPU and CUDA tensors."""

from typing import Any

import torch.distributed as dist

from ._base import NAME, allring_backends
from ._channel import Options
from ._layers import ColumnParallelLinear, RowParallelLinear
from ._operators import all_reduce_rms_norm, register_window
from ._reconfigure import ReconfigurableGroup
from ._select import Implementation

__all__ = [
    "ColumnParallelLinear",
    "Options",
    "RowParallelLinear",
    "all_reduce_rms_norm",
    "check",
    "register",
    "register_window",
]


def check(group: dist.ProcessGroup | None = None) -> None:
    """Raises the cause if a call of `group`, or the default group, has failed. It never waits."""
    for backend in allring_backends(group).values():
        backend.check()


def _create(place: Any, options: object) -> Any:
    reconfigures = getattr(place, "enable_reconfigure", False)
    return (ReconfigurableGroup if reconfigures else Implementation).create(place, options)


def register() -> None:
    """Registers the backend, unless that has been done."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


register()
