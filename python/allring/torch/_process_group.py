"""The process group, for PyTorch 2.11 to 2.13, where Python cannot subclass `Backend`.

On later versions it serves only torchft and `reconfigure`.

Its calls bypass PyTorch's dispatcher, so it does some of the dispatcher's work itself.
"""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, wraps
from traceback import walk_stack
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensor
from torch.distributed import distributed_c10d

from .._errors import UnsupportedError
from ._base import Base
from ._channel import Channel
from ._dynamo import never_compiled
from ._work import Work

PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


@never_compiled
class ProcessGroup(Base, dist.ProcessGroup):  # type: ignore[misc]
    supports_splitting = supports_shrinking = supports_coalescing = False
    _device_types = [torch.device("cpu"), torch.device("cuda")]
    _description = ""

    @classmethod
    def create(cls, place: Any, options: object, interfaces: str | None = None) -> Self:
        refuse_mixed_backends()
        return super().create(place, options, interfaces)

    def _set_up(self, channel: Channel) -> None:
        patch_set_pg_timeout()
        dist.ProcessGroup.__init__(self, channel.rank, channel.size)  # type: ignore[arg-type, call-arg]
        super()._set_up(channel)

    def setGroupName(self, name: str) -> None:
        self._options.group_name = name

    def getGroupName(self) -> str:
        return str(self._options.group_name)

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._describe(description)

    def getGroupDesc(self) -> str:
        return self._description

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()

    def _issue(self, method: Callable[..., Work], name: str, *arguments: Any) -> Work:
        inputs, outputs = arguments[:2]
        if torch._C._get_dispatch_mode(PROXY_MODE) is not None or torch._C._is_tracing():
            raise UnsupportedError(
                f"tracing would leave this {name} out of the graph. Use a functional collective, "
                "or PyTorch 2.14 or later"
            )
        tensors: Sequence[Tensor] = outputs or inputs
        if tensors and (tensors[0].is_meta or isinstance(tensors[0], FakeTensor)):
            return Work(tensors)
        work = super()._issue(method, name, *arguments)
        if c10d._allow_inflight_collective_as_graph_input():
            # So that `wait_tensor` waits for it.
            for tensor in tensors:
                c10d._register_work(tensor, work)
        return work

    # Their names before PyTorch 2.13.
    allgather_into_tensor_coalesced: Any = Base.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = Base.reduce_scatter_single_coalesced


def refuse_mixed_backends() -> None:
    """PyTorch would drop the group's other backends. Only its frame says that there are any."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_new_process_group_helper":
            config = frame.f_locals["backend_config"]
            if len(set(config.get_device_backend_map().values())) > 1:
                raise UnsupportedError(
                    f'"{config}" needs PyTorch 2.14 or later: before that, one group cannot mix '
                    "allring with another backend. Make a group for each"
                )


@cache
def patch_set_pg_timeout() -> None:
    """PyTorch's own ignores any backend but Gloo and NCCL."""
    original = distributed_c10d._set_pg_timeout

    @wraps(original)
    def _set_pg_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
        chosen = dist.group.WORLD if group is None else group
        if isinstance(chosen, ProcessGroup):
            chosen.set_timeout(timeout)
        else:
            original(timeout, group)

    distributed_c10d._set_pg_timeout = _set_pg_timeout
