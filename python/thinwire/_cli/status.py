"""``thinwire status``: a swarm's peers, progress and traffic."""

import argparse
import dataclasses
import json
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import thinwire as tw
from thinwire._base.units import describe_traffic
from thinwire._cli.options import add_swarm, join_swarm
from thinwire._cli.text import print_wide, printable
from thinwire.swarm import PeerInfo, Progress

if TYPE_CHECKING:
    from rich.table import Table

HELP = "show a swarm's peers, progress and traffic"
DESCRIPTION = "Goes on until Ctrl-C in a terminal, and otherwise prints once."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_swarm(parser, peers="+")
    parser.add_argument("--once", action="store_true", help="print once, in a terminal too")
    parser.add_argument("--json", action="store_true", help="print once, as JSON")


def main(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.live import Live

    console = Console()
    with join_swarm(arguments, kind="observer") as swarm:
        if arguments.json:
            print(json.dumps([_as_json(peer) for peer in swarm.peers()], indent=2))
            return 0
        traffic = _Traffic()
        traffic.add(swarm.peers())
        time.sleep(_Traffic.PERIOD)
        if arguments.once or not console.is_terminal:
            print_wide(_table(swarm, traffic))
            return 0
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(_table(swarm, traffic), refresh=True)
                time.sleep(_Traffic.PERIOD)


def _as_json(peer: PeerInfo) -> dict[str, Any]:
    progress = {
        key: it._asdict() | {"version": it.version._asdict()} for key, it in peer.progress.items()
    }
    return dataclasses.asdict(peer) | {"progress": progress}


class _Traffic:
    """Each peer's rates, between the last two times that it reported."""

    PERIOD = 1.5

    def __init__(self) -> None:
        self.rates: dict[str, tuple[float, float]] = {}
        self._last: dict[str, tuple[float, int, int]] = {}

    def add(self, peers: list[PeerInfo]) -> None:
        last, self._last, self.rates = self._last, {}, {}
        for peer in peers:
            now = (
                time.monotonic() - peer.age,
                peer.stats["bytes_sent"],
                peer.stats["bytes_received"],
            )
            then = last.get(peer.id, now)
            self._last[peer.id] = now
            if (seconds := now[0] - then[0]) > 0.1:
                self.rates[peer.id] = (now[1] - then[1]) / seconds, (now[2] - then[2]) / seconds


def _table(swarm: tw.Swarm, traffic: _Traffic) -> "Table":
    from rich.table import Column, Table
    from rich.text import Text

    peers = sorted(swarm.peers(), key=lambda peer: (peer.kind, peer.label, peer.id))
    traffic.add(peers)
    count = f"{len(peers)} peer{'s' * (len(peers) != 1)}" if peers else "no peer answers"
    table = Table(
        "Peer",
        "Kind",
        Column("Address", no_wrap=True),
        "Progress",
        title=Text(f"{printable(swarm.run_name)}: {count}"),
        box=None,
    )
    for heading in ("Rounds", "Sent", "Received"):
        table.add_column(heading, justify="right")
    for peer in peers:
        totals = peer.stats["bytes_sent"], peer.stats["bytes_received"]
        rates = [f", {describe_traffic(rate)}/s" for rate in traffic.rates.get(peer.id, ())] or [
            "",
            "",
        ]
        cells = [
            f"{peer.id[:8]} {peer.label}",
            peer.kind,
            peer.address or "",
            _progress(peer.progress),
        ]
        cells += [
            str(peer.stats["rounds"]),
            *(describe_traffic(n) + r for n, r in zip(totals, rates, strict=True)),
        ]
        table.add_row(*map(Text, cells))  # What a peer says is never markup.
    return table


def _progress(progress: Mapping[str, Progress]) -> str:
    lines = []
    for key, it in progress.items():
        name = printable(key)
        pace = (
            f" + {it.samples:.0f} at {it.samples_per_second:.0f}/s" if it.samples_per_second else ""
        )
        lines.append(f"{name} round {it.version.step}{pace}{', waiting' * it.waiting}".strip())
    return "\n".join(lines)
