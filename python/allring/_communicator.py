"""Communicators."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict, Unpack

from . import _native
from ._calls import Calls
from ._errors import Error, InvalidArgumentError
from ._request import Starter
from ._staging import StagedCall, needs_staging, refuse_dependencies
from ._window import Window
from ._workers import finish_with_worker

MAX_RANKS = 4096


class Options(TypedDict, total=False):
    """Each that is missing or `None` comes from its variable. Times are in seconds."""

    transport: str | None
    algorithm: str | None
    reproducible: bool | None
    timeout: float | None
    peer_timeout: float | None
    address: str | None
    job_key: str | None
    encrypt: bool | None
    rejoin: bool | None
    interfaces: str | None
    tcp_streams: int | None
    net_plugin: str | None
    switch: str | None
    switch_key: str | None
    switch_mode: str | None
    host_id: str | None
    trace: str | os.PathLike[str] | None
    cuda_device: int | None
    hold_failed_streams: bool | None


def unique_id(**options: Unpack[Options]) -> bytes:
    """Makes one communicator's secret id. This process must live until its ranks have joined.

    An id that nobody joins expires after `timeout`.
    """
    return _native.unique_id(options)


class Group(Calls[None]):
    """Calls that are made together at the end of a `with` block."""

    __slots__ = ("_calls", "rank", "size")

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._calls: list[_native.CallDescription] | None = []

    def _make(self, call: _native.CallDescription) -> None:
        if self._calls is None:
            raise InvalidArgumentError("the group has ended")
        self._calls.append(call)


@dataclass(frozen=True)
class Shrunk:
    """What a shrink leaves. All but the communicator is the same on every survivor."""

    communicator: Communicator
    survivors: list[int]
    """The old rank of each new rank."""
    completed: int
    """How many collectives on host memory succeeded on every survivor."""
    completed_cuda: int


@dataclass(frozen=True)
class Recovery:
    """What a recovery found. It is the same on every rank."""

    replaced: list[int]
    """The ranks that need the program's state from another."""
    completed: int
    """How many collectives on host memory all the others have completed, since the job's start."""
    completed_cuda: int


@dataclass(frozen=True)
class MemoryStats:
    """A communicator's memory on its GPU, in bytes."""

    suspendable: int
    """What `suspend` frees, or has freed."""
    persistent: int
    is_suspended: bool


@dataclass(frozen=True)
class Health:
    """One rank's view of its communicator. It prints as a short report."""

    _report: str = field(repr=False)
    straggler: tuple[int, float] | None
    """A rank that is habitually late, and the mean wait for it in seconds."""
    stalls: list[str]
    recent_calls: list[str]

    def __str__(self) -> str:
        return self._report


class Communicator(Calls[Any]):
    """One rank's handle on a set of ranks, which make the same collectives in the same order.

    A call on host memory returns when it is complete, and Ctrl-C cancels it. One on CUDA memory
    returns once it is on its stream, and `synchronize` tells how it ended. If it fails, it holds
    that stream. With `hold_failed_streams=False` it does not: call `check` before using a result.
    """

    __slots__ = ("__weakref__", "_native", "rank", "size", "start")
    start: Starter
    """The same calls without waiting: `request = comm.start.all_reduce(data)`."""

    def __init__(self, id: bytes, rank: int, size: int, **options: Unpack[Options]) -> None:
        """Joins as `rank` of `size`, and returns once every rank has."""
        self._adopt(_native.Communicator(id, rank, size, options))

    def _adopt(self, native: _native.Communicator) -> Self:
        finish_with_worker()
        self._native, self.start = native, Starter(native)
        self.rank, self.size = native.rank, native.size
        return self

    @classmethod
    def _of(cls, native: _native.Communicator) -> Self:
        return cls.__new__(cls)._adopt(native)

    @classmethod
    def from_env(cls, **options: Unpack[Options]) -> Self:
        """Joins the job that this process was launched in. With no launcher, it has one rank."""
        if not options.get("address") and _native.runs_alone():
            return cls.local(1, **options)[0]
        return cls._of(_native.Communicator.from_env(options))

    @classmethod
    def local(cls, size: int, **options: Unpack[Options]) -> list[Self]:
        """Makes all the ranks of a communicator, for the threads of this process."""
        if not 1 <= size <= MAX_RANKS:
            raise InvalidArgumentError(f"a communicator has 1 to {MAX_RANKS} ranks, not {size}")
        return [cls._of(native) for native in _native.Communicator.local(size * [options])]

    def _make(self, call: _native.CallDescription) -> Any:
        if not self.start._undelivered and not needs_staging(call):
            return self._native.run(call)
        self.start._deliver(*call[1:3])
        staged = StagedCall(call, self.rank, self.size)
        result = staged.finish(self._native.run(staged.call))
        self.start._deliver()
        return result

    @contextmanager
    def group(self) -> Iterator[Group]:
        """Makes the block's calls together at its end, so that an exchange cannot deadlock."""
        group = Group(self.rank, self.size)
        try:
            yield group
        finally:
            calls, group._calls = group._calls, None
        self._run_together(calls or [])

    def _run_together(self, calls: list[_native.CallDescription]) -> None:
        if not self.start._undelivered and not any(map(needs_staging, calls)):
            return self._native.run_together(calls)
        self.start._deliver(*(array for call in calls for array in call[1:3]))
        refuse_dependencies(calls)
        staged = [StagedCall(call, self.rank, self.size) for call in calls]
        if any(each.receives_number for each in staged):
            raise InvalidArgumentError("a call in a group cannot return a number: pass an array")
        self._native.run_together([each.call for each in staged])
        for each in staged:
            each.finish(None)
        self.start._deliver()

    def register_window(self, array: object) -> Window:
        """Makes a window of each rank's array. All ranks call it, and their sizes may differ.

        Peers can map a CUDA array only if it is from `allring.empty`.
        """
        return Window(self._native.register_window(array))

    def split(self, colour: int | None, key: int = 0) -> Self | None:
        """Makes a communicator for each colour, ordered by key, then rank. All ranks call it."""
        native = self._native.split(colour, key)
        return None if native is None else self._of(native)

    def shrink(self, exclude: Iterable[int] | None = None) -> Shrunk:
        """Makes a communicator of the ranks that are still there, or of those not excluded."""
        shrunk = self._native.shrink(None if exclude is None else list(exclude))
        self.start._deliver()
        return Shrunk(self._of(shrunk[0]), *shrunk[1:])

    def grow(self, id: bytes | None, size: int) -> Self:
        """Makes a larger communicator, in which these ranks keep their numbers. All call it.

        At least one passes a fresh id, with which the newcomers make a `Communicator`. This one
        still works afterwards, even if a newcomer never came.
        """
        return self._of(self._native.grow(id, size))

    def recover(self) -> Self:
        """Makes a communicator of the same size, with replacements for the ranks that died.

        A replacement joins it by calling `from_env`. This one is closed if that succeeds.
        """
        recovered = self._of(self._native.recover())
        # It would raise the failure that the program has just dealt with.
        with suppress(Error):
            self._close(abort=True)
        return recovered

    @property
    def recovery(self) -> Recovery | None:
        """What the recovery that made this communicator found. `None` if all ranks are new."""
        found = self._native.recovery()
        return None if found is None else Recovery(*found)

    def suspend(self) -> None:
        """Frees most of its GPU memory, and refuses CUDA calls until `resume`. All call it."""
        self._native.suspend()

    def resume(self) -> None:
        """Brings the memory back, so that captured graphs work again. All ranks call it."""
        self._native.resume()

    def memory_stats(self) -> MemoryStats:
        return MemoryStats(*self._native.memory_stats())

    def synchronize(self) -> None:
        """Waits for the streams to pass the CUDA calls so far, and raises if one failed."""
        self._native.synchronize()

    def finalize(self) -> None:
        """Checks with all ranks that they made the same collectives, and received every send."""
        self._native.finalize()
        self.start._deliver()

    def set_name(self, name: str) -> None:
        """Names the communicator in `allring status` and in traces."""
        self._native.set_name(name)

    def check(self) -> None:
        """Raises the first cause if the communicator has been revoked. It never waits."""
        self._native.check()

    def health(self) -> Health:
        """Any thread may ask, even while a call is stuck."""
        return Health(*self._native.health())

    def revoke(self) -> None:
        """Ends the calls of every rank, at once and from any thread. It can still be shrunk."""
        self._native.revoke()

    def abort(self) -> None:
        """As `revoke`, and peers that shrink do not wait for this rank."""
        self._native.abort()

    def close(self) -> None:
        """Finishes what was started, withdraws unanswered receives, and tells the peers.

        It raises if a CUDA call has failed and nothing has said so yet. A call that another
        thread is blocked in is cancelled.
        """
        self._close(abort=False)

    def _close(self, abort: bool) -> None:
        try:
            self._native.close(abort)
        finally:
            self.start._deliver()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, _: object) -> None:
        is_clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
        self._close(abort=kind is not None and not is_clean_exit)

    def __repr__(self) -> str:
        return f"<allring.Communicator, rank {self.rank} of {self.size}>"
