"""``OneBitAdam``, on the in-process engine."""

import copy
import io

import pytest
import torch
from torch import nn

from ranks import in_threads
from thinwire.torch import OneBitAdam

SIZE = 3
torch.manual_seed(0)
TEACHER = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).requires_grad_(False)
STUDENTS = [nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1)) for _ in range(SIZE)]


def loss_of(model, step, rank):
    x = torch.randn(32, 64, generator=torch.Generator().manual_seed(SIZE * step + rank))
    x[:, 0] = 0  # So that some weights never have a gradient.
    return (model(x.to(model[0].weight.dtype)) - TEACHER(x)).square().mean()


def train(model, optimizer, steps, ranks):
    for step in steps:
        optimizer.zero_grad()
        (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()
        optimizer.step()


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_it_is_adamw_at_first_and_learns_as_well_on_a_bit_a_value():
    def body(group):
        model = copy.deepcopy(STUDENTS[group.rank])
        optimizer = OneBitAdam(model.parameters(), weight_decay=0.1, warmup_steps=30, group=group)
        train(model, optimizer, range(30), [group.rank])
        warm, before = weights(model), group.stats()["bytes_sent"]
        train(model, optimizer, range(30, 300), [group.rank])
        return model, warm, (group.stats()["bytes_sent"] - before) / 270 / (before / 31)

    models, warm, shares = zip(*in_threads(SIZE, body), strict=True)
    twin = copy.deepcopy(STUDENTS[0])
    adamw = torch.optim.AdamW(twin.parameters(), weight_decay=0.1)
    train(twin, adamw, range(30), range(SIZE))
    torch.testing.assert_close(warm[0], weights(twin), rtol=0, atol=1e-5)
    early = loss_of(twin, 999, 0)
    train(twin, adamw, range(30, 300), range(SIZE))

    assert all(weights(model).equal(weights(models[0])) for model in models)
    assert loss_of(models[0], 999, 0) < min(1.2 * loss_of(twin, 999, 0), early / 2)
    assert sum(shares) / SIZE < 0.1
    torch.testing.assert_close(models[0][0].weight[:, 0], twin[0].weight[:, 0])


def test_without_compression_it_is_adam_with_a_frozen_second_moment():
    def body(group):
        model = copy.deepcopy(STUDENTS[0])
        optimizer = OneBitAdam(model.parameters(), warmup_steps=5, group=group, codec="none")
        train(model, optimizer, range(10), [group.rank])
        return weights(model)

    twin = copy.deepcopy(STUDENTS[0])
    moments = {parameter: [0, 0] for parameter in twin.parameters()}
    for step in range(1, 11):
        twin.zero_grad()
        (sum(loss_of(twin, step - 1, rank) for rank in range(SIZE)) / SIZE).backward()
        for parameter, pair in moments.items():
            counted = min(step, 5) if parameter is twin[0].weight else step
            pair[0] = 0.9 * pair[0] + 0.1 * parameter.grad
            if counted == step:
                pair[1] = 0.999 * pair[1] + 0.001 * parameter.grad**2
            root = (pair[1] / (1 - 0.999**counted)).sqrt() + 1e-8
            parameter.data -= 1e-3 * pair[0] / (1 - 0.9**step) / root
    torch.testing.assert_close(in_threads(SIZE, body)[0], weights(twin), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_and_an_overflow_on_one_rank_change_no_bit(dtype):
    def body(group):
        def fresh(model):
            return model, OneBitAdam(model.parameters(), warmup_steps=2, group=group)

        unbroken, first = fresh(copy.deepcopy(STUDENTS[0]).to(dtype))
        train(unbroken, first, range(4), [group.rank])
        resumed, second = fresh(copy.deepcopy(unbroken))
        torch.save(first.state_dict(), file := io.BytesIO())
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss_of(resumed, 0, 0) * (torch.inf if group.rank == 1 else 1)).backward()
        if dtype == torch.float32:
            scaler.step(second)
        else:
            second.step()
        for model, optimizer in [(unbroken, first), (resumed, second)]:
            train(model, optimizer, range(4, 8), [group.rank])
        return weights(unbroken).equal(weights(resumed))

    assert all(in_threads(SIZE, body))


def test_bad_settings():
    with pytest.raises(ValueError, match="warm-up"):
        OneBitAdam(TEACHER.parameters(), warmup_steps=0)
    with pytest.raises(ValueError, match="betas"):
        OneBitAdam(TEACHER.parameters(), betas=(1, 0.9), warmup_steps=1)
