"""Creates the peers of a swarm, in this process over loopback or in network namespaces."""

import contextlib
import ctypes
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import thinwire as tw
from thinwire._launch import internet
from thinwire._launch.hosts import HostsUnavailableError

SECRET = hashlib.sha256(b"the same in every process of the tests").hexdigest()
PORT = 4747


@contextlib.contextmanager
def swarm_of(*peers):
    """Yields peers, given their count or each one's options. All join through the first peer."""
    with contextlib.ExitStack() as stack:
        made = []
        for options in [{}] * peers[0] if isinstance(peers[0], int) else peers:
            entry = [peer.address for peer in made[:1]]
            made.append(stack.enter_context(tw.Swarm("test", SECRET, entry, **options)))
        yield made


def map_in_threads(body, *arguments):
    """Calls ``body`` on the zipped ``arguments`` in parallel threads, and returns the results."""
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(body, *arguments))


def average_all(peers, tensors, **options):
    return map_in_threads(lambda peer, own: peer.average(own, **options), peers, tensors)


class Internet(internet.Internet):
    """It skips the test if this machine cannot make the hosts."""

    def __init__(self, count, rate):
        try:
            super().__init__(count, rate)
        except HostsUnavailableError as error:
            pytest.skip(str(error))

    def entry(self, index):
        return f"{self.address(index)}:{PORT}"


def enter(place):
    """Moves this process, which must have only one thread, into the namespaces of ``place``."""
    for kind in ("user", "net"):
        theirs = Path(f"/proc/{place}/ns/{kind}")
        if not theirs.samefile(f"/proc/self/ns/{kind}"):
            with theirs.open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                    raise OSError(os.strerror(ctypes.get_errno()))
