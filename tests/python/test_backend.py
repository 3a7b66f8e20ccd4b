"""The backend "thinwire" of torch.distributed."""

import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import thinwire as tw
import thinwire.torch
from ranks import Job, in_processes, squared_error


def values(rank, *shape):
    return torch.randint(-99, 99, shape, generator=torch.Generator().manual_seed(rank)).float()


def check_every_collective(rank):
    dist.init_process_group("thinwire")
    everyone = torch.stack([values(peer, 6, 500) for peer in range(3)])
    x, op = everyone[rank], dist.ReduceOp

    for name, exact in [
        (op.SUM, everyone.sum(0)),
        (op.AVG, everyone.sum(0) / 3),
        (op.MAX, everyone.amax(0)),
    ]:
        dist.all_reduce(y := x.clone(), name)
        assert y.equal(exact)
    dist.all_reduce(y := torch.complex(x, -x))
    assert y.imag.equal(-everyone.sum(0))
    future = dist.all_reduce(x.long(), async_op=True).get_future()
    assert future.wait()[0].equal(everyone.long().sum(0))
    dist.reduce(y := x.clone(), 1)
    assert y.equal(everyone.sum(0) if rank == 1 else x)
    dist.broadcast(y := x.clone(), 2)
    assert y.equal(everyone[2])

    dist.all_gather(pieces := [torch.empty(peer, 500) for peer in range(3)], x[:rank])
    assert all(piece.equal(everyone[peer, :peer]) for peer, piece in enumerate(pieces))
    dist.all_gather_into_tensor(y := torch.empty(18, 500), x)
    assert y.equal(everyone.flatten(0, 1))
    dist.reduce_scatter_tensor(y := torch.empty(2, 500), x)
    assert y.equal(everyone.sum(0).chunk(3)[rank])
    dist.reduce_scatter(y := torch.empty(2, 500), list(x.chunk(3)))
    assert y.equal(everyone.sum(0).chunk(3)[rank])

    dist.all_to_all_single(y := torch.empty_like(x), x)
    assert y.equal(everyone.chunk(3, 1)[rank].flatten(0, 1))
    dist.all_to_all_single(y := torch.empty(3 * rank + 3, 500), x, [rank + 1] * 3, [1, 2, 3])
    assert y.equal(everyone.split([1, 2, 3], 1)[rank].flatten(0, 1))
    dist.all_to_all(pieces := [torch.empty(2, 500) for _ in range(3)], list(x.chunk(3)))
    assert torch.stack(pieces).equal(everyone.chunk(3, 1)[rank])
    dist.gather(x, pieces := [torch.empty_like(x) for _ in range(3)] if rank == 1 else None, 1)
    assert rank != 1 or torch.stack(pieces).equal(everyone)
    dist.scatter(y := torch.empty_like(x), list(everyone) if rank == 2 else None, 2)
    assert y.equal(x)

    ring = [
        dist.P2POp(dist.irecv, y := torch.empty(3000), (rank - 1) % 3),
        dist.P2POp(dist.isend, x, (rank + 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert y.equal(everyone[rank - 1].ravel())
    dist.all_gather_object(objects := [None] * 3, {"rank": rank})
    assert objects == [{"rank": peer} for peer in range(3)]

    dist.all_gather(pieces := [torch.zeros(6, 500) for _ in range(3)], x, async_op=True)
    dist.barrier()
    assert torch.stack(pieces).equal(everyone)
    dist.all_reduce(y := x.clone(), dist._make_nccl_premul_sum(0.5))
    assert y.equal(everyone.sum(0) / 2)

    ends = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(y := x.clone(), group=ends)
        assert y.equal(everyone[0] + everyone[2])
    with pytest.raises(ValueError, match="has no PRODUCT"):
        dist.all_reduce(x, op.PRODUCT)
    dist.barrier()
    dist.destroy_process_group()


def test_every_torch_distributed_call_gives_the_exact_result():
    in_processes(3, check_every_collective)


def check_private_overrides(rank):
    dist.init_process_group("thinwire")
    group = dist.new_group(group_desc="pair")
    assert dist.distributed_c10d._resolve_process_group(group.group_name) is group
    assert group.group_name != dist.group.WORLD.group_name
    assert group.group_desc == "pair"
    assert group._get_backend(torch.device("cpu")) is group

    both = torch.stack([values(peer, 6) for peer in (0, 1)])
    group._allgather_base(y := torch.empty(12), both[rank]).wait()
    assert y.equal(both.ravel())
    group._reduce_scatter_base(y := torch.empty(3), both[rank]).wait()
    assert y.equal(both.sum(0).chunk(2)[rank])
    dist.barrier()


def test_the_private_methods_that_pytorch_calls_work():
    in_processes(2, check_private_overrides)


def check_lossy_context(rank):
    dist.init_process_group("thinwire")
    x, exact = values(rank, 100_000), values(0, 100_000) + values(1, 100_000)
    with thinwire.torch.lossy("int4"):
        dist.all_reduce(y := x.clone())
    assert 1e-3 < squared_error(y, exact) < 0.02
    assert dist.group.WORLD.group.stats()["bytes_sent"] < 0.14 * x.nbytes
    dist.all_reduce(x)
    assert x.equal(exact)


def test_the_backend_compresses_only_inside_the_lossy_context():
    in_processes(2, check_lossy_context)


def ddp_gradient_error(rank, codec):
    dist.init_process_group("thinwire")
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 1)))
    twin = copy.deepcopy(model.module)
    if codec:
        thinwire.torch.compress(model, codec)
    for step in range(3):
        model(values(2 * step + rank, 4, 50)).square().mean().backward()
        twin(
            torch.cat([values(2 * step + peer, 4, 50) for peer in (0, 1)])
        ).square().mean().backward()
    return squared_error(model.module[0].weight.grad, twin[0].weight.grad)


@pytest.mark.parametrize(("codec", "max_error"), [(None, 1e-12), ("int8", 1e-3)])
def test_ddp_averages_gradients_over_the_backend(codec, max_error):
    assert max(in_processes(2, ddp_gradient_error, codec)) < max_error


def kill_rank_one(rank):
    dist.init_process_group("thinwire")
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(tw.PeerLostError):
        work.wait()
    with pytest.raises(RuntimeError, match="lost rank 1"):
        work.get_future().wait()


def test_a_lost_rank_raises_from_both_the_work_and_its_future():
    with Job(2) as job:
        for rank in (0, 1):
            job.start(rank, kill_rank_one)
        job.result(0)


def run_collectives_beside_compression(rank, backend):
    dist.init_process_group(backend)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 1)))
    handle = thinwire.torch.compress(model, "eden1")
    both = torch.stack([values(peer, 5000) / 7 for peer in (0, 1)])

    def as_sync_batch_norm(*_):
        dist.all_gather(statistics := [torch.empty(5000) for _ in both], both[rank])
        dist.all_reduce(sums := both[rank].clone())
        assert torch.stack(statistics).equal(both)
        assert sums.equal(both.sum(0))

    model.module[0].register_forward_hook(as_sync_batch_norm)
    model.module[0].weight.register_hook(as_sync_batch_norm)
    for step in range(3):
        model(values(2 * step + rank, 4, 50)).square().mean().backward()
        for reduce in (dist.all_reduce, handle.group.all_reduce):
            reduce(metric := both[rank].clone())
            reduce(count := torch.full((5000,), 2**60 + rank))
            assert metric.equal(both.sum(0))
            assert (count == 2**61 + 1).all()
    assert handle.codecs["0.weight"].name == "eden1"
    dist.barrier()


@pytest.mark.parametrize("backend", ["thinwire", "gloo"])
def test_only_gradients_are_compressed(backend):
    in_processes(2, run_collectives_beside_compression, backend)
