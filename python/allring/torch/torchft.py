"""A process group for torchft's `Manager`. Importing this needs torchft."""

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from .._errors import Error
from ._channel import Options
from ._process_group import ProcessGroup

__all__ = ["ProcessGroupAllring"]


class ProcessGroupAllring(ProcessGroupWrapper):  # type: ignore[misc]
    """It takes the place of `ProcessGroupGloo` and of `ProcessGroupNCCL`.

    A CUDA call that fails lets its stream go on, and the manager learns of it before it commits.
    """

    _pg: ProcessGroup | None

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> ProcessGroup:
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
        return None

    def shutdown(self) -> None:
        group, self._pg = self._pg, None
        if group is not None:
            group.shutdown()
