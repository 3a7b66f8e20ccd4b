"""Simulated hosts with the troubles of the internet, for the tests and benchmarks of swarms."""

import subprocess
from collections.abc import Container, Sequence

from thinwire._launch.hosts import Hosts, _find_tool


class Internet(Hosts):
    """Hosts that can be partitioned, or given a private network behind a NAT.

    A host's *place* is the id of the process that holds its namespaces.
    """

    def __init__(self, count: int, rate: int | None) -> None:
        super().__init__(count, rate)
        self._configure(
            self._switch, "ip", ["link add name other type bridge", "link set other up"]
        )

    def place(self, index: int) -> int:
        return self._hosts[index]

    def command_at(self, place: int, command: Sequence[str]) -> list[str]:
        return [*self._enter(place), *command]

    def cut_off(self, indices: Container[int]) -> None:
        """Partitions these hosts from the rest. An empty ``indices`` heals the partition."""
        moves = [
            f"link set port{index} master {'other' if index in indices else 'hub'}"
            for index in range(self.count)
        ]
        self._configure(self._switch, "ip", moves)

    def behind_nat(self, index: int) -> int:
        """Creates a host behind a NAT on host ``index``, and returns its place.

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
