"""Collective communication between threads, processes and hosts, on host and CUDA memory."""

from ._calls import Op, PreMulSum
from ._communicator import Communicator, Health, MemoryStats, Options, Recovery, Shrunk, unique_id
from ._errors import (
    CancelledError,
    ConfigurationError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    UnsupportedError,
)
from ._native import VERSION
from ._request import Request
from ._shared import empty
from ._window import Window

__version__ = VERSION
__all__ = [
    "CancelledError",
    "Communicator",
    "ConfigurationError",
    "DeadlineError",
    "Error",
    "Health",
    "InvalidArgumentError",
    "MemoryStats",
    "MismatchError",
    "Op",
    "Options",
    "PeerLostError",
    "PreMulSum",
    "Recovery",
    "Request",
    "Shrunk",
    "UnsupportedError",
    "Window",
    "empty",
    "unique_id",
]
