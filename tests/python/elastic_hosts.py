"""Hosts that train under ``compress`` in a swarm, for tests in one process or in several."""

import contextlib
import io
import time

import torch
from torch import nn

import thinwire as tw
import thinwire.torch
from frameworks import digest, weights
from ranks import DEADLINE
from swarms import SECRET, map_in_threads

TRUTH = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


def network(seed=0, norm=False):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(96) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(32, 96), middle, nn.Tanh(), nn.Linear(96, 64), nn.Linear(64, 4))


class Host:
    """A model that learns a linear map, on batches of its own."""

    def __init__(self, swarm, model=None, seed=0, sgd=False, saved=None, **options):
        self.swarm, self.model = swarm, network() if model is None else model
        kind = torch.optim.SGD if sgd else torch.optim.Adam
        self.optimizer = kind(self.model.parameters(), lr=0.01 if sgd else 0.002)
        self.handle = thinwire.torch.compress(
            self.model, group=swarm, optimizer=self.optimizer, **options
        )
        self.random = torch.Generator().manual_seed(seed)
        if saved is not None:
            states = torch.load(io.BytesIO(saved), weights_only=True)
            for owner, state in zip(self.owners(), states, strict=True):
                owner.load_state_dict(state)

    def owners(self):
        return self.model, self.optimizer, self.handle

    def save(self):
        torch.save([owner.state_dict() for owner in self.owners()], file := io.BytesIO())
        return file.getvalue()

    def join(self):
        assert self.handle.step >= 0
        return self

    def loss(self, count=16):
        x = torch.randn(count, 32, generator=self.random)
        dtype = next(self.model.parameters()).dtype
        return (self.model(x.to(dtype)) - x @ TRUTH).square().mean()

    def step(self, pause=0.002):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
        time.sleep(pause)

    @property
    def peer(self):
        return self.handle._host._peer

    @property
    def rounds(self):
        """The rounds with updates that the run has had."""
        return self.peer.run.counts.turn

    def digest(self):
        return digest(self.model)

    def weights(self):
        return weights(self.model)

    def close(self):
        self.handle.close()
        self.swarm.close()


class Run(contextlib.ExitStack):
    """Makes hosts in this process, which join through any that are still there."""

    def __init__(self):
        super().__init__()
        self.hosts = []

    def swarm(self):
        entries = [host.swarm.address for host in self.hosts if host.swarm._is_open]
        return self.enter_context(tw.Swarm("test", SECRET, entries))

    def add(self, model=None, swarm=None, **options):
        host = Host(swarm or self.swarm(), model, **{"seed": len(self.hosts) + 1} | options)
        self.hosts.append(host)
        self.callback(host.close)
        return host


def train_until(condition, *hosts):
    """Steps the hosts in turn."""
    deadline = time.monotonic() + DEADLINE / 2
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        for host in hosts:
            host.step()


def train_for_rounds(count, *hosts):
    goal = hosts[0].join().rounds + count
    train_until(lambda: all(host.join().rounds >= goal for host in hosts), *hosts)


def sync(*hosts):
    """Syncs the hosts, and checks that they have the same bits."""
    map_in_threads(lambda host: host.handle.sync(), hosts)
    assert len({host.digest() for host in hosts}) == 1
