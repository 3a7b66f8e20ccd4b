"""Thinwire's exceptions. Invalid arguments raise a plain ValueError or TypeError instead."""

import builtins


class Error(RuntimeError):
    """The base class of Thinwire's exceptions."""

    __module__ = "thinwire"


class PeerLostError(Error, ConnectionError):
    """A peer died, left or stayed silent while an operation still needed it.

    Args:
        message: The error message.
        rank: The rank of the lost peer.

    Attributes:
        rank: The rank of the lost peer.
    """

    __module__ = "thinwire"

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.rank)


class TimeoutError(Error, builtins.TimeoutError):
    """Every peer is alive, but an operation made no progress for the length of the timeout."""

    __module__ = "thinwire"


class MismatchError(Error):
    """Two ranks disagree about an operation or about the job. The message names both sides."""

    __module__ = "thinwire"


class DecodeError(Error, ValueError):
    """Encoded data or saved state is damaged, or is of the wrong kind or version."""

    __module__ = "thinwire"
