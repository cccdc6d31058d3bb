"""What a call returns, on the host and on CUDA."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._errors import DeadlineError, Error
from .._native import Request
from ._tensors import Finish

NO_TIMEOUT = timedelta(0)


class Work(dist.Work):
    """A call that was over, or on the caller's stream, when it returned."""

    _earlier: Sequence["Work"] = ()

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def stand_for(self, earlier: Sequence["Work"], tensors: Sequence[Tensor]) -> None:
        self._earlier, self._tensors = earlier, tensors

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return list(self._tensors)

    def get_future(self) -> Future[list[Tensor]]:
        devices = {tensor.device for tensor in self._tensors if tensor.is_cuda}
        future: Future[list[Tensor]] = Future(devices=list(devices))
        future.set_result(self.result())
        return future


class StreamWork(Work):
    """A call on a stream of the group's own."""

    def __init__(self, tensors: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        super().__init__(tensors)
        self._device, self._end = stream.device, stream.record_event()
        self._future = super().get_future()

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        torch.cuda.current_stream(self._device).wait_event(self._end)
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())

    def get_future(self) -> Future[list[Tensor]]:
        return self._future


class HostWork(Work):
    """A request. If it has something to finish, or a future, a courier waits for it."""

    def __init__(
        self, tensors: Sequence[Tensor], request: Request, finish: Finish, courier: "Courier"
    ) -> None:
        super().__init__(tensors)
        self._request, self._finish, self._courier = request, finish, courier
        self._lock = threading.Lock()
        self._future: Future[list[Tensor]] | None = None
        self._source: int | None = None
        if finish is not None:
            courier.add(self)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        if timeout > NO_TIMEOUT:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._request.done():
                if time.monotonic() > deadline:
                    raise DeadlineError(f"the call did not end within {timeout}")
                time.sleep(0.001)
        self._source = self._request.wait()
        for work in self._earlier:
            work.wait()
        with self._lock:
            if self._finish is not None:
                with torch.inference_mode(any(map(Tensor.is_inference, self._tensors))):
                    self._finish()
                self._finish = None
        return True

    def is_completed(self) -> bool:
        if self._request.done():
            self.exception()
            return True
        return False

    def exception(self) -> Error | None:
        try:
            if self._request.done():
                self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def _source_rank(self) -> int:
        return -1 if self._source is None else self._source

    source_rank = _source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._inner: Future[list[Tensor]] = Future()
            # An exception reaches C++ only if a callback raises it.
            self._future = self._inner.then(lambda inner: inner.wait())
            self._courier.add(self)
        return self._future

    def deliver(self) -> None:
        try:
            self.wait()
        except Exception as error:
            if self._future is not None and not self._inner.done():
                self._inner.set_exception(error)
        else:
            if self._future is not None and not self._inner.done():
                self._inner.set_result(self.result())


class Courier:
    """Delivers work in order, on a thread that lasts while there is some."""

    def __init__(self) -> None:
        self._queue: deque[HostWork] = deque()
        self._lock = threading.Lock()

    def add(self, work: HostWork) -> None:
        with self._lock:
            self._queue.append(work)
            if len(self._queue) == 1:
                threading.Thread(target=self._run, name="allring-courier").start()

    def _run(self) -> None:
        while True:
            self._queue[0].deliver()
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return

    def catch_up(self) -> None:
        """Finishes the queued work on this thread."""
        with self._lock:
            queued = list(self._queue)
        for work in queued:
            work.wait()
