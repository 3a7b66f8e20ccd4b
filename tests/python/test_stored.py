"""Tests that a file of every stored format still opens, as it must in all later versions.

Each file holds the state of two ranks after a few steps, and the results of the next steps. Never
rewrite a file. ``python tests/python/test_stored.py`` adds those that are missing.
"""

import copy
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thinwire as tw
import thinwire.torch
from ranks import in_processes, squared_error
from swarms import SECRET
from thinwire.torch import decentralized

FOLDER = Path(__file__).with_name("stored")
SHAPE = (16, 64)
BEFORE, AFTER = range(3), range(3, 7)


def values(number, rank=0):
    """Returns test data made by integer arithmetic, so that no random generator matters."""
    counts = torch.arange(1024) ** 2 * (7 + 2 * rank) + 131 * (number + 1) * torch.arange(1024)
    return (counts % 1009 - 504).view(SHAPE) / 256


class Scale(nn.Module):
    """An elementwise model, so that the order of summation cannot change its results."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(values(99))

    def forward(self, x):
        return x * self.weight


# A case returns a model, the owners of the state under test, and a function that takes a step.


def encoder(group, codec):
    owner = tw.Encoder(codec)
    return Scale(), [owner], lambda x: tw.decode(owner.encode(x))


def collectives(group):
    def step(x):
        group.send(x, 1, "sign+ef", "y") if group.rank == 0 else group.recv(x, 0, "y")
        return group.all_reduce(x, codec="eden2+ef", key="x")

    return Scale(), [group], step


def gossip(group):
    owner = tw.Gossip(group)
    return Scale(), [owner], lambda x: owner.average(x, codec="int4", key="x")


def window(group):
    model = Scale()
    owner = tw.Gossip(group).window("x", model.weight.detach(), zero_init=True, push_sum=True)

    def step(x):
        group.barrier()
        owner.collect().add_(x)
        group.barrier()
        owner.accumulate(self_weight=0.5, dst={1 - group.rank: 0.5}, codec="int4")
        group.barrier()
        return owner.tensor / owner.p

    return model, [owner], step


class Checkpoint:
    """Presents a store's checkpoint file through ``state_dict`` and ``load_state_dict``."""

    def __init__(self, store):
        self.store, self.folder = store, tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "checkpoint")

    def state_dict(self):
        self.store.save(self.path)
        self.store.barrier()
        return self.path.read_bytes()

    def load_state_dict(self, content):
        self.path.write_bytes(content)
        self.store.load(self.path)


def store(group):
    owner = tw.ParameterStore(group)
    optimizers = {"w": ("sgd", {"momentum": 0.9}), 3: ("adam", {}), "rows": ("adagrad", {})}
    for key, (name, settings) in optimizers.items():
        owner.init(key, values(0)[:4])
        owner.set_optimizer(name, lr=0.1, keys=[key], **settings)

    def step(x):
        owner.push("w", x[:4], "sign+ef")
        owner.push(3, x[4:8])
        owner.push_rows("rows", [1, 2], x[:2], "sign+ef")
        return np.stack([owner.pull(key, codec="int4") for key in optimizers])

    return Scale(), [Checkpoint(owner), owner], step


def swarm(group):
    """Rank 1 is a client, which reduces no part, so all of its values go through the codec."""
    address = np.zeros(64, np.uint8)
    if group.rank == 0:
        peer = tw.Swarm("stored", SECRET)
        address[:] = list(peer.address.ljust(64).encode())
    group.broadcast(address)
    if group.rank == 1:
        peer = tw.Swarm("stored", SECRET, address.tobytes().decode(), kind="client")

    class Key:
        state_dict = partial(peer.state_dict, key="x")
        load_state_dict = partial(peer.load_state_dict, key="x")

    def step(x):
        peer.average(x, codec="sign+ef", reply_codec="none", key="x", group_size=2)
        return x

    return Scale(), [Key], step


def training(model, optimizer, forward=None):
    def step(x):
        optimizer.zero_grad()
        (forward or model)(x).square().sum().backward()
        optimizer.step()
        return model.weight

    return step


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)


def ddp(group):
    wrapped = nn.parallel.DistributedDataParallel(model := Scale())
    handle = thinwire.torch.compress(wrapped, "auto:error=0.5", group)
    handle.pin({"weight": "eden2"})
    return model, [handle], training(model, torch.optim.SGD(model.parameters(), 0.02), wrapped)


def local_steps(group, codec):
    wrapped = nn.parallel.DistributedDataParallel(model := Scale(), init_sync=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    handle = thinwire.torch.compress(wrapped, codec, group, optimizer=optimizer, local_steps=2)
    return model, [handle], training(model, optimizer, wrapped)


def fsdp(group):
    model = fully_shard(Scale(), mesh=init_device_mesh("cpu", (2,)))
    handle = thinwire.torch.compress(model, "sign+ef", group, weight_codec="int4+ef")

    def step(x):
        model.zero_grad()
        model(x).square().sum().backward()
        return model.weight.grad.to_local()

    return Scale(), [handle], step


def pipeline(group):
    stage = pipelining.PipelineStage(model := Scale(), group.rank, 2, torch.device("cpu"))
    handle = thinwire.torch.compress_pipeline(stage, backward_codec="sign+ef", group=group)
    schedule = pipelining.ScheduleGPipe(stage, 1, loss_fn=nn.functional.mse_loss)

    def step(x):
        model.zero_grad()
        schedule.step(x) if stage.is_first else schedule.step(target=x)
        return model.weight.grad * 1000

    return model, [handle], step


def one_bit_adam(group):
    model = Scale()
    owner = thinwire.torch.OneBitAdam(model.parameters(), 0.02, warmup_steps=1, group=group)
    return model, [owner], training(model, owner)


def gossiping(group, method, **options):
    model = Scale()
    owner = method(sgd(model), model, tw.Gossip(group), **options)
    return model, [owner], training(model, owner)


def warm_up(group):
    optimizer = sgd(model := Scale())
    owner = decentralized.WarmUp(optimizer, ranks=2, batches=2)
    return model, [owner], lambda x: (optimizer.step(), owner.step(), x * owner.get_last_lr()[0])[2]


def diloco(group, alone=False):
    peers = tw.Swarm("stored", SECRET) if alone else group
    owner = thinwire.torch.DiLoCo(sgd(model := Scale()), peers, sync_every=2, codec="int4+ef")
    return model, [owner], training(model, owner)


def collaborative(group):
    peer, sizes = tw.Swarm("stored", SECRET), {"target_batch_size": 2, "batch_size": 1}
    owner = thinwire.torch.CollaborativeOptimizer(sgd(model := Scale()), peer, **sizes)
    return model, [owner], training(model, owner)


CASES = {
    "encoder": partial(encoder, codec="int4+ef:beta=0.5,bits=8"),
    "low_rank": partial(encoder, codec="lowrank:rank=2"),
    "gradient_all_reduce": partial(
        gossiping, method=decentralized.GradientAllReduce, codec="sign+ef"
    ),
    "exact_diffusion": partial(gossiping, method=decentralized.ExactDiffusion, codec="int8"),
    "gradient_tracking": partial(gossiping, method=decentralized.GradientTracking),
    "push_sum": partial(gossiping, method=decentralized.PushSum),
    "push_diging": partial(gossiping, method=decentralized.PushDIGing),
    "adapt_with_combine": partial(gossiping, method=decentralized.AdaptWithCombine, codec="int8"),
    "adapt_then_combine": partial(gossiping, method=decentralized.AdaptThenCombine, codec="int8"),
    "window_put": partial(gossiping, method=decentralized.WindowPut, barrier=True),
    "pull_get": partial(gossiping, method=decentralized.PullGet, barrier=True),
    "low_rank_updates": partial(local_steps, codec="lowrank:rank=2"),
    "sparse_updates": partial(local_steps, codec="topk:fraction=0.1"),
    "diloco_in_a_swarm": partial(diloco, alone=True),
} | {
    case.__name__: case
    for case in (
        *(collectives, gossip, window, store, swarm, ddp, fsdp, pipeline),
        *(one_bit_adam, warm_up, diloco, collaborative),
    )
}


def take_steps(step, numbers, rank):
    results = [torch.as_tensor(step(values(number, rank))).detach().clone() for number in numbers]
    return results[0] + results[-1]


def make(rank, name):
    """Runs a case, and returns this rank's entry for the stored file."""
    dist.init_process_group("gloo")
    model, owners, step = CASES[name](group := tw.init())
    take_steps(step, BEFORE, rank)
    states = copy.deepcopy([owner.state_dict() for owner in owners])
    saved = {"states": states, "weight": model.weight.detach().clone()}
    saved["next"] = take_steps(step, AFTER, rank)
    group.barrier()
    torch.save(saved, file := io.BytesIO())
    return file.getvalue()


def error_on_resuming(rank, name, with_state):
    """Returns how far the next steps are from the stored results, with or without the state."""
    dist.init_process_group("gloo")
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=True)[rank]
    model, owners, step = CASES[name](group := tw.init())
    model.weight.detach().copy_(saved["weight"])
    for owner, state in zip(owners * with_state, saved["states"], strict=False):
        owner.load_state_dict(state)
    error = squared_error(take_steps(step, AFTER, rank), saved["next"])
    group.barrier()
    return error


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_resumes(name):
    resumed, afresh = (sum(in_processes(2, error_on_resuming, name, it)) for it in (True, False))
    # Another processor or PyTorch may round differently, but far less than lost state would.
    assert resumed < afresh / 1000


DTYPES = torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.bool
TENSORS = [(values(0)[:2] * 3).to(dtype) for dtype in DTYPES]


def test_stored_tensors_of_other_dtypes():
    """Covers the dtypes besides float32, in which golden.json already has every codec."""
    stored = torch.load(FOLDER / "tensors.pt", weights_only=True)
    for x, (lossless, int8) in zip(TENSORS, stored, strict=True):
        assert tw.decode(lossless, torch.empty_like(x)).equal(x)
        assert squared_error(tw.decode(int8, torch.empty_like(x)).double(), x.double()) < 1e-4


def test_a_stored_trace():
    spans = [event for event in tw.trace.merge([FOLDER / "trace0.json"]) if event["ph"] == "X"]
    assert [span["name"] for span in spans] == ["outer", "inner"]
    assert spans[0]["dur"] > spans[1]["dur"] > 0


def test_the_state_of_one_thing_is_refused_by_another():
    [group] = tw.local_groups(1)
    with group, pytest.raises(tw.DecodeError, match="from 'Gossip', not from 'Group'"):
        group.load_state_dict(tw.Gossip(group).state_dict())


def add_what_is_missing():
    for name in CASES:
        if not (path := FOLDER / f"{name}.pt").exists():
            torch.save([torch.load(io.BytesIO(it)) for it in in_processes(2, make, name)], path)
    if not (path := FOLDER / "tensors.pt").exists():
        torch.save([[tw.encode(x, codec) for codec in ("lossless", "int8")] for x in TENSORS], path)
    if not (FOLDER / "trace0.json").exists():
        tw.trace.start(FOLDER / "trace", rank=0)
        with tw.trace.span("outer"), tw.trace.span("inner", lane="other"):
            pass
        tw.trace.stop()


if __name__ == "__main__":
    add_what_is_missing()
