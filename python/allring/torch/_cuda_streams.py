"""Which stream a CUDA collective runs on, and what it must follow.

The library runs a group's collectives in order, across streams. But a tensor that is not contiguous
is copied before its call and copied back after it, so those copies have to be put in order here.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from time import monotonic

import torch
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError, Error
from .._native import Communicator
from ._dynamo import never_compiled
from ._timeouts import NO_TIMEOUT
from ._work import Work, ends_by

# Puts a call, with its copies, on the current stream, whose address it is given.
Enqueue = Callable[[int], object]


def is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def as_stored(tensor: Tensor) -> Tensor:
    """`record_stream` fails on a conjugated or negated view."""
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return tensor._neg_view() if tensor.is_neg() else tensor


class CudaStreams:
    """A blocking call runs on the caller's stream, and any other on a stream of the group's own."""

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        self.comm, self.device = comm, device
        self.own = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self.calls_started = 0
        # The address of the stream that last waited for `own`, and how many calls it waited for.
        self._followed = 0, 0

    def run(self, enqueue: Enqueue) -> None:
        current = torch.cuda.current_stream(self.device)
        following = current.cuda_stream, self.calls_started
        # A graph cannot wait for work outside it. PyTorch waits for that before it captures.
        if self.calls_started and following != self._followed:
            if is_capturing(current) == is_capturing(self.own):
                current.wait_stream(self.own)
                self._followed = following
        enqueue(current.cuda_stream)

    def start(self, enqueue: Enqueue, used: Sequence[Tensor], results: Sequence[Tensor]) -> Work:
        for tensor in used:
            if tensor.is_cuda:
                as_stored(tensor).record_stream(self.own)
        self.own.wait_stream(torch.cuda.current_stream(self.device))
        self.calls_started += 1
        with torch.cuda.stream(self.own):
            enqueue(self.own.cuda_stream)
        return StreamWork(results, used, self)


@never_compiled
class StreamWork(Work):
    """A call on the group's own stream."""

    def __init__(
        self, tensors: Sequence[Tensor], used: Sequence[Tensor], streams: CudaStreams
    ) -> None:
        super().__init__(tensors)
        # `record_stream` does nothing for memory that is not from PyTorch's allocator.
        self._used = used
        self._streams, self._number = streams, streams.calls_started
        self._end = streams.own.record_event()

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        """As with NCCL, the current stream waits, and with a timeout this thread does too."""
        if timeout > NO_TIMEOUT:
            if not ends_by(self.is_completed, monotonic() + timeout.total_seconds()):
                raise DeadlineError(f"the call did not end within {timeout}")
            self._streams.comm.check()
        torch.cuda.current_stream(self._streams.device).wait_event(self._end)
        self._used = ()
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def exception(self) -> Exception | None:
        try:
            self._streams.comm.check()
        except Error as error:
            return error
        return None

    def _get_future(self) -> Future[list[Tensor]]:
        # A future's users wait for the stream on which it was completed, which must not be one
        # with later calls on it.
        stream = self._streams.own
        if self._number != self._streams.calls_started:
            stream = torch.cuda.Stream(stream.device)  # type: ignore[no-untyped-call]
            stream.wait_event(self._end)
        with torch.cuda.stream(stream):
            return super()._get_future()
