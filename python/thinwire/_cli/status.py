"""``thinwire status``: shows a swarm's peers, progress and traffic."""

import argparse
import dataclasses
import json
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import thinwire as tw
from thinwire._base.units import describe_duration, describe_rate, describe_traffic
from thinwire._cli.options import add_swarm_options, join_swarm
from thinwire._cli.text import printable, wide_console
from thinwire.swarm import PeerInfo, Progress
from thinwire.swarm._reports import TRAINING_HOSTS

if TYPE_CHECKING:
    from rich.table import Table

HELP = "show a swarm's peers, progress and traffic"
DESCRIPTION = "Goes on until Ctrl-C in a terminal, and otherwise prints once."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_swarm_options(parser, peers="+")
    parser.add_argument("--once", action="store_true", help="print once, in a terminal too")
    parser.add_argument("--json", action="store_true", help="print once, as JSON")


def main(arguments: argparse.Namespace) -> int:
    from rich.live import Live

    console = wide_console()
    with join_swarm(arguments, kind="observer") as swarm:
        if arguments.json:
            hosts = _training_hosts(swarm)
            peers = [_as_json(peer) | {"training": hosts.get(peer.id)} for peer in swarm.peers()]
            print(json.dumps(peers, indent=2))
            return 0
        traffic = _TrafficMeter()
        traffic.add(swarm.peers())
        time.sleep(_TrafficMeter.PERIOD)
        if arguments.once or not console.is_terminal:
            console.print(_make_table(swarm, traffic))
            return 0
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(_make_table(swarm, traffic), refresh=True)
                time.sleep(_TrafficMeter.PERIOD)


def _training_hosts(swarm: tw.Swarm) -> dict[str, Any]:
    """What the hosts that train under ``compress`` say of themselves, by peer id."""
    try:
        return {host: json.loads(text) for host, text in swarm.get(TRAINING_HOSTS).items()}
    except tw.Error:  # No peer answers.
        return {}


def _as_json(peer: PeerInfo) -> dict[str, Any]:
    progress = {
        key: entry._asdict() | {"version": entry.version._asdict()}
        for key, entry in peer.progress.items()
    }
    return dataclasses.asdict(peer) | {"progress": progress}


class _TrafficMeter:
    """Computes each peer's send and receive rates from its last two reports."""

    PERIOD = 1.5

    def __init__(self) -> None:
        self._rates: dict[str, tuple[float, float]] = {}
        self._last: dict[str, tuple[float, int, int]] = {}

    def add(self, peers: list[PeerInfo]) -> None:
        last, self._last, self._rates = self._last, {}, {}
        for peer in peers:
            now = self._last[peer.id] = (time.monotonic() - peer.age, *_totals(peer))
            previous = last.get(peer.id, now)
            if (seconds := now[0] - previous[0]) > 0.1:
                self._rates[peer.id] = (
                    (now[1] - previous[1]) / seconds,
                    (now[2] - previous[2]) / seconds,
                )

    def describe(self, peer: PeerInfo) -> list[str]:
        """Returns the table cells for bytes sent and received, with their rates once known."""
        cells = [describe_traffic(total) for total in _totals(peer)]
        for index, rate in enumerate(self._rates.get(peer.id, ())):
            cells[index] += f", {describe_traffic(rate)}/s"
        return cells


def _totals(peer: PeerInfo) -> tuple[int, int]:
    return peer.stats["bytes_sent"], peer.stats["bytes_received"]


def _make_table(swarm: tw.Swarm, traffic: _TrafficMeter) -> "Table":
    from rich.table import Column, Table

    peers = sorted(swarm.peers(), key=lambda peer: (peer.kind, peer.label, peer.id))
    traffic.add(peers)
    hosts = _training_hosts(swarm)
    count = f"{len(peers)} peer{'s' * (len(peers) != 1)}" if peers else "no peer answers"
    names = ("Peer", "Kind", Column("Address", no_wrap=True), "Progress")
    figures = (Column(heading, justify="right") for heading in ("Rounds", "Sent", "Received"))
    table = Table(*names, *figures, title=f"{printable(swarm.run_name)}: {count}", box=None)
    for peer in peers:
        table.add_row(
            f"{peer.id[:8]} {peer.label}",
            peer.kind,
            peer.address,
            _format_host(peer, hosts[peer.id])
            if peer.id in hosts
            else _format_progress(peer.progress),
            str(peer.stats["rounds"]),
            *traffic.describe(peer),
        )
    return table


def _format_host(peer: PeerInfo, host: Mapping[str, Any]) -> str:
    lines = [f"{printable(host['state'])}, step {host['step']}"]
    if seconds := host["step_seconds"]:
        speed = max((it.samples_per_second for it in peer.progress.values()), default=0)
        lines.append(f"{describe_duration(seconds)} a step, {speed:.3g} samples/s")
    if (since := host["seconds_since_round"]) is not None:
        lines.append(f"link {describe_rate(8 * host['bytes_per_second'])}")
        took = f", took {describe_duration(host['round_seconds'])}" * bool(host["round_seconds"])
        lines.append(f"last round {describe_duration(since)} ago{took}")
    return "\n".join(lines)


def _format_progress(progress: Mapping[str, Progress]) -> str:
    lines = []
    for key, entry in progress.items():
        name = printable(key)
        throughput = (
            f" + {entry.samples:.0f} at {entry.samples_per_second:.0f}/s"
            if entry.samples_per_second
            else ""
        )
        lines.append(
            f"{name} round {entry.version.step}{throughput}{', waiting' * entry.waiting}".strip()
        )
    return "\n".join(lines)
