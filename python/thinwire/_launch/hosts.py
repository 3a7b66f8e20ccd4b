"""Simulates several hosts on one machine, each behind a capped link.

Each host is a network namespace, connected to a bridge in one further namespace. The namespaces are
anonymous and do not touch the machine's own network. Each is kept alive by a holder process that
waits on a pipe from this process, so no namespace can be left behind.
"""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

_MAX_HOSTS = 254
_Hosts = TypeVar("_Hosts", bound="Hosts")


class HostsUnavailableError(RuntimeError):
    """The system does not allow creating network namespaces or limiting their links' rates."""


def interface_bytes_sent() -> int:
    """Returns the kernel's count of bytes sent on this launched rank's network interface."""
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == interface:
            return int(counters.split()[8])
    raise ValueError(f"there is no network interface {interface!r}")


class Hosts:
    """``count`` hosts whose links are capped both ways at ``rate`` bit/s, or uncapped if None."""

    INTERFACE = "eth0"

    def __init__(self, count: int, rate: int | None) -> None:
        if count > _MAX_HOSTS:
            raise HostsUnavailableError(f"the limit is {_MAX_HOSTS} hosts")
        self.count = count
        self._holders = contextlib.ExitStack()
        # A new user namespace lets an unprivileged user do what otherwise needs root.
        self._needs_user_namespace = os.geteuid() != 0 or not _succeeds(
            [_find_tool("unshare"), "--net", "true"]
        )
        try:
            user_flags = ["--user", "--map-root-user"] if self._needs_user_namespace else []
            self._switch = self._create_namespace([_find_tool("unshare"), *user_flags, "--net"])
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
        """Wraps ``command`` so that it runs on host ``index``, without changing its process id.

        Set ``from_host`` if the caller itself runs on one of the hosts.
        """
        return [*self._enter(self._hosts[index], from_host), *command]

    def cap(self, rate: int) -> None:
        """Sets the rate of every link, even while it is in use."""
        # On a slow link, a burst of 256 KiB would hide whole exchanges. It gets 10 ms of its rate.
        burst = 256 << 10 if rate >= 10**8 else max(rate // 800, 4 << 10)
        for index, host in enumerate(self._hosts):
            for namespace, device in ((self._switch, f"port{index}"), (host, self.INTERFACE)):
                cap = (
                    f"qdisc replace dev {device} root tbf rate {rate}bit burst {burst} latency 50ms"
                )
                self._configure(namespace, "tc", [cap])

    def __enter__(self: _Hosts) -> _Hosts:
        return self

    def __exit__(self, *_: object) -> None:
        self._holders.close()

    def _add_host(self, index: int) -> int:
        host = self._create_namespace([*self._enter(self._switch), _find_tool("unshare"), "--net"])
        port, interface = f"port{index}", self.INTERFACE
        veth = f"link add name {port} type veth peer name {interface} netns {host}"
        self._configure(self._switch, "ip", [veth, f"link set {port} master hub up"])
        address = f"address add {self.address(index)}/24 dev {interface}"
        self._configure(host, "ip", [address, f"link set {interface} up", "link set lo up"])
        return host

    def _create_namespace(self, unshare: Sequence[str]) -> int:
        """Starts a process that keeps a new namespace alive, and returns its process id."""
        holder = self._holders.enter_context(
            subprocess.Popen(
                [*unshare, "sh", "-c", "echo ready; read _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,  # Ctrl-C must not reach the holder.
            )
        )
        assert holder.stdout is not None
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise HostsUnavailableError(f"cannot make a network namespace ({answer})")
        return holder.pid

    def _enter(self, holder: int, inside: bool = False) -> list[str]:
        """Returns the command prefix that enters the namespace of process ``holder``."""
        user_flags = (
            ["--user", "--preserve-credentials"]
            if self._needs_user_namespace and not inside
            else []
        )
        return [_find_tool("nsenter"), f"--target={holder}", *user_flags, "--net"]

    def _configure(self, holder: int, tool: str, lines: Sequence[str]) -> None:
        """Runs ``lines`` as a batch of ``ip`` or ``tc`` commands in the namespace of ``holder``."""
        command = [*self._enter(holder), _find_tool(tool), "-batch", "-"]
        done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
        if done.returncode != 0:
            raise HostsUnavailableError(f"{tool} failed ({' '.join(done.stderr.split())})")


def _find_tool(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if found is None:
        raise HostsUnavailableError(f"{name} is missing: install iproute2 and util-linux")
    return found


def _succeeds(command: Sequence[str]) -> bool:
    return subprocess.run(command, capture_output=True).returncode == 0
