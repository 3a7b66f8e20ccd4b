"""Rounds of a swarm of 4: on capped and long links, small, and with a peer killed or frozen."""

import signal
import statistics
import time
from functools import partial

import numpy as np

import thinwire as tw
from harness import verdict
from swarm_peers import DistantHosts, Peer, is_peer, order_all, peers_on, take_orders
from thinwire._bench.timing import Sample, take_turns
from thinwire._launch.hosts import Hosts

PEERS, VALUES, RATE = 4, 2**23, 100_000_000


def be_a_peer() -> None:
    swarms: dict[str, tw.Swarm] = {}
    source = np.random.default_rng().standard_normal(VALUES, np.float32)
    x = source.copy()

    def join(name: str, host: str, entries: list[str], connections: int | None) -> str | None:
        swarms[name] = tw.Swarm(name, peers=entries, listen=host, connections=connections)
        return swarms[name].address

    def average(name: str, count: int, codec: str) -> tuple[float, ...]:
        report = swarms[name].average(source[:count], codec=codec, out=x[:count])
        return len(report.contributors), report.failed_time, report.search_time

    def download(name: str) -> float:
        state = swarms[name].download_state()
        assert state is not None
        return state.time

    def offer(name: str) -> None:
        swarms[name].offer_state(lambda: (None, source))

    take_orders({"join": join, "average": average, "offer": offer, "download": download})


def form(peers: list[Peer], name: str = "run", connections: int | None = None) -> None:
    entry = peers[0].order("join", name, peers[0].host, [], connections).answer()
    for peer in peers[1:]:
        peer.order("join", name, peer.host, [entry], connections).answer()


def one_round(peers: list[Peer], count: int, codec: str = "none", name: str = "run") -> None:
    assert all(
        answer[0] == len(peers) for answer in order_all(peers, "average", name, count, codec)
    )


def show_share(
    label: str, sample: Sample, codec: str, rate: int, target: float | None = None
) -> None:
    """Each peer sends 3 quarters out, and its own quarter back 3 times."""
    payload = 1.5 * tw.encoded_size(np.empty(VALUES, np.float32), codec)
    share = 8 * payload / sample.median / rate
    print(f"{label:32}{sample.show()}  {share:.3f} of the link  {verdict(share, target)}")


def capped() -> None:
    print("32 MiB at 100 Mbit/s")
    with peers_on(Hosts(PEERS, RATE), PEERS) as peers:
        form(peers)
        calls = {
            codec: partial(one_round, peers, VALUES, codec) for codec in ("none", "fp16", "int8")
        }
        for codec, sample in take_turns(calls, 7, warm_up=1).items():
            show_share(codec, sample, codec, RATE, 0.9 if codec == "none" else None)
        [small] = take_turns({"": partial(one_round, peers, 1000)}, 50).values()
        print(f"{'1,000 values':32}{small.show()}  {verdict(small.median, at_most=0.5)}")
        peers[0].order("offer", "run").answer()
        seconds = Sample([peers[1].order("download", "run").answer() for _ in range(3)])
        print(
            f"{'download':32}{seconds.show()} ",
            f"{32 * VALUES / seconds.median / RATE:.3f} of the link",
        )


def distant() -> None:
    print("\n32 MiB at 100 Mbit/s, with 50 ms of delay each way")
    with peers_on(DistantHosts(PEERS, RATE, 50), PEERS) as peers:
        form(peers, "one connection", 1)
        form(peers, "default")
        calls = {
            name: partial(one_round, peers, VALUES, name=name)
            for name in ("one connection", "default")
        }
        for name, sample in take_turns(calls, 5, warm_up=1).items():
            show_share(name, sample, "none", RATE)
        [small] = take_turns({"": partial(one_round, peers, 1000, name="default")}, 15).values()
        print(f"{'1,000 values':32}{small.show()}  {verdict(small.median, at_most=0.5)}")


def cost_of(fault: signal.Signals, victim: int, moment: float) -> tuple[float, ...]:
    """Beyond a round of those that are left: in all, until they know, and to find a group again."""
    with peers_on(Hosts(PEERS, RATE), PEERS) as peers:
        form(peers)
        one_round(peers, count := VALUES // 8)
        began = time.monotonic()
        for peer in peers:
            peer.order("average", "run", count, "none")
        time.sleep(moment)
        (lost := peers.pop(victim)).process.send_signal(fault)
        answers = [peer.answer() for peer in peers]
        seconds, began = time.monotonic() - began, time.monotonic()
        one_round(peers, count)
        lost.kill()
        return seconds - (time.monotonic() - began), *np.max(answers, 0)[1:]


def faults() -> None:
    print("\nA peer lost during a round of 4 MiB at 100 Mbit/s: seconds that it costs the others")
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        runs = [cost_of(fault, turn % PEERS, 0.07 * turn) for turn in range(8)]
        costs, failed, searched = zip(*runs, strict=True)
        print(
            f"{fault.name}: median {statistics.median(costs):.2f}, worst {max(costs):.2f} "
            f"(failed exchange {max(failed):.2f}, search {max(searched):.2f})  "
            f"{verdict(max(costs), at_most=5)}"
        )


if __name__ == "__main__":
    if is_peer():
        be_a_peer()
    else:
        capped()
        distant()
        faults()
