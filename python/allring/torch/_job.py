"""The init method "allring://", with which a job can outlive its ranks.

PyTorch's store lives in one rank, and dies with it. Here the ranks meet as `Communicator.from_env`
has them, and each later init recovers that communicator. It carries the groups' ids in place of a
store, so a rank that dies while a group is being made is named at once.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import register_rendezvous_handler

from .._communicator import Communicator, unique_id
from .._errors import UnsupportedError
from ._timeouts import in_seconds

ID_BYTES = 128


class JobStore(Store):
    """It holds no keys."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__()
        self.comm = comm
        self._groups_made: Counter[tuple[int, ...]] = Counter()

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError('init_method="allring://" has no store, so use only this backend')

    set = get = add = compare_set = wait = check = delete_key = num_keys = _refuse

    def recover(self) -> None:
        self.comm = self.comm.recover()
        self._groups_made.clear()

    def name_group(self, global_ranks: list[int]) -> str:
        """It is the same on all the group's ranks, and no other group has it."""
        self._groups_made[ranks := tuple(global_ranks)] += 1
        return f"{ranks} {self._groups_made[ranks]}"

    def share_id(
        self, name: str, rank: int, global_ranks: list[int], interfaces: str | None
    ) -> bytes:
        tag = zlib.crc32(name.encode())
        if rank > 0:
            self.comm.receive(id := bytearray(ID_BYTES), global_ranks[0], tag=tag)
            return bytes(id)
        own = unique_id(address="", timeout=math.inf, interfaces=interfaces)
        for peer in global_ranks[1:]:
            self.comm.send(own, peer, tag=tag)
        return own


# PyTorch keeps only the C++ half of a store alive.
CURRENT: list[JobStore] = []


def job_store(store: Store) -> JobStore | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, JobStore) else None


def meet(url: str, timeout: timedelta, **_: object) -> Iterator[tuple[JobStore, int, int]]:
    if CURRENT:
        CURRENT[0].recover()
    else:
        CURRENT.append(JobStore(Communicator.from_env(timeout=in_seconds(timeout), rejoin=True)))
    yield CURRENT[0], CURRENT[0].comm.rank, CURRENT[0].comm.size


register_rendezvous_handler("allring", meet)  # type: ignore[no-untyped-call]
