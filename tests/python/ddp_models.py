"""A small DDP model, and helpers that compute its expected gradients in one process."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
import thinwire.torch
from ranks import in_processes


class Network(nn.Module):
    """A model whose gradients are large enough to be sent in several batches.

    Two layers of the same size swap places when DDP rebuilds its buckets, and the gradient of
    ``shift`` shares memory with an activation's gradient.
    """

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
    """Initialises Gloo if needed, and returns a seeded ``make()`` wrapped in DDP."""
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    return DistributedDataParallel(make(), **options)


def run_cases_in_one_job(size, body, cases):
    """Runs ``body(rank, *case)`` for all cases in one job, and returns each rank's results."""
    return in_processes(size, _run_cases, body, cases)


def _run_cases(rank, body, cases):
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
    """Returns the gradients of ``twin``, an unwrapped copy, averaged over the ranks' losses."""
    ranks = ranks or range(dist.get_world_size())
    twin.zero_grad()
    for rank in ranks:
        (loss_of(twin, rank) / len(ranks)).backward()
    return gradients(twin)


def fingerprint(tensors):
    """Returns a dict's tensors as bytes, for bitwise comparison."""
    return [tw.encode(tensor, "none") for tensor in tensors.values()]


def plain_loss(model, step, rank):
    return model(batch(step, rank))
