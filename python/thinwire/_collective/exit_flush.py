"""Gets a rank's last bytes to its peers in a process that ends without closing its groups.

A forked child of ``multiprocessing`` runs no ``atexit`` handlers. Its sockets are reset by the next
heartbeat that reaches them, and the kernel then drops what it had not yet sent.
"""

import functools
import math
import multiprocessing
import multiprocessing.util
import os
import time

from thinwire import _core

_STALL_LIMIT = 10.0


def flush_at_exit() -> None:
    """Does nothing outside a child of ``multiprocessing``, or if it was called there before."""
    if multiprocessing.parent_process() is not None:
        _register(os.getpid())


@functools.cache
def _register(process: int) -> None:
    multiprocessing.util.Finalize(None, _flush, exitpriority=0)


def _flush() -> None:
    least, deadline = math.inf, math.inf
    while (left := _core.unacknowledged_bytes()) and time.monotonic() < deadline:
        if left < least:
            least, deadline = left, time.monotonic() + _STALL_LIMIT
        time.sleep(0.005)
