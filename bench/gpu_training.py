"""Times an all-reduce and a DDP step of CUDA tensors, between two ranks over TCP on loopback.

With one GPU, the ranks time-share it, and NCCL treats them as two hosts. Sharing slows every
variant, so the rows with the peer on the CPU show the speed of a dedicated GPU.
"""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
import thinwire.torch
from thinwire._bench.runner import run
from thinwire._bench.timing import Sample, time_interleaved
from thinwire.demo.model import ByteTransformer

CODECS = ("none", "int8", "int4+ef", "eden2")
NO_COMMUNICATION = "no communication"
Calls = dict[str, Callable[[], object]]


def time_calls(calls: Calls, group: tw.Group, rounds: int, warm_up: int) -> dict[str, Sample]:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    return time_interleaved(calls, rounds, before=group.barrier, finish=wait, warm_up=warm_up)


def measure_all_reduce(group: tw.Group, device: torch.device, mebibytes: int) -> None:
    on_host = torch.randn(mebibytes << 18)
    on_gpu = on_host.to(device, copy=True)
    placements = {
        "both on the card": on_gpu,
        "the peer on the CPU": on_gpu if group.rank == 0 else on_host,
        "both on the CPU": on_host,
    }
    calls: Calls = {"PyTorch, both on the card": partial(dist.all_reduce, on_gpu.clone())}
    for codec in CODECS:
        for name, x in placements.items():
            label, out = f"{codec}, {name}", torch.empty_like(x)
            calls[label] = partial(group.all_reduce, x, "mean", codec, key=label, out=out)
    print(f"All-reduce of {mebibytes} MiB of fp32")
    for name, sample in time_calls(calls, group, rounds=3, warm_up=1).items():
        print(f"  {name:32}{sample.format()}  {on_host.nbytes / sample.median / 1e9:5.1f} GB/s")


class Trainer:
    """Trains on random bytes, with AdamW under bf16 autocast."""

    def __init__(self, device: torch.device, width: int, depth: int, batch: int) -> None:
        torch.manual_seed(0)
        with device:
            network = ByteTransformer(width, width, depth, heads=width // 64)
        self.model = DistributedDataParallel(network, gradient_as_bucket_view=True)
        self._optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
        torch.manual_seed(dist.get_rank())
        self._windows = torch.randint(256, (batch, width + 1), device=device)

    def step(self, *, communicate: bool = True) -> None:
        self._optimizer.zero_grad()
        with contextlib.nullcontext() if communicate else self.model.no_sync():
            with torch.autocast(self._windows.device.type, torch.bfloat16):
                loss = self.model(self._windows)
            loss.backward()
        self._optimizer.step()


def measure_step(group: tw.Group, make: Callable[[], Trainer]) -> None:
    plain, hooked = make(), make()
    hooked.model.register_comm_hook(None, bf16_compress_hook)
    calls: Calls = {
        NO_COMMUNICATION: partial(make().step, communicate=False),
        "plain DDP": plain.step,
        "its bf16 hook": hooked.step,
    }
    handles = {}
    for codec in (*CODECS, "lowrank:rank=16", "auto"):
        trainer = make()
        handles[codec] = thinwire.torch.compress(trainer.model, codec, tw.init(engine="tcp"))
        calls[codec] = trainer.step
    for _ in range(4):  # With the warm-up, these steps take auto past its first choices.
        calls["auto"]()

    count = sum(parameter.numel() for parameter in plain.model.parameters())
    print(f"A DDP step of a transformer of {count / 1e6:.0f}M parameters")
    samples = time_calls(calls, group, rounds=5, warm_up=2)
    for name, sample in samples.items():
        print(
            f"  {name:18}{sample.format()}  "
            f"{sample.median / samples[NO_COMMUNICATION].median:5.2f} x"
        )
    print(handles["auto"].decision)


def measure(group: tw.Group, arguments: argparse.Namespace) -> None:
    device = torch.device(arguments.device)
    measure_all_reduce(group, device, arguments.mebibytes)
    measure_step(group, partial(Trainer, device, arguments.width, arguments.depth, arguments.batch))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--mebibytes", type=int, default=256)
    parser.add_argument("--width", type=int, default=768, help="also the length of a sequence")
    parser.add_argument("--depth", type=int, default=18)
    parser.add_argument("--batch", type=int, default=32)
    arguments = parser.parse_args()
    backend = "nccl" if arguments.device == "cuda" else "gloo"
    run(measure, arguments, engine="tcp", backend=backend, cores="default")
