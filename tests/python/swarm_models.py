"""A small model, and ways to train it, for the tests of a swarm's optimizers."""

import contextlib
import gc
import io
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import thinwire as tw
from ranks import DEADLINE, eventually
from swarms import swarm_of
from thinwire._base.dcp import detach
from thinwire.torch._local import diloco
from thinwire.torch._swarm import replicated_state

_seeding = threading.Lock()


def network(seed=0):
    with _seeding:
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))


def batch(seed, size=8):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :2].sin() + x[:, 2:4]


def backward(model, data):
    model.zero_grad()
    loss = nn.functional.mse_loss(model(data[0].to(model[0].weight.dtype)).float(), data[1])
    loss.backward()
    return loss.item()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def reloaded(state):
    """Returns ``state`` after a round trip through ``torch.save`` and ``torch.load``."""
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def own_state(optimizer):
    """Returns Thinwire's own entry in the optimizer's state dict."""
    return detach(optimizer.state_dict())[0]


def save_distributed(model, optimizer, folder):
    """Saves a checkpoint the way that PyTorch's ``torch.distributed.checkpoint`` guide does."""
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load_distributed(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def progress_of(peer):
    """Returns the progress that the other peers of the swarm have reported, under any key."""
    return [it for other in peer.peers() if other.id != peer.id for it in other.progress.values()]


def await_round(peer, number):
    eventually(lambda: any(it.version.step == number for it in progress_of(peer)))


@contextlib.contextmanager
def peers_of(kind, count):
    """Yields the peers of a swarm if ``kind`` is ``"swarm"``, or else the ranks of a group."""
    with contextlib.ExitStack() as stack:
        if kind == "swarm":
            yield stack.enter_context(swarm_of(count))
        else:
            yield [stack.enter_context(it) for it in tw.local_groups(count, timeout=DEADLINE)]


@pytest.fixture
def one_thread():
    """Limits PyTorch to one thread, as OpenMP's spinning slows ranks down on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def long_peer_timeouts(monkeypatch):
    """Lengthens two timeouts, so that a busy machine does not change what the peers do.

    No peer then cuts its local steps short, or keeps training during a state download.
    """
    monkeypatch.setattr(diloco, "_STRAGGLER_GRACE_SECONDS", DEADLINE)
    monkeypatch.setattr(replicated_state, "_SHORT_DOWNLOAD", DEADLINE)


@pytest.fixture
def frozen_heap():
    """Freezes the garbage collector, so an optimizer's search for its model skips old objects."""
    gc.freeze()
    yield
    gc.unfreeze()
