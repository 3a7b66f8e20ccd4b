"""Tests ``OneBitAdam`` against PyTorch's AdamW, with ranks on the in-process engine."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import thinwire as tw
from ranks import in_threads
from swarm_models import frozen_heap, load_distributed, one_thread, save_distributed  # noqa: F401
from thinwire.torch import OneBitAdam

pytestmark = pytest.mark.usefixtures("one_thread", "frozen_heap")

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


def test_equals_adamw_during_warm_up_and_learns_as_well_at_one_bit_per_value():
    def body(group):
        model = copy.deepcopy(STUDENTS[group.rank])
        optimizer = OneBitAdam(model.parameters(), weight_decay=0.1, warmup_steps=30, group=group)
        train(model, optimizer, range(30), [group.rank])
        warm, before = weights(model), group.stats()["bytes_sent"]
        train(model, optimizer, range(30, 300), [group.rank])
        return model, warm, (group.stats()["bytes_sent"] - before) / 270 / (before / 31)

    models, warm, traffic_ratios = zip(*in_threads(SIZE, body), strict=True)
    reference = copy.deepcopy(STUDENTS[0])
    adamw = torch.optim.AdamW(reference.parameters(), weight_decay=0.1)
    train(reference, adamw, range(30), range(SIZE))
    torch.testing.assert_close(warm[0], weights(reference), rtol=0, atol=1e-5)
    early = loss_of(reference, 999, 0)
    train(reference, adamw, range(30, 300), range(SIZE))

    assert all(weights(model).equal(weights(models[0])) for model in models)
    assert loss_of(models[0], 999, 0) < min(1.2 * loss_of(reference, 999, 0), early / 2)
    assert sum(traffic_ratios) / SIZE < 0.1
    torch.testing.assert_close(models[0][0].weight[:, 0], reference[0].weight[:, 0])


def test_without_compression_it_is_adam_with_a_frozen_second_moment():
    def body(group):
        model = copy.deepcopy(STUDENTS[0])
        optimizer = OneBitAdam(model.parameters(), warmup_steps=5, group=group, codec="none")
        train(model, optimizer, range(10), [group.rank])
        return weights(model)

    reference = copy.deepcopy(STUDENTS[0])
    moments = {parameter: [0, 0] for parameter in reference.parameters()}
    for step in range(1, 11):
        reference.zero_grad()
        (sum(loss_of(reference, step - 1, rank) for rank in range(SIZE)) / SIZE).backward()
        for parameter, pair in moments.items():
            counted = min(step, 5) if parameter is reference[0].weight else step
            pair[0] = 0.9 * pair[0] + 0.1 * parameter.grad
            if counted == step:
                pair[1] = 0.999 * pair[1] + 0.001 * parameter.grad**2
            root = (pair[1] / (1 - 0.999**counted)).sqrt() + 1e-8
            parameter.data -= 1e-3 * pair[0] / (1 - 0.9**step) / root
    torch.testing.assert_close(in_threads(SIZE, body)[0], weights(reference), rtol=0, atol=1e-5)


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


def test_invalid_settings_are_refused():
    with pytest.raises(ValueError, match="warm-up"):
        OneBitAdam(TEACHER.parameters(), warmup_steps=0)
    with pytest.raises(ValueError, match="betas"):
        OneBitAdam(TEACHER.parameters(), betas=(1, 0.9), warmup_steps=1)


def test_values_whose_first_gradient_is_late_follow_adamw_and_keep_training():
    """Rows 20 to 29 first get a gradient at step 6, on one rank.

    Rows 30 to 39 first get one at step 8, on all ranks. Rows from 40 on never do.
    """
    torch.manual_seed(0)
    start, target = torch.randn(2, 64, 32)

    def loss(table, step, rank):
        rows = [
            *range(20),
            *range(20, 30 * (step >= 6 and rank == 1)),
            *range(30, 40 * (step >= 8)),
        ]
        return (table - target)[rows].square().sum() * (1 + rank)

    def run(table, optimizer, steps, ranks):
        for step in steps:
            optimizer.zero_grad()
            (sum(loss(table, step, rank) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
        return table.detach().clone()

    def body(group):
        def fresh(values):
            table = nn.Parameter(values.clone())
            return table, OneBitAdam([table], 0.02, warmup_steps=5, group=group)

        table, optimizer = fresh(start)
        warm = run(table, optimizer, range(11), [group.rank])
        resumed, second = fresh(warm)  # While rows 30 to 39 are in their warm-up.
        second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        ends = [
            run(*it, range(11, 20), [group.rank]) for it in [(table, optimizer), (resumed, second)]
        ]
        assert ends[0].equal(ends[1])
        before = group.stats()["bytes_sent"]
        end = run(table, optimizer, range(20, 120), [group.rank])
        return warm, end, (group.stats()["bytes_sent"] - before) / 100

    warm, ends, sent = zip(*in_threads(SIZE, body), strict=True)
    reference = nn.Parameter(start.clone())
    exact = run(
        reference, torch.optim.AdamW([reference], 0.02, weight_decay=0), range(11), range(SIZE)
    )
    torch.testing.assert_close(warm[0][20:], exact[20:])
    assert all(end.equal(ends[0]) for end in ends)
    errors = (ends[0] - target).square().mean(1) / (start - target).square().mean(1)
    assert errors[20:40].mean() < 1.5 * errors[:20].mean() < 0.3
    assert ends[0][40:].equal(start[40:])
    assert max(sent) < 20 * 32 * 4  # The late rows are now compressed too.


def test_missing_gradients_closures_schedulers_and_complex_values_match_adamw():
    def run(make, ranks):
        kinds = [torch.float32, torch.float32, torch.complex64]
        never, rarely, always = parameters = [nn.Parameter(torch.ones(3, dtype=it)) for it in kinds]
        optimizer, losses = make(parameters), []
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        for step in range(6):

            def closure(step=step):
                optimizer.zero_grad()
                loss = sum((always - 1j * rank).abs().sum() for rank in ranks)
                loss = loss + rarely.square().sum() if step % 3 == 1 and 2 in ranks else loss
                (loss / len(ranks)).backward()
                losses.append(loss)
                return loss

            assert optimizer.step(closure) is losses[-1]
            scheduler.step()
        assert never.equal(torch.ones(3))
        return parameters

    def body(group):
        return run(
            lambda it: OneBitAdam(it, weight_decay=0.5, warmup_steps=2, group=group), [group.rank]
        )

    exact = run(lambda it: torch.optim.AdamW(it, weight_decay=0.5), range(SIZE))
    torch.testing.assert_close(in_threads(SIZE, body), [exact] * SIZE)


@pytest.mark.parametrize("moment", [0, 3])
def test_weights_loaded_on_one_rank_reach_all(moment):
    def body(group):
        model = copy.deepcopy(STUDENTS[0])
        optimizer = OneBitAdam(model.parameters(), 0, warmup_steps=2, group=group)
        train(model, optimizer, range(moment), [group.rank])
        if group.rank == 1:
            model.load_state_dict(STUDENTS[2].state_dict())
        train(model, optimizer, range(2), [group.rank])
        return weights(model).equal(weights(STUDENTS[2]))

    assert all(in_threads(SIZE, body))


def test_a_state_that_only_one_rank_has_loaded_is_an_error():
    def body(group):
        model = copy.deepcopy(STUDENTS[0])
        first, second = (OneBitAdam(model.parameters(), warmup_steps=9, group=group) for _ in "ab")
        train(model, first, range(2), [group.rank])
        if group.rank == 0:
            second.load_state_dict(first.state_dict())
        with pytest.raises(tw.MismatchError, match="on every rank"):
            train(model, second, range(1), [group.rank])

    in_threads(SIZE, body)


@pytest.mark.parametrize("after_wrapping", [False, True])
def test_buffers_are_copied_from_the_same_rank_as_the_weights(after_wrapping):
    def body(group):
        model = nn.Sequential(nn.BatchNorm1d(64), copy.deepcopy(STUDENTS[group.rank])).eval()
        if not after_wrapping:
            model[0].running_mean.fill_(3 + group.rank)
        optimizer = OneBitAdam(model.parameters(), 0, warmup_steps=2, group=group)
        if after_wrapping and group.rank == 1:
            model[0].running_mean.fill_(3)
            model[1].load_state_dict(STUDENTS[1].state_dict())
        train(model, optimizer, range(1), [group.rank])
        return model[0].running_mean.unique().tolist()

    assert in_threads(2, body) == [[3]] * 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_resuming_through_torch_distributed_checkpoint(tmp_path):
    """The checkpoint is taken while half of the rows are in their own warm-up."""

    def run(group, resumed):
        table = nn.Embedding.from_pretrained(torch.full((64, 32), 1.0 + resumed), freeze=False)
        optimizer = OneBitAdam(table.parameters(), 0.02, warmup_steps=3, group=group)
        for step in range(5 * resumed, 10):
            if step == 5 and resumed:
                with pytest.raises(tw.DecodeError, match="get_optimizer_state_dict"):
                    dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path / "objects")
                load_distributed(table, optimizer, tmp_path)
            elif step == 5:
                dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path / "objects")
                save_distributed(table, optimizer, tmp_path)
            optimizer.zero_grad()
            (table(torch.arange(32 if step < 4 else 64)) * torch.arange(32)).sin().sum().backward()
            optimizer.step()
        return table.weight

    [(unbroken, resumed)] = in_threads(1, lambda group: [run(group, it) for it in (False, True)])
    assert resumed.equal(unbroken)
