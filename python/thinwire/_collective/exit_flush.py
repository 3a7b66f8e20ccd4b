"""Delivers a rank's last bytes to its peers, if its process ends without closing its groups.

A forked child of ``multiprocessing`` runs no ``atexit`` handlers. Its sockets are reset by the next
heartbeat that reaches them, and the kernel then drops any data that it has not yet sent.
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
    """Makes a child of ``multiprocessing`` flush at exit. Does nothing in other processes."""
    if multiprocessing.parent_process() is not None:
        _register(os.getpid())


@functools.cache
def _register(pid: int) -> None:
    """Registers the flush once for each process. ``pid`` is only the key of the cache."""
    multiprocessing.util.Finalize(None, _flush, exitpriority=0)


def _flush() -> None:
    """Waits until all sent bytes are acknowledged, or progress stops for ``_STALL_LIMIT`` s."""
    min_pending, deadline = math.inf, math.inf
    while (pending := _core.unacknowledged_bytes()) and time.monotonic() < deadline:
        if pending < min_pending:
            min_pending, deadline = pending, time.monotonic() + _STALL_LIMIT
        time.sleep(0.005)
