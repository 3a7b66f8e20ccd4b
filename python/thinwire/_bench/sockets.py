"""Counts the bytes that this process sends over TCP, whichever library sends them."""

import contextlib
import os
import socket
import struct
from pathlib import Path

_TCP_INFO = struct.Struct("200xQ")
"""Linux's ``tcp_info``, up to its field ``tcpi_bytes_sent``."""


class SentBytes:
    """Reads the process's own sockets, because other programs may share its network interface."""

    def __init__(self) -> None:
        self._by_socket: dict[int, int] = {}

    def total(self) -> int:
        """Returns the bytes so far. A socket that has closed keeps its last count."""
        for path in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):  # It is no TCP socket, or has just been closed.
                self._read(int(path.name))
        return sum(self._by_socket.values())

    def _read(self, descriptor: int) -> None:
        borrowed = socket.socket(fileno=descriptor)
        try:
            info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            [self._by_socket[os.fstat(descriptor).st_ino]] = _TCP_INFO.unpack(info)
        finally:
            borrowed.detach()
