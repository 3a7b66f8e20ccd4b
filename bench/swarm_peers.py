"""Helpers for the swarm benchmarks: peers as subprocesses that execute the caller's commands."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import thinwire as tw
from thinwire._launch.hosts import Hosts, HostsUnavailableError, _find_tool


class Peer:
    """A subprocess that runs the calling script as ``script peer``.

    It answers each command with one line of JSON.
    """

    def __init__(self, hosts: Hosts | None, index: int, secret: str) -> None:
        command = [sys.executable, sys.argv[0], "peer"]
        self.process = subprocess.Popen(
            hosts.command(index, command) if hosts else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ
            | {"THINWIRE_SECRET": secret, "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"},
        )
        self.host = hosts.address(index) if hosts else "127.0.0.1"

    def send_command(self, name: str, *arguments: object) -> "Peer":
        print(json.dumps([name, *arguments]), file=self.process.stdin, flush=True)
        return self

    def read_reply(self) -> Any:
        assert self.process.stdout is not None
        return json.loads(self.process.stdout.readline())

    def close(self) -> None:
        """Closes the peer's stdin, which makes it exit, and kills it if it does not."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=10)
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def start_peers(hosts: Hosts | None, count: int) -> Iterator[list[Peer]]:
    secret = tw.make_secret()
    with hosts or contextlib.nullcontext(), contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Peer(hosts, i, secret))) for i in range(count)
        ]


def call_all(peers: Sequence[Peer], name: str, *arguments: object) -> list[Any]:
    """Sends a command to all peers before waiting for any, and returns their replies."""
    return [peer.read_reply() for peer in [peer.send_command(name, *arguments) for peer in peers]]


def is_peer() -> bool:
    return sys.argv[1:] == ["peer"]


def serve_commands(actions: Mapping[str, Callable[..., object]]) -> None:
    """Runs in a peer: executes commands from stdin and prints each result."""
    # Read from a duplicate of stdin, because a child that hivemind forks would close sys.stdin for
    # this process too.
    with os.fdopen(os.dup(0)) as commands:
        for line in commands:
            name, *arguments = json.loads(line)
            print(json.dumps(actions[name](*arguments)), flush=True)


class DelayedHosts(Hosts):
    """Hosts with a one-way delay of ``delay`` milliseconds between each pair.

    Not every kernel has netem, so a wirefilter on each host's link adds half of the delay.
    """

    def __init__(self, count: int, rate: int, delay: float) -> None:
        super().__init__(count, rate)
        try:
            folder = Path(self._holders.enter_context(tempfile.TemporaryDirectory()))
            for index in range(count):
                self._delay(index, folder / str(index), delay / 2)
        except BaseException:
            self._holders.close()
            raise

    def _delay(self, index: int, socket: Path, delay: float) -> None:
        near, far, bridge = f"near{index}", f"far{index}", f"bridge{index}"
        wiring = [f"tuntap add dev {tap} mode tap" for tap in (near, far)]
        wiring += [f"link add name {bridge} type bridge", f"link set {bridge} up"]
        wiring += [f"link set {port} master {bridge} up" for port in (f"port{index}", near)]
        self._configure(self._switch, "ip", [*wiring, f"link set {far} master hub up"])
        self._start([_find_tool("vde_switch"), "--hub", "--tap", near, "--sock", str(socket)])
        deadline = time.monotonic() + 10
        while not (socket / "ctl").exists():
            if time.monotonic() > deadline:
                raise HostsUnavailableError("vde_switch did not start")
            time.sleep(0.01)
        self._start([_find_tool("wirefilter"), "-v", f"{socket}:tap://{far}", "-d", str(delay)])

    def _start(self, command: Sequence[str]) -> None:
        process = subprocess.Popen(
            [*self._enter(self._switch), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._holders.enter_context(process)
        self._holders.callback(process.terminate)
