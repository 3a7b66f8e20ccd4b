"""Background threads that block in C++, and that are stopped before the interpreter exits.

A thread that returned from C++ during interpreter shutdown would abort the process.
"""

import atexit
import threading
import time
from collections.abc import Callable

from thinwire._collective import group

_started: list[threading.Thread] = []
_lock = threading.Lock()


def start(name: str, target: Callable[[], None]) -> None:
    """Runs ``target`` on a daemon thread. ``target`` must return once every group has closed."""
    thread = threading.Thread(target=target, name=f"thinwire-{name}", daemon=True)
    with _lock:
        _started[:] = [*filter(threading.Thread.is_alive, _started), thread]
        thread.start()


@atexit.register
def stop_all(seconds: float = 5) -> bool:
    """Closes every group, and returns whether all threads ended within ``seconds``."""
    if _started:
        group.close_all()
    deadline = time.monotonic() + seconds
    for thread in _started:
        thread.join(max(0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in _started)
