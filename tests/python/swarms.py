"""Creates the peers of a swarm, in this process over loopback or in network namespaces."""

import contextlib
import ctypes
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import thinwire as tw
from thinwire._launch.hosts import Hosts, HostsUnavailableError, _find_tool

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


class Internet(Hosts):
    """Simulated hosts that can be partitioned, or given a private network behind a NAT."""

    def __init__(self, count, rate):
        try:
            super().__init__(count, rate)
        except HostsUnavailableError as error:
            pytest.skip(str(error))
        self._configure(
            self._switch, "ip", ["link add name other type bridge", "link set other up"]
        )

    def place(self, index):
        """Returns the id of the process that holds a host's namespaces, to pass to ``enter``."""
        return self._hosts[index]

    def entry(self, index):
        return f"{self.address(index)}:{PORT}"

    def cut_off(self, indices):
        """Partitions these hosts from the rest. An empty ``indices`` heals the partition."""
        moves = [
            f"link set port{index} master {'other' if index in indices else 'hub'}"
            for index in range(self.count)
        ]
        self._configure(self._switch, "ip", moves)

    def behind_nat(self, index):
        """Creates a host behind a NAT on host ``index``, and returns its place for ``enter``.

        All hosts that are created this way have the same private address.
        """
        router = self._hosts[index]
        home = self._create_namespace([*self._enter(self._switch), _find_tool("unshare"), "--net"])
        cable = f"link add name lan type veth peer name eth0 netns {home}"
        self._configure(
            router, "ip", [cable, "address add 192.168.1.1/24 dev lan", "link set lan up"]
        )
        own = ["address add 192.168.1.2/24 dev eth0", "link set eth0 up", "link set lo up"]
        self._configure(home, "ip", [*own, "route add default via 192.168.1.1"])
        rules = (
            "table ip nat { chain out { type nat hook postrouting priority 100; masquerade; }; }"
        )
        for command in (
            [_find_tool("nft"), rules],
            ["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"],
        ):
            subprocess.run([*self._enter(router), *command], check=True, timeout=30)
        return home


def enter(place):
    """Moves this process, which must have only one thread, into the namespaces of ``place``."""
    for kind in ("user", "net"):
        theirs = Path(f"/proc/{place}/ns/{kind}")
        if not theirs.samefile(f"/proc/self/ns/{kind}"):
            with theirs.open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                    raise OSError(os.strerror(ctypes.get_errno()))
