"""A process group's communicators, and how a call is made on them."""

from __future__ import annotations

import atexit
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from .. import _native
from .._errors import DeadlineError, Error, InvalidArgumentError, UnsupportedError
from .._workers import finish_with_worker
from ._callbacks import EXITING, CallbackQueue, Poller, running_callback_threads
from ._cuda_messages import CudaMessages
from ._cuda_streams import CudaStreams
from ._job import job_store
from ._monitored_barrier import monitored_barrier
from ._pending import PendingWrites
from ._rendezvous import share_id
from ._tensors import (
    REAL_TYPES,
    Finish,
    are_plain,
    is_plain,
    joined,
    may_share_elements,
    operator,
    span,
    staged,
)
from ._timeouts import NO_TIMEOUT, Timeouts, add_remedy, in_seconds
from ._work import HostWork, TransferWork, Work

Tensors = Sequence[Tensor]
Counts = tuple[Sequence[int], Sequence[int]] | None
# The collectives with one buffer, and those where one may be this rank's part of the other.
IN_PLACE = {"all-reduce", "broadcast", "reduce"}
WITH_OWN_PART = {"all-gather", "reduce-scatter"}
SUM = torch.distributed.ReduceOp.SUM
CHANNELS: WeakSet[Channel] = WeakSet()


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group's `pg_options`."""

    hold_failed_streams: bool = True
    """With `False`, a CUDA call that fails lets its stream go on at once, with NaN in its output.
    The program must then call `allring.torch.check` before it uses a result."""


class Channel:
    """The communicator for CUDA is made at the first CUDA call, when the device is known."""

    def __init__(
        self,
        store: Store,
        rank: int,
        global_ranks: list[int],
        timeout: timedelta,
        options: Options,
        interfaces: str | None,
        host: _native.Communicator | None = None,
    ) -> None:
        self.rank, self.size, self.timeout = rank, len(global_ranks), timeout
        self._store, self._options, self._interfaces = store, options, interfaces
        self._name, self.global_ranks = "", global_ranks
        self._job = job_store(store)
        self._name_in_job = "" if self._job is None else self._job.name_group(global_ranks)
        self._host = host or self._join("host", None)
        self._cuda: CudaStreams | None = None
        self._callbacks, self._poller = CallbackQueue(), Poller()
        self._cuda_messages = CudaMessages(self._host, self._poller, timeout, interfaces)
        self._timeouts, self._pending = Timeouts(self._host, timeout), PendingWrites()
        # Collectives end in order, so this stands for all that were started on the host.
        self._last_started: _native.Request | None = None
        CHANNELS.add(self)

    def _join(self, name: str, device: int | None) -> _native.Communicator:
        seconds, interfaces = in_seconds(self.timeout), self._interfaces
        if (job := self._job) is not None:
            id = job.share_id(
                f"{self._name_in_job} {name}", self.rank, self.global_ranks, interfaces
            )
        else:
            prefix = f"allring/{name}"
            id = share_id(self._store, prefix, self.rank, self.global_ranks, seconds, interfaces)
        options = {"timeout": seconds, "cuda_device": device, "interfaces": interfaces}
        comm = _native.Communicator(
            id,
            self.rank,
            self.size,
            options | asdict(self._options),
            None if job is None else job.comm._native,
        )
        finish_with_worker()
        return comm

    def _cuda_communicators(self) -> list[_native.Communicator]:
        return ([self._cuda.comm] if self._cuda else []) + self._cuda_messages.communicators()

    def subgroup(
        self,
        store: Store,
        members: Sequence[int],
        timeout: timedelta,
        host: _native.Communicator | None = None,
    ) -> Channel:
        rank, global_ranks = members.index(self.rank), [self.global_ranks[n] for n in members]
        return Channel(store, rank, global_ranks, timeout, self._options, self._interfaces, host)

    def shrink(self, excluded: Sequence[int], timeout: timedelta) -> Channel:
        host, survivors, _, _ = self._host.shrink(excluded)
        store = PrefixStore(f"without {sorted(excluded)}", self._store)
        made = self.subgroup(store, survivors, timeout, host)
        made.set_timeout(timeout)
        return made

    def describe(self, name: str, global_ranks: list[int]) -> None:
        self._name, self.global_ranks = name, global_ranks
        self._host.set_name(name)
        self._host.set_global_ranks(global_ranks)
        self._cuda_messages.name, self._cuda_messages.global_ranks = name, global_ranks
        if self._cuda is not None:
            self._cuda.comm.set_name(f"{name} on CUDA")
            self._cuda.comm.set_global_ranks(global_ranks)

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout < NO_TIMEOUT:
            raise InvalidArgumentError(f"a timeout cannot be negative, as {timeout} is")
        self.timeout = timeout
        self._timeouts.set(timeout)
        self._cuda_messages.seconds = in_seconds(timeout)
        for comm in self._cuda_communicators():
            comm.set_timeouts(in_seconds(timeout), in_seconds(timeout))

    def _for_device(self, device: torch.device) -> CudaStreams:
        if self._cuda is None:
            self._cuda = CudaStreams(self._join("cuda", device.index), device)
            self.describe(self._name, self.global_ranks)
        if self._cuda.device != device:
            raise InvalidArgumentError(f"this group uses {self._cuda.device}, not {device}")
        return self._cuda

    def _copy(self, tensors: Tensors) -> Tensor:
        if tensors[0].is_cpu:
            self._pending.wait_for_direct(tensors)
        return joined(tensors)

    def _arrays(
        self, name: str, inputs: Tensors, outputs: Tensors
    ) -> tuple[Tensor | None, Tensor | None, Finish]:
        """The plain input and output that the library takes, and what must follow its call."""
        data = out = finish = None
        if inputs:
            data = inputs[0] if are_plain(inputs) else self._copy(inputs)
        if name in IN_PLACE and data is not None:
            if outputs and data is not outputs[0]:
                finish = staged(outputs, data)[1]
            return data, data, finish
        if outputs:
            out, finish = (outputs[0], None) if are_plain(outputs) else staged(outputs)
        if name in IN_PLACE:
            return out, out, finish
        if data is not None and out is not None and not self._can_share_call(name, data, out):
            data = self._copy(inputs)
        return data, out, finish

    def _can_share_call(self, name: str, data: Tensor, out: Tensor) -> bool:
        """Whether they are apart, or one is this rank's part of the other."""
        part, whole = (data, out) if data.nbytes < out.nbytes else (out, data)
        offset = part.data_ptr() - whole.data_ptr()
        if not -part.nbytes < offset < whole.nbytes:
            return True
        return name in WITH_OWN_PART and offset == self.rank * part.nbytes

    def make(
        self,
        name: str,
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        op: object = None,
        root: int | None = None,
        counts: Counts = None,
    ) -> Work:
        """Makes a collective. Its input is `inputs` end to end, and likewise its output."""
        tensors = outputs or inputs
        if tensors and tensors[0].is_cuda:
            return self._make_on_cuda(name, inputs, outputs, opts.asyncOp, op, root, counts)
        if self._pending.copied_back:
            self._pending.wait_for_copies([*inputs, *outputs])
        data, out, finish = self._arrays(name, inputs, outputs)
        results = outputs or (inputs if name in IN_PLACE else ())
        source = None if data is None else span(data)
        target = source if out is data else None if out is None else span(out)
        call = (name, source, target, op, root, 0, counts, 0)
        if opts.asyncOp:
            return self._start(call, opts.timeout, results, out if outputs else None, finish)
        self._run(call, opts.timeout)
        if finish is not None:
            finish()
        return Work(results)

    def _make_on_cuda(
        self,
        name: str,
        inputs: Tensors,
        outputs: Tensors,
        asynchronous: bool,
        op: object,
        root: int | None,
        counts: Counts,
    ) -> Work:
        # A future orders only the devices of its tensors, so a call with no output gives its input.
        results = outputs or inputs
        streams = self._for_device(results[0].device)

        def enqueue(stream: int) -> None:
            data, out, finish = self._arrays(name, inputs, outputs)
            source, target = (None if each is None else span(each) for each in (data, out))
            streams.comm.run((name, source, target, op, root, 0, counts, stream))
            if finish is not None:
                finish()

        if not asynchronous:
            streams.run(enqueue)
            return Work(results)
        # Checking their results would make this thread wait for the call.
        if any(not is_plain(t) and t.numel() and may_share_elements(t) for t in outputs):
            raise UnsupportedError(
                "with async_op=True, the elements of a CUDA output must not share memory"
            )
        return streams.start(enqueue, inputs if inputs is outputs else [*inputs, *outputs], results)

    def all_reduce_directly(self, tensor: Tensor, op: Any) -> bool:
        """The fast path of `make`, for a blocking call. Returns whether it was taken.

        The tensor must not be a wrapper or a negated view.
        """
        name = REAL_TYPES.get(dtype := tensor.dtype)
        if not (name and tensor.is_cpu and tensor.is_contiguous()) or self._pending.copied_back:
            return False
        data = _native.Span(tensor.data_ptr(), tensor.numel(), name, None, tensor)
        op = "sum" if op == SUM else operator(op, dtype)
        try:
            self._host.run(("all-reduce", data, data, op, None, 0, None, 0))
        except DeadlineError as error:
            add_remedy(error)
            raise
        return True

    def run_plain(self, name: str, data: Tensor, out: Tensor, op: object) -> None:
        """Makes a blocking collective on plain tensors. `op` is as the library takes it."""
        call = (name, span(data), span(out), op, None, 0, None)
        if data.is_cuda:
            streams = self._for_device(data.device)
            return streams.run(lambda stream: streams.comm.run((*call, stream)))
        self._finish_copies()
        self._run((*call, 0), NO_TIMEOUT)

    def register_window(self, tensor: Tensor) -> _native.Window:
        comm = self._for_device(tensor.device).comm if tensor.is_cuda else self._host
        return comm.register_window(span(tensor))

    def _own_timeout(self, timeout: timedelta) -> AbstractContextManager[None]:
        """A call's short timeout must not end an earlier collective that is still running."""
        seconds, last = timeout.total_seconds(), self._last_started
        is_behind = last is not None and not last.done()
        return self._timeouts.replaced(self._timeouts.at_least(seconds) if is_behind else seconds)

    def _run(self, call: _native.CallDescription, timeout: timedelta) -> None:
        """Makes a blocking call on host memory. A positive `timeout` replaces the group's."""
        if timeout > NO_TIMEOUT:
            with self._own_timeout(timeout):
                self._host.run(call)
            return
        try:
            self._host.run(call)
        except DeadlineError as error:
            add_remedy(error)
            raise

    def _start(
        self,
        call: _native.CallDescription,
        timeout: timedelta,
        results: Tensors,
        out: Tensor | None,
        finish: Finish,
    ) -> Work:
        own_timeout = self._own_timeout(timeout) if timeout > NO_TIMEOUT else None
        self._last_started = request = self._host.start(call)
        work = HostWork(results, request, finish, self._callbacks, self._timeouts)
        if finish is None and out is not None:
            self._pending.add_direct(request, out)
        if finish is None and own_timeout is None:
            return work
        until_it_ends = ExitStack()
        if finish is not None:
            self._pending.copied_back.add(work)
            until_it_ends.callback(self._pending.copied_back.discard, work)
        if own_timeout is not None:
            until_it_ends.enter_context(own_timeout)
        until_it_ends.callback(work.outcome)
        self._callbacks.add(request, until_it_ends.close)
        return work

    def transfer(
        self, name: str, inputs: Tensors, outputs: Tensors, peer: int | None, tag: int
    ) -> Work:
        """Starts a send of `inputs`, or a receive into `outputs`."""
        if (tensor := (inputs or outputs)[0]).is_cuda:
            return self._cuda_messages.start(name, tensor, peer, tag)
        source = target = finish = None
        if inputs:
            source = span(tensor if is_plain(tensor) else joined(inputs))
        else:
            out, finish = (tensor, None) if is_plain(tensor) else staged(outputs)
            target = span(out)
        request = self._host.start((name, source, target, None, peer, tag, None, 0))
        work = TransferWork(inputs or outputs, request, finish, self._poller)
        if finish is not None:
            self._poller.add(request, work.outcome)
        return work

    def check(self) -> None:
        for comm in self._cuda_communicators():
            comm.check()
        self._host.check()

    def barrier(self, name: str, inputs: Tensors, outputs: Tensors, opts: Any) -> Work:
        """If it blocks, it also waits for the collectives so far."""
        if opts.asyncOp:
            return self.make(name, inputs, outputs, opts)
        if self._cuda is not None:
            self._cuda.comm.synchronize()
            # Copies back into the outputs follow the collectives.
            self._cuda.own.synchronize()
        work = self.make(name, inputs, outputs, opts)
        self._finish_copies()
        return work

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        monitored_barrier(self._host, self.global_ranks, timeout, wait_all_ranks)

    def _finish_copies(self) -> None:
        for work in list(self._pending.copied_back):
            work.complete()

    def close(self) -> None:
        """Lets the collectives so far end first, since the peers may need this rank for them."""
        self._cuda_messages.finish_sends()
        self._host.prepare_to_close()
        with suppress(Error):
            if self._last_started is not None:
                self._last_started.wait()
            self._finish_copies()
        with ExitStack() as closing:
            for comm in [self._host, *reversed(self._cuda_communicators())]:
                closing.callback(comm.close)

    def revoke(self) -> None:
        for comm in self._cuda_communicators():
            comm.revoke()
        self._host.revoke()

    def abort(self) -> None:
        for comm in self._cuda_communicators():
            comm.abort()
        self._host.abort()


@atexit.register
def join_callback_threads() -> None:
    """A thread left inside torch would abort the exit. Closing ends the requests they await."""
    EXITING.set()
    for channel in list(CHANNELS):
        channel._cuda_messages.finish_sends()
    while threads := running_callback_threads():
        threads[0].join(0.5)
        if threads[0].is_alive():
            for channel in list(CHANNELS):
                for comm in [channel._host, *channel._cuda_messages.communicators()]:
                    with suppress(Error):
                        comm.close()
