"""Tests models that a release saved with ``torch.save(model)`` while they had Thinwire's hooks.

Such a file names Thinwire's private classes, and every later version must load it. Never rewrite
a file. ``python tests/python/test_stored_models.py`` adds those that are missing.
"""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import thinwire as tw
import thinwire.torch
from ranks import in_processes

FOLDER = Path(__file__).with_name("stored")
WEIGHT = torch.arange(1.0, 7.0).view(2, 3)


def under_compress(model, group):
    wrapped = nn.parallel.DistributedDataParallel(model)
    return wrapped, thinwire.torch.compress(wrapped, "int8", group)


def under_store_trainer(model, group):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, thinwire.torch.StoreTrainer(model, optimizer, tw.ParameterStore(group))


def under_gossip(model, group):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model, thinwire.torch.decentralized.AdaptThenCombine(optimizer, model, tw.Gossip(group))


CASES = {case.__name__: case for case in (under_compress, under_store_trainer, under_gossip)}


def save_model(rank, name):
    dist.init_process_group("gloo")
    linear = nn.Linear(3, 2, bias=False)
    linear.weight.detach().copy_(WEIGHT)
    model, _owner = CASES[name](linear, tw.init())
    torch.save(model, FOLDER / f"model_{name}.pt")


def load_and_train(rank, name):
    dist.init_process_group("gloo")
    model = torch.load(FOLDER / f"model_{name}.pt", weights_only=False)
    model.load_state_dict(model.state_dict())
    model(torch.tensor([1.0, 2.0, 3.0]) * (rank + 1)).sum().backward()
    [weight] = model.parameters()
    return weight.tolist(), weight.grad.tolist()


@pytest.mark.parametrize("name", CASES)
def test_a_stored_model_loads_and_trains_as_plain_pytorch(name):
    assert b"thinwire.torch." in (FOLDER / f"model_{name}.pt").read_bytes()
    # Only DDP averages the gradients of the two ranks.
    factors = (1.5, 1.5) if name == "under_compress" else (1, 2)
    expected = [(WEIGHT.tolist(), [[factor, 2 * factor, 3 * factor]] * 2) for factor in factors]
    assert in_processes(2, load_and_train, name) == expected


def copying(rank):
    """Checks that saved and copied models train without any of Thinwire's hooks."""
    dist.init_process_group("gloo")
    for case in CASES.values():
        model, _owner = case(nn.Linear(3, 2), tw.init())
        torch.save(model, file := io.BytesIO())
        assert b"thinwire" not in file.getvalue(), case
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for duplicate in (loaded, copy.deepcopy(model), copy.deepcopy(loaded)):
            duplicate.load_state_dict(duplicate.state_dict())
            for run in (duplicate, torch.compile(duplicate, backend="eager")):
                run(torch.tensor([1.0, 2.0, 3.0])).sum().backward()
            assert next(duplicate.parameters()).grad.tolist() == [[2, 4, 6]] * 2
        assert next(model.parameters()).grad is None


def test_a_model_that_is_saved_or_copied_now_does_not_need_thinwire():
    in_processes(1, copying)


if __name__ == "__main__":
    for name in CASES:
        if not (FOLDER / f"model_{name}.pt").exists():
            in_processes(1, save_model, name)
