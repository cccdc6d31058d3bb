"""A process group for torchft's `Manager`. Importing this needs torchft."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torchft.process_group import ProcessGroupWrapper

from .._errors import CancelledError, Error
from ._channel import Options
from ._process_group import ProcessGroup
from ._timeouts import NO_TIMEOUT

__all__ = ["ProcessGroupAllring"]


class FailsInFuture(dist.Work):
    """torchft's DDP crashes if `wait` raises. The manager reads the error from the future."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work = work

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        try:
            return self._work.wait(timeout)
        except Error:
            if not self._work.is_completed():
                raise
            return False

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def block_current_stream(self) -> None:
        self._work.block_current_stream()

    def get_future(self) -> Any:
        return self._work.get_future()


class ProcessGroupAllring(ProcessGroupWrapper):  # type: ignore[misc]
    """It takes the place of `ProcessGroupGloo` and of `ProcessGroupNCCL`.

    A CUDA call that fails lets its stream go on, and the manager learns of it before it commits.
    """

    _pg: ProcessGroup | None
    _aborted: Exception | None = None

    def _create_pg(self, store: Store, rank: int, world_size: int) -> ProcessGroup:
        self._aborted = None
        options = Options(hold_failed_streams=False)
        made = ProcessGroup(store, rank, world_size, self._timeout, options=options)
        made.setGroupDesc(f"torchft quorum {self._quorum_id}")
        return made

    def getBackendName(self) -> str:
        return "torchft-allring"

    def errored(self) -> Exception | None:
        group = self._pg
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.current_stream().synchronize()
        try:
            if group is not None:
                group.check()
        except Error as error:
            return error
        return self._aborted

    def abort(self, errored: bool = True) -> None:
        self._aborted = CancelledError("the process group was aborted")
        super().abort(errored)

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        return FailsInFuture(super().allreduce(tensors, opts))

    def shutdown(self) -> None:
        group, self._pg = self._pg, None
        if group is not None:
            group.shutdown()
