"""Importing this registers the torch.distributed backend "allring", for CPU and CUDA tensors."""

import torch.distributed as dist

from ._group import NAME, ProcessGroup

__all__ = ["register"]


def register() -> None:
    """Registers the backend, unless that has been done."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])


register()
