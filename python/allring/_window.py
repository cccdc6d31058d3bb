"""Windows."""

from typing import Self

from . import _native


class Window:
    """Memory that every rank has registered with a communicator. It keeps this rank's array.

    Peers can put data into it, and a CUDA collective on it stages nothing.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Window) -> None:
        self._native = native

    def close(self) -> None:
        """Deregisters this rank's part, once its CUDA calls have ended. Deleting it does too."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
