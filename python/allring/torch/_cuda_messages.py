"""Sends and receives of CUDA tensors.

PyTorch's messages have tags, may come from any rank, and must not wait for each other. The
library's CUDA messages match in FIFO order, and a kernel that waits for one can block the whole
GPU. So messages are always matched on the host, and a small one travels there too.

A large one uses a rendezvous protocol. The sender's header (RTS) takes its place on the host, and
the receiver answers (CTS) with the id of a communicator for the two of them. Both launch their
kernels only once their tensors are ready and neither has another message on its GPU.
"""

import random
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count

import torch
from torch import Tensor

from .. import _native
from .._errors import Error, MismatchError, UnsupportedError
from ._callbacks import Poller
from ._monitored_barrier import TAG as BARRIER_TAG
from ._tensors import copy_back, is_plain, joined, span
from ._timeouts import in_seconds
from ._work import CudaTransferWork, TransferWork, Work, ends_by

# Below this, the rendezvous would take longer than the copies that it saves.
MIN_RENDEZVOUS_BYTES = 1 << 20
# The tag of the answer, and the sender's device.
HEADER = struct.Struct("<IB")
ANSWER_TAGS = range(BARRIER_TAG + 1, 1 << 32)
ID_BYTES = 128
MAX_PAUSE, CLOSE_SECONDS = 0.0005, 5

# Held by the thread whose message is on a GPU.
GPU_LOCK = threading.Lock()


@dataclass
class Connection:
    """Carries one rank's large messages to another. The receiver's lock puts them in order."""

    id: bytes = b""
    comm: _native.Communicator | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@contextmanager
def gpu_locks_of_both(comm: _native.Communicator) -> Iterator[None]:
    """A rank that gets only its own lets go again, so that ranks cannot wait in a cycle."""
    comm.run(("barrier", None, None, None, None, 0, None, 0))
    while True:
        held = GPU_LOCK.acquire(timeout=random.SystemRandom().uniform(0, 2 * MAX_PAUSE))
        try:
            both = bytearray([held])
            comm.run(("all-reduce", both, both, "min", None, 0, None, 0))
            if both[0]:
                yield
                return
        finally:
            if held:
                GPU_LOCK.release()


def end_of_current_stream(tensor: Tensor) -> torch.cuda.Event:
    return torch.cuda.current_stream(tensor.device).record_event()  # type: ignore[no-any-return]


def copy_and_wait(tensor: Tensor, buffer: Tensor) -> None:
    """It avoids the caller's stream, where later calls may be waiting for this message."""
    stream = torch.cuda.Stream(tensor.device)  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        copy_back(tensor, buffer)
    stream.synchronize()


class CudaMessages:
    """A group's. When a message's work has ended, its tensor is ready for every stream."""

    def __init__(
        self, host: _native.Communicator, poller: Poller, timeout: timedelta, interfaces: str | None
    ) -> None:
        self._host, self._interfaces, self.seconds = host, interfaces, in_seconds(timeout)
        self.name, self.global_ranks = "", list(range(host.size))
        self._poller, self._quick_poller = poller, Poller(MAX_PAUSE)
        self._sends_made = count()
        self._sending: dict[CudaTransferWork, _native.Request] = {}
        self._outgoing: defaultdict[bytes, Connection] = defaultdict(Connection)
        # By the sender, its device and ours.
        self._incoming: dict[tuple[int, int, int], Connection] = {}
        # What this rank has sent to itself, by the tag of the answer.
        self._to_self: dict[int, tuple[Tensor, torch.cuda.Event]] = {}
        self._streams: dict[int, _native.CudaStream] = {}

    def communicators(self) -> list[_native.Communicator]:
        connections = [*self._outgoing.values(), *self._incoming.values()]
        return [each.comm for each in connections if each.comm is not None]

    def start(self, name: str, tensor: Tensor, peer: int | None, tag: int) -> Work:
        with torch.cuda.device(tensor.device):
            if torch.cuda.is_current_stream_capturing():
                raise UnsupportedError(f"a {name} cannot be captured in a CUDA graph")
        if name == "receive":
            return self._receive(tensor, peer, tag)
        data = tensor if is_plain(tensor) else joined([tensor])
        if data.nbytes < MIN_RENDEZVOUS_BYTES:
            request = self._on_host("send", span(data.cpu()), peer, tag)
            return TransferWork([tensor], request, None, self._poller)
        return self._send_large(tensor, data, peer, tag)

    def _on_host(self, name: str, array: object, peer: int | None, tag: int) -> _native.Request:
        data, out = (array, None) if name == "send" else (None, array)
        return self._host.start((name, data, out, None, peer, tag, None, 0))

    def _send_large(self, tensor: Tensor, data: Tensor, peer: int | None, tag: int) -> Work:
        ready, id = end_of_current_stream(data), bytearray(ID_BYTES)
        answer_tag = ANSWER_TAGS[next(self._sends_made) % len(ANSWER_TAGS)]
        if peer == self._host.rank:
            self._to_self[answer_tag] = data, ready
        header = self._on_host("send", HEADER.pack(answer_tag, data.get_device()), peer, tag)
        answer = self._on_host("receive", id, peer, answer_tag)

        def finish() -> None:
            if peer is None or peer == self._host.rank:
                return
            with self._failing_together():
                header.wait()
                connection = self._outgoing[bytes(id)]
                connection.id = bytes(id)
                ready.synchronize()
                self._move(connection, "send", data, [self._host.rank, peer])

        work = CudaTransferWork([tensor], answer, finish, self._quick_poller)
        self._sending[work] = answer
        self._quick_poller.add(answer, lambda: (work.outcome(), self._sending.pop(work)))
        return work

    def _receive(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        plain, is_large = is_plain(tensor), tensor.nbytes >= MIN_RENDEZVOUS_BYTES
        device = tensor.device if is_large else "cpu"
        is_direct = plain and is_large
        out = tensor if is_direct else torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        ready, header = end_of_current_stream(tensor), bytearray(HEADER.size)
        request = self._on_host("receive", header if is_large else span(out), peer, tag)

        def finish() -> None:
            ready.synchronize()
            if is_large:
                self._receive_large(out, request.wait(), *HEADER.unpack(header))
            if not is_direct:
                copy_and_wait(tensor, out)

        poller = self._quick_poller if is_large else self._poller
        work = CudaTransferWork([tensor], request, finish, poller)
        poller.add(request, work.outcome)
        return work

    def _receive_large(self, out: Tensor, peer: int | None, answer_tag: int, device: int) -> None:
        if peer is None or peer == self._host.rank:
            return self._receive_from_self(out, answer_tag)
        connection = self._incoming.setdefault((peer, device, out.get_device()), Connection())
        with connection.lock, self._failing_together():
            connection.id = connection.id or _native.unique_id(self._options() | {"address": ""})
            self._on_host("send", connection.id, peer, answer_tag).wait()
            self._move(connection, "receive", out, [peer, self._host.rank])

    def _receive_from_self(self, out: Tensor, answer_tag: int) -> None:
        data, ready = self._to_self.pop(answer_tag)
        with self._failing_together():
            sent, received = (f"{each.numel()} x {each.dtype}" for each in (data, out))
            if sent != received:
                raise MismatchError(f"this rank sent itself {sent}, and received {received}")
            ready.synchronize()
            copy_and_wait(out, data.view(out.shape))
            self._on_host("send", bytes(ID_BYTES), self._host.rank, answer_tag).wait()

    def _options(self) -> dict[str, object]:
        return {"timeout": self.seconds, "interfaces": self._interfaces}

    def _join(self, id: bytes, pair: list[int], device: int) -> _native.Communicator:
        # No stream of the program's waits for it, and its errors reach the program through `wait`.
        options = self._options() | {"cuda_device": device, "hold_failed_streams": False}
        comm = _native.Communicator(id, pair.index(self._host.rank), 2, options)
        comm.set_name(f"messages of {self.name} on CUDA")
        comm.set_global_ranks([self.global_ranks[rank] for rank in pair])
        return comm

    def _move(self, connection: Connection, name: str, tensor: Tensor, pair: list[int]) -> None:
        device = tensor.get_device()
        data, out, peer = (span(tensor), None, 1) if name == "send" else (None, span(tensor), 0)
        try:
            if connection.comm is None:
                connection.comm = self._join(connection.id, pair, device)
            with gpu_locks_of_both(connection.comm):
                if device not in self._streams:
                    self._streams[device] = _native.CudaStream(device)
                stream = self._streams[device].address
                connection.comm.run((name, data, out, None, peer, 0, None, stream))
                connection.comm.synchronize()
        except Error as error:
            error.rank, error.peers = self._host.rank, tuple(pair[n] for n in error.peers)
            raise

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """A failure ends the group, as on the host. Otherwise the peer would wait."""
        try:
            yield
        except BaseException as error:
            for comm in [*self.communicators(), self._host]:
                comm.revoke_after(f"{type(error).__name__}: {error}")
            raise

    def finish_sends(self) -> None:
        """A large send needs its receiver's program, so the wait for each is limited."""
        for work, answer in list(self._sending.items()):
            if not ends_by(answer.done, time.monotonic() + CLOSE_SECONDS):
                return
            work.outcome()
