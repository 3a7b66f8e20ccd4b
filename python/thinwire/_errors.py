"""What can go wrong. A caller's own mistake is a plain ValueError or TypeError instead."""

import builtins


class Error(RuntimeError):
    """Base of every Thinwire error."""

    __module__ = "thinwire"


class PeerLostError(Error, ConnectionError):
    """The peer ``rank`` died, left or stayed silent while an operation still needed it."""

    __module__ = "thinwire"

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.rank)


class TimeoutError(Error, builtins.TimeoutError):
    """Every peer is alive, but nothing moved for the length of the timeout."""

    __module__ = "thinwire"


class MismatchError(Error):
    """Two ranks disagree about an operation or about the job. The message names both sides."""

    __module__ = "thinwire"


class DecodeError(Error, ValueError):
    """Encoded data or saved state is not what it claims to be."""

    __module__ = "thinwire"
