"""A group's creation, name, timeout and end, on any version of PyTorch."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._errors import InvalidArgumentError, UnsupportedError
from ._calls import Calls
from ._channel import Channel, Options
from ._job import job_store

NAME = "allring"


class Base(Calls):
    """A subclass also derives from one of PyTorch's classes."""

    backend_name = NAME

    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        *,
        options: Options | None = None,
        interfaces: str | None = None,
        global_ranks: Sequence[int] = (),
        group: dist.ProcessGroup | None = None,
    ) -> None:
        members = list(global_ranks or range(size))
        # A program that means to recover must not be stuck behind a failed call.
        options = options or Options(hold_failed_streams=job_store(store) is None)
        self._set_up(Channel(store, rank, members, timeout, options, interfaces))
        if group is not None:
            self._attach(group)

    def _set_up(self, channel: Channel) -> None:
        Calls.__init__(self, channel)
        self._options: Any = c10d.Backend.Options(self.backend_name, channel.timeout)
        self._options.global_ranks_in_group = channel.global_ranks
        self._describe()

    def _attach(self, group: dist.ProcessGroup) -> None:
        """`group` is about to get this as a backend."""

    @classmethod
    def create(cls, place: Any, options: object, interfaces: str | None = None) -> Self:
        """The function that `register_backend` takes."""
        if getattr(place, "enable_reconfigure", False):
            raise UnsupportedError(f'enable_reconfigure needs the backend "{NAME}"')
        made = cls(
            place.store,
            place.group_rank,
            place.group_size,
            place.timeout,
            # Programs written for other backends may pass the options of those.
            options=options if isinstance(options, Options) else None,
            interfaces=interfaces,
            global_ranks=place.global_ranks_in_group,
            group=getattr(place, "process_group", None),
        )
        made.options.group_name = place.group_id
        description = "" if place.global_ranks_in_group else "default_pg"
        made._describe(getattr(place, "group_desc", description))
        return made

    @property
    def options(self) -> Any:
        return self._options

    def _describe(self, description: str = "") -> None:
        """Gives the library the group's name and global ranks, for its errors and reports."""
        if description in ("", "undefined"):
            description = f"group {self._options.group_name}".rstrip()
        global_ranks = self._options.global_ranks_in_group or self._channel.global_ranks
        self._channel.describe(description, global_ranks)

    def _before_first_call(self) -> None:
        # A backend is not told of its group's description, which is set after it has been made.
        with suppress(RuntimeError):
            group = c10d._resolve_process_group(self._options.group_name)
            if self in backends_of(group).values():
                self._describe(group.group_desc)

    def getBackendName(self) -> str:
        return self.backend_name

    def set_timeout(self, timeout: timedelta) -> None:
        self._channel.set_timeout(timeout)
        self._options._timeout = timeout

    _set_default_timeout = set_timeout

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives_made

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """`timeout` may also be the `BarrierOptions` that hold it."""
        timeout = getattr(timeout, "timeout", timeout)
        if timeout is None or timeout < timedelta(0):
            timeout = self._options._timeout
        self._channel.monitored_barrier(timeout, wait_all_ranks)

    def shutdown(self) -> None:
        self._channel.close()

    def abort(self) -> None:
        self._channel.abort()

    def check(self) -> None:
        self._channel.check()


def backends_of(group: dist.ProcessGroup) -> dict[torch.device, Base]:
    """Those of its backends that are allring's, by type of device."""
    found = {device: group._get_backend(device) for device in group._device_types}
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them.
    inner = {device: getattr(each, "wrapped_pg", each) for device, each in found.items()}
    return {device: each for device, each in inner.items() if isinstance(each, Base)}


def allring_backends(group: dist.ProcessGroup | None) -> dict[torch.device, Base]:
    """As `backends_of`, for a group that the user gave, where `None` is the default one."""
    group = dist.group.WORLD if group is None else group
    backends = backends_of(group) if isinstance(group, dist.ProcessGroup) else {}
    if not backends:
        raise InvalidArgumentError(f'expected a group of the backend "{NAME}", not {group!r}')
    return backends
