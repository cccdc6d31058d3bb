"""The exceptions."""

from collections.abc import Sequence


class Error(RuntimeError):
    """Any failure. The wording of its text may change."""

    rank: int | None = None
    """The rank on which the call failed, if that is known."""
    peers: tuple[int, ...] = ()
    """The ranks at fault: those that died, never came, cancelled or disagree."""


class InvalidArgumentError(Error, ValueError):
    """An argument was refused. Nothing was sent, and the communicator still works."""


class UnsupportedError(Error, TypeError):
    """allring cannot do this, or not with this type. The communicator still works."""


class ConfigurationError(Error):
    """A variable or option is malformed, unavailable here, or differs between ranks."""


class PeerLostError(Error):
    """A peer died, fell silent, or left while a call still needed it."""


class MismatchError(Error):
    """Ranks made different calls."""


class DeadlineError(Error, TimeoutError):
    """The timeout passed."""


class CancelledError(Error):
    """A rank cancelled a call, or revoked or aborted the communicator."""


BY_KIND: dict[str, type[Error]] = {
    "InvalidArgument": InvalidArgumentError,
    "Unsupported": UnsupportedError,
    "Configuration": ConfigurationError,
    "PeerLost": PeerLostError,
    "Mismatch": MismatchError,
    "Timeout": DeadlineError,
    "Cancelled": CancelledError,
}


def make(kind: str, text: str, rank: int | None, peers: Sequence[int]) -> Error:
    error = BY_KIND.get(kind, Error)(text)
    error.rank, error.peers = rank, tuple(peers)
    return error
