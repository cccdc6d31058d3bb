"""The calls that torch.distributed lacks, as operators that `torch.compile` can trace."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._calls import describe_norm
from .._errors import InvalidArgumentError
from .._window import Window
from ._base import allring_backends
from ._channel import Channel
from ._tensors import is_plain, span

LIBRARY = torch.library.Library("allring", "DEF")  # type: ignore[no-untyped-call]


def check_plain(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not is_plain(tensor):
            raise InvalidArgumentError(f"{name} must be a contiguous tensor")


def channel_of(group: dist.ProcessGroup | None, tensor: Tensor) -> Channel:
    backend = allring_backends(group).get(torch.device(tensor.device.type))
    if backend is None:
        raise InvalidArgumentError(f"the group does not use allring for {tensor.device.type}")
    return backend._channel


def name_of(group: dist.ProcessGroup | None) -> str:
    chosen = dist.group.WORLD if group is None else group
    if chosen is None:
        raise InvalidArgumentError("there is no default group: call init_process_group first")
    return chosen.group_name


def run_rms_norm(
    data: Tensor,
    residual: Tensor,
    weight: Tensor,
    out: Tensor | None,
    eps: float,
    quantized: Tensor | None,
    scale: Tensor | None,
    row_scales: Tensor | None,
    group: str,
) -> None:
    extras = {"quantized": quantized, "scale": scale, "row_scales": row_scales}
    check_plain(data=data, residual=residual, weight=weight, out=out, **extras)
    spans = (None if tensor is None else span(tensor) for tensor in extras.values())
    norm = describe_norm(span(residual), span(weight), eps, *spans)
    channel = channel_of(c10d._resolve_process_group(group), data)  # type: ignore[arg-type]
    out = data if out is None else out
    channel.run_plain("all-reduce-rms-norm", data, out, norm)
    torch.autograd.graph.increment_version((out, residual))


def run_sum(data: Tensor, out: Tensor, group: str) -> None:
    check_plain(data=data, out=out)
    channel = channel_of(c10d._resolve_process_group(group), data)  # type: ignore[arg-type]
    channel.run_plain("all-reduce", data, out, "sum")


for name, arguments, function in (
    (
        "all_reduce_rms_norm",
        "Tensor(a!) data, Tensor(b!) residual, Tensor weight, Tensor(c!)? out, float eps, "
        "Tensor(d!)? quantized, Tensor? scale, Tensor(e!)? row_scales",
        run_rms_norm,
    ),
    ("all_reduce_into", "Tensor data, Tensor(a!) out", run_sum),
):
    LIBRARY.define(f"{name}({arguments}, str group) -> ()")  # type: ignore[no-untyped-call]
    LIBRARY.impl(name, function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"allring::{name}", lambda *_: None, lib=LIBRARY)


def all_reduce_rms_norm(
    data: Tensor,
    residual: Tensor,
    weight: Tensor,
    out: Tensor | None = None,
    *,
    eps: float = 1e-6,
    quantized: Tensor | None = None,
    scale: Tensor | None = None,
    row_scales: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """As `Communicator.all_reduce_rms_norm`, on the current stream. It returns the result.

    It has no gradient.
    """
    if data.shape[-1:] != weight.shape:
        shapes = f"{tuple(data.shape)} and {tuple(weight.shape)}"
        raise InvalidArgumentError(f"weight must be one row of data, but they are {shapes}")
    torch.ops.allring.all_reduce_rms_norm(
        data, residual, weight, out, eps, quantized, scale, row_scales, name_of(group)
    )
    return data if out is None else out


def register_window(tensor: Tensor, group: dist.ProcessGroup | None = None) -> Window:
    """Makes a window of each rank's tensor. The group's CUDA collectives on it stage nothing.

    All ranks call it, with a tensor from `allring.empty`. Keep the result.
    """
    check_plain(tensor=tensor)
    return Window(channel_of(group, tensor).register_window(tensor))
