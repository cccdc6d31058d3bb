"""The calls, which a communicator makes, starts or groups."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeAlias, TypeVar

from ._errors import InvalidArgumentError
from ._window import Window

if TYPE_CHECKING:
    from ._native import CallDescription


@dataclass(frozen=True)
class PreMulSum:
    """The sum, after each rank has multiplied its elements by a factor of its own."""

    factor: float


Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"] | PreMulSum

# Anything with the buffer protocol or DLPack, or a number.
Array: TypeAlias = object
Made = TypeVar("Made")


def narrows(data: Array, out: Array) -> bool:
    wide, narrow = (str(getattr(array, "dtype", "")) for array in (data, out))
    return wide.endswith("float32") and narrow.endswith("float16")


def describe_norm(
    residual: Array,
    weight: Array,
    eps: float,
    quantized: Array | None,
    scale: Array | None,
    row_scales: Array | None,
) -> tuple[object, ...]:
    if (scale is not None) + (row_scales is not None) != (quantized is not None):
        raise InvalidArgumentError("quantized goes with exactly one of scale and row_scales")
    scales = scale if row_scales is None else row_scales
    quantization = None if quantized is None else (quantized, scales, row_scales is not None)
    return residual, weight, eps, quantization


class Calls(ABC, Generic[Made]):
    """Arrays are contiguous, and their shapes do not matter. Parts for each rank are in rank order.

    Elements are counted in C order, even those of a NumPy array in Fortran order. A number stands
    for an array of one element. Where `out` is left out, the call then returns its result.

    On CUDA memory, `stream` is the address of a stream, and 0 is the default one.
    """

    __slots__ = ()
    rank: int
    size: int

    @abstractmethod
    def _make(self, call: CallDescription) -> Made: ...

    def all_reduce(
        self, data: Array, out: Array | None = None, *, op: Op = "sum", stream: int = 0
    ) -> Made:
        """Reduces all ranks' `data` into `out`, or in place.

        If `data` is float32, `out` may be float16 or bfloat16. Only the result is then rounded.
        """
        out = data if out is None else out
        return self._make(("all-reduce", data, out, op, None, 0, None, stream))

    def all_reduce_rms_norm(
        self,
        data: Array,
        residual: Array,
        weight: Array,
        out: Array | None = None,
        *,
        eps: float = 1e-6,
        quantized: Array | None = None,
        scale: Array | None = None,
        row_scales: Array | None = None,
        stream: int = 0,
    ) -> Made:
        """Adds the sum of all ranks' `data` to `residual`, and stores the RMSNorm of its rows.

        That goes to `out`, or in place. `weight` is one row. `quantized` gets it too, as fp8 e4m3:
        over `scale`, which holds one float32, or over the `row_scales` that the call stores.
        """
        norm = describe_norm(residual, weight, eps, quantized, scale, row_scales)
        out = data if out is None else out
        return self._make(("all-reduce-rms-norm", data, out, norm, None, 0, None, stream))

    def broadcast(self, data: Array, *, root: int, stream: int = 0) -> Made:
        """Copies the root's `data` into that of every other rank."""
        if data is None:
            raise InvalidArgumentError(
                "broadcast needs an array, not None, or else a number of the root's type, such as 0"
            )
        out = None if root == self.rank else data
        return self._make(("broadcast", data, out, None, root, 0, None, stream))

    def reduce(
        self, data: Array, out: Array | None = None, *, root: int, op: Op = "sum", stream: int = 0
    ) -> Made:
        """As `all_reduce`, but only the root gets the result. If it narrows, all give an `out`."""
        if root == self.rank:
            out = data if out is None else out
        elif not narrows(data, out):
            out = None
        return self._make(("reduce", data, out, op, root, 0, None, stream))

    def all_gather(
        self,
        data: Array,
        out: Array | None = None,
        *,
        counts: Sequence[int] | None = None,
        stream: int = 0,
    ) -> Made:
        """Puts each rank's `data` in its part of `out`. `counts` gives uneven lengths."""
        if counts is None:
            return self._make(("all-gather", data, out, None, None, 0, None, stream))
        return self._make(("all-gather-uneven", data, out, None, None, 0, ((), counts), stream))

    def reduce_scatter(
        self,
        data: Array,
        out: Array,
        *,
        op: Op = "sum",
        counts: Sequence[int] | None = None,
        stream: int = 0,
    ) -> Made:
        """Reduces this rank's part of all ranks' `data` into `out`."""
        if counts is None:
            return self._make(("reduce-scatter", data, out, op, None, 0, None, stream))
        return self._make(("reduce-scatter-uneven", data, out, op, None, 0, (counts, ()), stream))

    def gather(
        self,
        data: Array,
        out: Array | None = None,
        *,
        root: int,
        counts: Sequence[int] | None = None,
        stream: int = 0,
    ) -> Made:
        """As `all_gather`, but only the root needs `out`. All ranks pass `counts`, or none does."""
        out = out if root == self.rank else None
        if counts is None:
            return self._make(("gather", data, out, None, root, 0, None, stream))
        own, parts = self._rooted_counts(counts, root)
        return self._make(("all-to-all-uneven", data, out, None, None, 0, (own, parts), stream))

    def scatter(
        self,
        data: Array | None,
        out: Array,
        *,
        root: int,
        counts: Sequence[int] | None = None,
        stream: int = 0,
    ) -> Made:
        """Copies this rank's part of the root's `data` into `out`. `counts` is as in `gather`."""
        data = data if root == self.rank else None
        if counts is None:
            return self._make(("scatter", data, out, None, root, 0, None, stream))
        own, parts = self._rooted_counts(counts, root)
        return self._make(("all-to-all-uneven", data, out, None, None, 0, (parts, own), stream))

    def _rooted_counts(self, counts: Sequence[int], root: int) -> tuple[list[int], list[int]]:
        """An all-to-all's counts for this rank's own array, and for the one that the root has."""
        if not 0 <= root < self.size:
            raise InvalidArgumentError(f"rank {root} does not exist: there are {self.size} ranks")
        if len(counts) != self.size:
            raise InvalidArgumentError(f"there are {len(counts)} counts for {self.size} ranks")
        own = [counts[self.rank] if peer == root else 0 for peer in range(self.size)]
        return own, list(counts) if root == self.rank else self.size * [0]

    def all_to_all(
        self,
        data: Array,
        out: Array,
        *,
        send_counts: Sequence[int] | None = None,
        receive_counts: Sequence[int] | None = None,
        stream: int = 0,
    ) -> Made:
        """Sends each rank its part of `data`, and puts what each sends in its part of `out`."""
        if send_counts is None and receive_counts is None:
            return self._make(("all-to-all", data, out, None, None, 0, None, stream))
        if send_counts is None or receive_counts is None:
            raise InvalidArgumentError("send_counts and receive_counts must be given together")
        counts = (send_counts, receive_counts)
        return self._make(("all-to-all-uneven", data, out, None, None, 0, counts, stream))

    def barrier(self) -> Made:
        """Ends on no rank before every rank has begun it."""
        return self._make(("barrier", None, None, None, None, 0, None, 0))

    def send(self, data: Array, to: int, *, tag: int = 0, stream: int = 0) -> Made:
        """Sends to a receive of the same tag, type and length. It may have to wait for that."""
        return self._make(("send", data, None, None, to, tag, None, stream))

    def receive(self, out: Array, source: int | None, *, tag: int = 0, stream: int = 0) -> Made:
        """Receives from `source`, or on host memory from any rank if that is `None`.

        On host memory its result is the sender.
        """
        return self._make(("receive", None, out, None, source, tag, None, stream))

    def put_signal(
        self, data: Array, to: int, window: Window, *, offset: int = 0, stream: int = 0
    ) -> Made:
        """Writes `data` into that rank's part of `window`, `offset` bytes in, and signals it."""
        if not isinstance(window, Window):
            raise InvalidArgumentError(f"expected a window from register_window, not {window!r}")
        return self._make(("put-signal", data, None, (window._native, offset), to, 0, None, stream))

    def signal(self, to: int, *, stream: int | None = None) -> Made:
        """Sends a signal, which arrives after the earlier puts. With a `stream` it is a CUDA call.

        The signals of CUDA calls are counted apart from the host's.
        """
        signals = 1, stream is not None
        return self._make(("signal", None, None, signals, to, 0, None, stream or 0))

    def wait_signal(self, source: int, count: int = 1, *, stream: int | None = None) -> Made:
        """Waits for `count` signals and their puts. `stream` is as in `signal`."""
        signals = count, stream is not None
        return self._make(("wait-signal", None, None, signals, source, 0, None, stream or 0))
