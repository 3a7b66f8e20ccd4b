"""Under ``auto``, DDP sends only the rows of an embedding's gradient that matter."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import thinwire as tw
import thinwire.torch
from ddp_models import fingerprint, gradients, mean_gradients, run_cases_in_one_job, start
from ranks import in_processes, in_threads, squared_error
from thinwire.torch._auto.rows import RowSizes, TableGradient

ROWS, WIDTH = 4096, 96


class Lookup(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH, dtype=dtype)
        self.head = nn.Linear(WIDTH, 4, dtype=dtype)

    def forward(self, ids):
        return self.head(self.table(ids)).float().square().mean()


def check_rows(rank, codec, count, options, dtype=torch.float32):
    def loss_of(model, step, rank):
        generator = torch.Generator().manual_seed(10 * step + rank)
        return model(torch.randint(ROWS, (count,), generator=generator))

    model = start(lambda: Lookup(dtype), **options)
    twin, handle = copy.deepcopy(model.module), thinwire.torch.compress(model)
    handle.pin({"table.weight": codec})
    limit = {"none": 1e-4 if dtype is torch.bfloat16 else 1e-12, "eden4": 0.02}[codec]
    for step in range(4):
        model.zero_grad()
        loss_of(model, step, rank).backward()
        exact = mean_gradients(twin, lambda m, r, step=step: loss_of(m, step, r))["table.weight"]
        got = model.module.table.weight.grad
        assert squared_error(got.float(), exact.float()) < limit
        assert got.any(1).equal(exact.any(1))
    stats = handle.stats()
    return stats["bytes_sent"] / stats["gradient_bytes"], fingerprint(gradients(model.module))


@pytest.mark.parametrize("size", [2, 3])
def test_only_the_rows_that_some_rank_used_are_sent(size):
    cases = [
        ("none", 40, {}),
        ("none", 40, {"gradient_as_bucket_view": True}),
        ("none", 40, {"static_graph": True}, torch.bfloat16),
        ("eden4", 40, {"find_unused_parameters": True}),
        ("none", 8000, {}),
    ]
    first, *others = run_cases_in_one_job(size, check_rows, cases)
    assert all([bits for _, bits in other] == [bits for _, bits in first] for other in others)
    *sparse, dense = (share for share, _ in first)
    assert max(sparse) < 0.06
    assert dense > 1


def compare_forecast_with_traffic(rank, count):
    handle = thinwire.torch.compress(model := start(Lookup), "auto:error=0")
    for _ in range(3):
        before = handle.stats()["bytes_sent"]
        model(torch.arange(count)).backward()
    return handle.decision.saving * (handle.stats()["bytes_sent"] - before) / (4 * ROWS * WIDTH)


def test_the_reported_saving_is_what_is_sent():
    ratios = run_cases_in_one_job(2, compare_forecast_with_traffic, [(1000,), (2300,)])[0]
    assert ratios == pytest.approx([1, 1], rel=0.03)


def use_no_row_then_overflow(rank):
    model = start(Lookup)
    handle = thinwire.torch.compress(model)
    (model(torch.tensor([5])) * 0).backward()
    assert not model.module.table.weight.grad.any()
    (model(torch.tensor([rank])) * [1, torch.inf][rank]).backward()
    assert model.module.table.weight.grad.isfinite().all(1).tolist()[2:] == [True] * (ROWS - 2)
    assert not model.module.table.weight.grad[1].isfinite().any()
    return handle.decision.saving


def test_no_rows_at_all_and_an_overflow():
    assert min(in_processes(2, use_no_row_then_overflow)) > 50


def mean_of_samples(group, sizes, rounds):
    """Returns the mean of many sampled gradients over their true mean by row, and the rows sent."""
    total, exact, sent = 0, 0, []
    generator = torch.Generator().manual_seed(group.rank)
    for _ in range(rounds):
        gradient = sizes[:, None] * (1 + torch.rand(len(sizes), 4, generator=generator))
        exact = exact + group.all_reduce(gradient.clone(), "mean")
        table = TableGradient(gradient, None)
        agreed = table.agree_on_sizes(group)
        source, _ = table.pack(agreed, tw.Codec("eden2"))
        sent.append(len(group.all_reduce(source, "mean")) / len(sizes))
        table.unpack()
        total = total + gradient
    return (total / exact).mean(1).numpy(), np.mean(sent), agreed.sampled_fractions()


def test_a_sample_of_small_rows_is_unbiased():
    sizes = 1 / torch.arange(1.0, 2049) ** 1.2  # Like an output layer's rows, by word frequency.
    (ratios, sent, fractions), other = in_threads(2, lambda g: mean_of_samples(g, sizes, 100))
    assert np.array_equal(ratios, other[0])
    assert np.array_equal(ratios[:50], np.ones(50))
    assert ratios[1024:].mean() == pytest.approx(1, abs=0.04)
    assert ratios[1024:].std() > 0.1
    assert sent == pytest.approx(fractions["eden2"], rel=0.05)
    assert fractions["eden1"] <= fractions["eden2"] < 0.5


def test_the_significant_rows_are_the_largest():
    sizes = np.repeat(np.array([130, 120, 100, 0], np.uint8), [10, 40, 850, 100])
    assert RowSizes(sizes, 0).significant_fraction() == 0.01
    assert RowSizes(np.repeat(np.array([130, 0], np.uint8), [1, 9]), 0).significant_fraction() == 1


def test_rows_of_one_size_are_all_sent():
    [(ratios, sent, fractions), _] = in_threads(2, lambda g: mean_of_samples(g, torch.ones(64), 2))
    assert (ratios.tolist(), sent, fractions) == ([1] * 64, 1, {})
