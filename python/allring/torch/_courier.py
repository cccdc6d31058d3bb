"""The threads that act on requests as they end."""

import atexit
import threading
from collections import deque
from collections.abc import Callable

from .._native import Request

Errand = Callable[[], object]


class Courier:
    """Runs errands in order, each of which waits for a request, on a thread that lasts as long."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Request, Errand]] = deque()
        self._lock = threading.Lock()

    def add(self, request: Request, errand: Errand) -> None:
        with self._lock:
            self._queue.append((request, errand))
            if len(self._queue) == 1:
                CourierThread(self).start()

    def queued(self) -> list[tuple[Request, Errand]]:
        with self._lock:
            return list(self._queue)

    def run(self) -> None:
        while True:
            self._queue[0][1]()
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return


class CourierThread(threading.Thread):
    def __init__(self, courier: Courier) -> None:
        super().__init__(target=courier.run, name="allring-courier", daemon=True)
        self.courier = courier


@atexit.register
def dismiss_couriers() -> None:
    """A peer that never comes must not delay the exit, and a thread left inside torch aborts it."""
    while threads := [each for each in threading.enumerate() if isinstance(each, CourierThread)]:
        for thread in threads:
            for request, _ in thread.courier.queued():
                if not request.done():
                    request.cancel()
        threads[0].join(0.05)
