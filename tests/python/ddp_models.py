"""A small DDP model, and the gradients that it should get."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
import thinwire.torch
from ranks import in_processes


class Network(nn.Module):
    """Large enough for several batches, with two layers of one size that swap places in DDP's
    rebuilt buckets, and a parameter whose gradient shares memory with an activation's."""

    def __init__(self):
        super().__init__()
        self.second = nn.Linear(400, 400)
        self.first = nn.Linear(400, 400)
        self.branch = nn.Linear(400, 400)
        self.shift = nn.Parameter(torch.randn(8 * 400))
        self.tiny = nn.Linear(400, 2)

    def forward(self, x, use_branch=True):
        x = self.second(self.first(x).tanh()) + self.shift.view(8, 400)
        if use_branch:
            x = x + self.branch(x).tanh()
        return self.tiny(x).float().square().mean()


def start(make=Network, **options):
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    return DistributedDataParallel(make(), **options)


def each_in_one_job(size, body, cases):
    """For each rank, the results of ``body(rank, *case)`` for all cases."""
    return in_processes(size, _each, body, cases)


def _each(rank, body, cases):
    return [body(rank, *case) for case in cases]


def batch(step, rank, shape=(8, 400)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(100 * step + rank))


def gradients(module):
    return {
        name: p.grad.to_dense().clone()
        for name, p in module.named_parameters()
        if p.grad is not None
    }


def mean_gradients(twin, loss_of, ranks=None):
    ranks = ranks or range(dist.get_world_size())
    twin.zero_grad()
    for rank in ranks:
        (loss_of(twin, rank) / len(ranks)).backward()
    return gradients(twin)


def fingerprint(tensors):
    return [tw.encode(tensor, "none") for tensor in tensors.values()]


def plain_loss(model, step, rank):
    return model(batch(step, rank))
