"""The group that `enable_reconfigure=True` asks for, whose ranks can be changed.

It is a process group on every version of PyTorch, because a backend that is written in Python
cannot change its rank or size.
"""

import secrets
from collections.abc import Callable
from typing import Any, Self

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store

from .._errors import InvalidArgumentError
from ._calls import Calls
from ._channel import Channel, Options
from ._dynamo import never_compiled
from ._process_group import ProcessGroup
from ._work import Work


@never_compiled
class ReconfigurableGroup(ProcessGroup):
    supports_reconfigure = True
    _is_configured = False
    _store: Store
    _handle: str
    _pg_options: Options

    @classmethod
    def create(cls, place: Any, options: object, interfaces: str | None = None) -> Self:
        """It waits for no other rank."""
        made = cls(HashStore(), 0, 1, place.timeout)
        made._rank, made._size, made._store = place.group_rank, place.group_size, place.store
        made._pg_options = options if isinstance(options, Options) else Options()
        # A set of handles is sorted, which keeps the ranks in the order that they started in.
        made._handle = f"allring:{place.group_rank:010}:{secrets.token_hex(8)}"
        made.options.group_name = place.group_id
        return made

    def getRank(self) -> int:
        return self._rank

    def getSize(self) -> int:
        return self._size

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        """Aborts the calls so far, and returns once every rank of `opts.handles` has joined."""
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise InvalidArgumentError("the handles must differ, and include this rank's")
        self._is_configured = False
        self._channel.abort()
        store = PrefixStore(f"reconfigure/{opts.uuid}", self._store)
        rank, ranks = handles.index(self._handle), list(range(len(handles)))
        timeout = self._options._timeout
        channel = Channel(store, rank, ranks, opts.timeout or timeout, self._pg_options, None)
        channel.set_timeout(timeout)
        Calls.__init__(self, channel)
        self._options.global_ranks_in_group, self._is_configured = ranks, True
        self._describe(self._description)
        # PyTorch translates `src` and `dst` with this.
        known = dist.distributed_c10d._world.pg_group_ranks
        if self in known:
            known[self] = {rank: rank for rank in ranks}
        return Work([])

    def _issue(self, method: Callable[..., Work], name: str, *arguments: Any) -> Work:
        if not self._is_configured:
            raise InvalidArgumentError(f"this {name} needs a `reconfigure` to have succeeded")
        return super()._issue(method, name, *arguments)
