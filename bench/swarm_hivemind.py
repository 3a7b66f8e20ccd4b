"""Times an averaging round among 4 peers on loopback, against hivemind with the same codec."""

import contextlib
from functools import partial
from typing import Any

import thinwire as tw
from harness import verdict
from swarm_peers import Peer, call_all, is_peer, serve_commands, start_peers
from thinwire._bench.timing import time_interleaved

PEERS, VALUES = 4, 2**23
CODECS = {
    "none": "NoCompression",
    "fp16": "Float16Compression",
    "uniform8": "Uniform8BitQuantization",
}
# hivemind's default part size, and a larger one. The faster of the two is the baseline.
PART_BYTES = (2**19, 2**21)


def run_peer(stack: contextlib.ExitStack) -> None:
    import hivemind
    import torch

    source, state = torch.randn(VALUES), dict[str, Any]()
    x = source.clone()

    def join(initial_peers: list[list[str]]) -> list[list[str]]:
        ours, theirs = initial_peers
        state["dht"] = hivemind.DHT(theirs, host_maddrs=["/ip4/127.0.0.1/tcp/0"], start=True)
        stack.callback(state["dht"].shutdown)
        for codec, name in CODECS.items():
            for part_bytes in PART_BYTES:
                state[f"{codec} {part_bytes}"] = averager = hivemind.DecentralizedAverager(
                    [source.clone()],
                    state["dht"],
                    prefix=f"{codec}_{part_bytes}",
                    target_group_size=PEERS,
                    compression=getattr(hivemind.compression, name)(),
                    part_size_bytes=part_bytes,
                    allow_state_sharing=False,
                    start=True,
                )
                stack.callback(averager.shutdown)
        state["swarm"] = stack.enter_context(tw.Swarm("run", peers=ours))
        return [[state["swarm"].address], [str(it) for it in state["dht"].get_visible_maddrs()]]

    def ours(codec: str, reply: str) -> int:
        return len(
            state["swarm"].average(x, codec=codec, reply=reply, group_size=PEERS).contributors
        )

    def theirs(name: str) -> int:
        return len(state[name].step(timeout=120))

    def reset() -> None:
        x.copy_(source)
        for averager in state.values():
            if isinstance(averager, hivemind.DecentralizedAverager):
                with averager.get_tensors() as [tensor]:
                    tensor.copy_(source)

    serve_commands({"join": join, "ours": ours, "theirs": theirs, "reset": reset})


def one_round(peers: list[Peer], *command: str) -> None:
    assert call_all(peers, *command) == [PEERS] * PEERS


def main() -> None:
    with start_peers(None, PEERS) as peers:
        initial_peers = peers[0].send_command("join", [[], []]).read_reply()
        call_all(peers[1:], "join", initial_peers)
        for codec in CODECS:
            calls = {
                f"hivemind, parts of {size >> 10} KiB": ("theirs", f"{codec} {size}")
                for size in PART_BYTES
            }
            variants = {
                name: partial(one_round, peers, *command) for name, command in calls.items()
            }
            for reply in ("mean", "difference"):
                variants[f"Thinwire, {reply}"] = partial(one_round, peers, "ours", codec, reply)
            samples = time_interleaved(
                variants, 7, before=partial(call_all, peers, "reset"), warm_up=1
            )
            best = min(samples[name].median for name in calls)
            print(f"32 MiB as {codec}")
            for name, sample in samples.items():
                ratio = best / sample.median
                print(
                    f"  {name:30}{sample.format()}  {ratio:5.2f} x",
                    verdict(ratio, None if name in calls else 3),
                )


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        run_peer(stack) if is_peer() else main()
