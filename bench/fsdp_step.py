"""FSDP2 in bf16 on 2 hosts of 2 ranks: bytes between the hosts in a step, and validation loss."""

import argparse
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional

import thinwire.torch
from harness import verdict
from thinwire._bench.runner import capped_hosts, run
from thinwire._launch.hosts import interface_bytes_sent
from thinwire.demo._training import BATCH, CONTEXT, split_into_windows
from thinwire.demo.model import ByteTransformer

SETTINGS: dict[str, dict[str, Any] | None] = {
    "FSDP2 over Gloo": None,
    "ZeRO++ with LoCo": {"codec": "int4+ef:beta=0.8,reset=1024,bits=8", "weight_codec": "int8"},
    "eden2 gradients": {"codec": "eden2"},  # The lossiest codec that auto may choose.
}


class Fp32Matmul(torch.overrides.TorchFunctionMode):
    """Multiplies bf16 matrices in fp32, which is ten times faster without bf16 instructions."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in (functional.linear, functional.scaled_dot_product_attention):
            return function(*args, **kwargs or {})
        return function(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)


def train(options: dict[str, Any] | None, steps: int) -> tuple[float, float, float]:
    """Returns the MB sent per step, the seconds per step and the validation loss."""
    windows, validation = split_into_windows()
    torch.manual_seed(0)
    model = ByteTransformer(CONTEXT)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for block in model.blocks:
        fully_shard(
            block, mesh=mesh, mp_policy=policy, reshard_after_forward=2 if options else True
        )
    fully_shard(model, mesh=mesh, mp_policy=policy)
    if options is not None:
        thinwire.torch.compress(model, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    rng = torch.Generator().manual_seed(dist.get_rank())
    dist.barrier()
    sent, started = interface_bytes_sent(), time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        with Fp32Matmul():
            loss = model(windows[torch.randint(len(windows), (BATCH,), generator=rng)].long())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    dist.barrier()
    sent, seconds = interface_bytes_sent() - sent, time.perf_counter() - started

    # Validate the master weights in an unsharded model, so that no codec affects the loss.
    unsharded = ByteTransformer(CONTEXT)
    unsharded.load_state_dict({name: x.full_tensor() for name, x in model.state_dict().items()})
    with torch.no_grad():
        loss = unsharded(validation[dist.get_rank() :: 4][:256].long())
    dist.all_reduce(loss)
    return sent / steps / 1e6, seconds / steps, loss.item() / dist.get_world_size()


def measure(_group: thinwire.Group, steps: int) -> None:
    print(f"FSDP2, {steps} AdamW steps, 2 hosts of 2 ranks at 1 Gbit/s")
    results = {}
    for name, options in SETTINGS.items():
        megabytes, seconds, loss = results[name] = train(options, steps)
        print(f"  {name:18}{megabytes:6.2f} MB a host, {seconds * 1e3:4.0f} ms, loss {loss:.4f}")
    (plain, _, plain_loss), (ours, _, _), _ = results.values()
    # Gloo sends more than necessary. At minimum, half of the bf16 values cross the link three
    # times.
    minimum = 3 * sum(p.numel() for p in ByteTransformer(CONTEXT).parameters()) / 1e6
    for name, megabytes in (("Gloo", plain), ("the least that bf16 allows", minimum)):
        print(
            f"  {megabytes / ours:.2f} x fewer bytes than {name}  {verdict(megabytes / ours, 3.7)}"
        )
    for name in list(SETTINGS)[1:]:
        gap = 100 * (results[name][2] / plain_loss - 1)
        print(f"  {name}: loss {gap:+.2f}%  {verdict(gap, at_most=1)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    run(measure, parser.parse_args().steps, hosts=capped_hosts("1gbit"), ranks=4, backend="gloo")
