"""A round among 4 peers on loopback, beside hivemind's with the same codec."""

import contextlib
from functools import partial
from typing import Any

import thinwire as tw
from harness import verdict
from swarm_peers import Peer, is_peer, order_all, peers_on, take_orders
from thinwire._bench.timing import take_turns

PEERS, VALUES = 4, 2**23
CODECS = {
    "none": "NoCompression",
    "fp16": "Float16Compression",
    "uniform8": "Uniform8BitQuantization",
}
# hivemind's default, and larger ones, of which the best counts.
PART_BYTES = (2**19, 2**21)


def be_a_peer(stack: contextlib.ExitStack) -> None:
    import hivemind
    import torch

    source, held = torch.randn(VALUES), dict[str, Any]()
    x = source.clone()

    def join(entries: list[list[str]]) -> list[list[str]]:
        ours, theirs = entries
        held["dht"] = hivemind.DHT(theirs, host_maddrs=["/ip4/127.0.0.1/tcp/0"], start=True)
        stack.callback(held["dht"].shutdown)
        for codec, name in CODECS.items():
            for part_bytes in PART_BYTES:
                held[f"{codec} {part_bytes}"] = averager = hivemind.DecentralizedAverager(
                    [source.clone()],
                    held["dht"],
                    prefix=f"{codec}_{part_bytes}",
                    target_group_size=PEERS,
                    compression=getattr(hivemind.compression, name)(),
                    part_size_bytes=part_bytes,
                    allow_state_sharing=False,
                    start=True,
                )
                stack.callback(averager.shutdown)
        held["swarm"] = stack.enter_context(tw.Swarm("run", peers=ours))
        return [[held["swarm"].address], [str(it) for it in held["dht"].get_visible_maddrs()]]

    def ours(codec: str, reply: str) -> int:
        return len(
            held["swarm"].average(x, codec=codec, reply=reply, group_size=PEERS).contributors
        )

    def theirs(name: str) -> int:
        return len(held[name].step(timeout=120))

    def reset() -> None:
        x.copy_(source)
        for averager in held.values():
            if isinstance(averager, hivemind.DecentralizedAverager):
                with averager.get_tensors() as [tensor]:
                    tensor.copy_(source)

    take_orders({"join": join, "ours": ours, "theirs": theirs, "reset": reset})


def one_round(peers: list[Peer], *order: str) -> None:
    assert order_all(peers, *order) == [PEERS] * PEERS


def main() -> None:
    with peers_on(None, PEERS) as peers:
        entries = peers[0].order("join", [[], []]).answer()
        order_all(peers[1:], "join", entries)
        for codec in CODECS:
            calls = {
                f"hivemind, parts of {size >> 10} KiB": ("theirs", f"{codec} {size}")
                for size in PART_BYTES
            }
            turns = {name: partial(one_round, peers, *order) for name, order in calls.items()}
            for reply in ("mean", "difference"):
                turns[f"Thinwire, {reply}"] = partial(one_round, peers, "ours", codec, reply)
            samples = take_turns(turns, 7, before=partial(order_all, peers, "reset"), warm_up=1)
            best = min(samples[name].median for name in calls)
            print(f"32 MiB as {codec}")
            for name, sample in samples.items():
                ratio = best / sample.median
                print(
                    f"  {name:30}{sample.show()}  {ratio:5.2f} x",
                    verdict(ratio, None if name in calls else 3),
                )


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        be_a_peer(stack) if is_peer() else main()
