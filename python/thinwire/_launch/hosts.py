"""Several hosts on one machine, each behind a capped link.

A host is a network namespace, joined to a bridge in one more. They have no names, and touch nothing
of the machine's own network. Each lasts as long as a process that waits on our pipe, so none can be
left behind.
"""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

_MOST_HOSTS = 254


class HostsUnavailableError(RuntimeError):
    """This system does not let us make namespaces or shape their links."""


def interface_bytes_sent() -> int:
    """The bytes that have left a launched rank's network interface, as the kernel counts them."""
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    raise ValueError(f"there is no network interface {interface!r}")


class Hosts:
    """``count`` hosts, each link capped both ways at ``rate`` bits per second, or not at all."""

    INTERFACE = "eth0"

    def __init__(self, count: int, rate: int | None) -> None:
        if count > _MOST_HOSTS:
            raise HostsUnavailableError(f"the limit is {_MOST_HOSTS} hosts")
        self.count = count
        self._holders = contextlib.ExitStack()
        # Inside a user namespace of its own, anyone may do what otherwise takes root.
        self._as_user = os.geteuid() != 0 or not _works([_tool("unshare"), "--net", "true"])
        try:
            own_user = ["--user", "--map-root-user"] if self._as_user else []
            self._switch = self._hold([_tool("unshare"), *own_user, "--net"])
            self._configure(
                self._switch, "ip", ["link add name hub type bridge", "link set hub up"]
            )
            self._hosts = [self._add_host(index) for index in range(count)]
            if rate is not None:
                self.cap(rate)
        except BaseException:
            self._holders.close()
            raise

    def address(self, index: int) -> str:
        return f"10.77.0.{index + 1}"

    def command(self, index: int, command: Sequence[str], *, from_host: bool = False) -> list[str]:
        """``command``, to be run on host ``index``. It keeps the process id that it starts with.

        ``from_host`` is for a caller that is itself on one of the hosts.
        """
        return [*self._enter(self._hosts[index], from_host), *command]

    def cap(self, rate: int) -> None:
        """Sets the rate of every link, even while it is in use."""
        for index, host in enumerate(self._hosts):
            for namespace, device in ((self._switch, f"port{index}"), (host, self.INTERFACE)):
                cap = f"qdisc replace dev {device} root tbf rate {rate}bit burst 256kb latency 50ms"
                self._configure(namespace, "tc", [cap])

    def __enter__(self) -> "Hosts":
        return self

    def __exit__(self, *_: object) -> None:
        self._holders.close()

    def _add_host(self, index: int) -> int:
        host = self._hold([*self._enter(self._switch), _tool("unshare"), "--net"])
        port, own = f"port{index}", self.INTERFACE
        cable = f"link add name {port} type veth peer name {own} netns {host}"
        self._configure(self._switch, "ip", [cable, f"link set {port} master hub up"])
        address = f"address add {self.address(index)}/24 dev {own}"
        self._configure(host, "ip", [address, f"link set {own} up", "link set lo up"])
        return host

    def _hold(self, unshare: Sequence[str]) -> int:
        holder = self._holders.enter_context(
            subprocess.Popen(
                [*unshare, "sh", "-c", "echo ready; read _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,  # Out of Ctrl-C's reach.
            )
        )
        assert holder.stdout is not None
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise HostsUnavailableError(f"cannot make a network namespace ({answer})")
        return holder.pid

    def _enter(self, holder: int, inside: bool = False) -> list[str]:
        own_user = ["--user", "--preserve-credentials"] if self._as_user and not inside else []
        return [_tool("nsenter"), f"--target={holder}", *own_user, "--net"]

    def _configure(self, holder: int, tool: str, lines: Sequence[str]) -> None:
        command = [*self._enter(holder), _tool(tool), "-batch", "-"]
        done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
        if done.returncode != 0:
            raise HostsUnavailableError(f"{tool} failed ({' '.join(done.stderr.split())})")


def _tool(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if found is None:
        raise HostsUnavailableError(f"{name} is missing: install iproute2 and util-linux")
    return found


def _works(command: Sequence[str]) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0
