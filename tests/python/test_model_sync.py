"""DDP's start and its buffers under ``compress``: only what differs is sent."""

import copy
import io
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.two_tensor import TwoTensor

import thinwire as tw
import thinwire.torch
from ddp_models import mean_gradients, plain_loss, start
from frameworks import digest, printed_lines, values_broadcast_by_pytorch
from ranks import in_processes
from thinwire.torch import _report
from thinwire.torch._buffers import Snapshots
from thinwire.torch._ddp import steps


def assorted(seed):
    """A large frozen layer that no seed changes, and all kinds of tensors that differ by seed."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1000, 1000).requires_grad_(False))
    torch.manual_seed(seed)
    model.append(nn.Linear(700, 1000, bias=False).bfloat16())
    model.append(nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last))
    model.register_buffer("flags", torch.rand(100) < 0.5)
    model.register_buffer("count", torch.tensor(seed))
    model.register_buffer("waves", torch.randn(5, dtype=torch.complex64))
    model.register_buffer("eighth", torch.randn(9).to(torch.float8_e4m3fn))
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("one_row", torch.full((1, 600_000), seed, dtype=torch.uint8).T.T)
    return model


def start_without_init_sync(rank):
    dist.init_process_group("gloo")
    # Only the last rank differs from rank 0.
    model = DistributedDataParallel(assorted(rank // 2), init_sync=False)
    with printed_lines() as lines:
        handle = thinwire.torch.compress(model)
    assert digest(model.module) == digest(assorted(0))
    before = handle.stats()["bytes_received"]
    handle.sync()
    assert handle.stats()["bytes_received"] - before < 2000
    return before, lines


def test_only_tensors_that_differ_are_sent_and_losslessly_compressed():
    (_, lines), _, (received, none) = in_processes(3, start_without_init_sync)
    assert 0.6e6 + 0.5 * 1.4e6 < received < 0.6e6 + 0.8 * 1.4e6
    assert none == []
    assert lines == [
        "thinwire: 8 of 11 tensors differ between the ranks: sending those of rank 0, 2.0 MB."
    ]


def start_with_special_tensors(rank):
    dist.init_process_group("gloo")
    model = nn.Linear(4, 4)
    model.packed = nn.Parameter(TwoTensor(torch.ones(3) * rank, torch.ones(3) + rank), False)
    model.own = nn.Parameter(torch.ones(3) * rank)
    model.register_buffer("local", torch.tensor(rank))
    model._ddp_params_and_buffers_to_ignore = ["own"]
    thinwire.torch.compress(
        DistributedDataParallel(model, init_sync=False, broadcast_buffers=False)
    )
    return [float(x.sum()) for x in (model.packed.a, model.packed.b, model.own, model.local)]


def test_wrapped_weights_are_sent_and_what_ddp_ignores_is_not():
    assert in_processes(2, start_with_special_tensors) == [[0, 3, 0, 0], [0, 3, 3, 1]]


def start_with_other_models(rank):
    dist.init_process_group("gloo")
    for model, message in [
        (nn.Linear(4, 4 + rank), rf"'weight' has another shape.*\({4 + rank}, 4\)"),
        (nn.Linear(4, 4, bias=rank == 0), "2 parameters and buffers on rank 0, and 1 on rank 1"),
    ]:
        with pytest.raises(tw.MismatchError, match=message):
            thinwire.torch.compress(DistributedDataParallel(model, init_sync=False))


def test_different_models_are_refused_on_every_rank():
    in_processes(2, start_with_other_models)


class WithBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(400, 2), nn.BatchNorm1d(2)
        self.register_buffer("table", torch.arange(400_000.0), persistent=False)

    def forward(self, x):
        return (self.norm(self.linear(x + self.table[:400] / 400)) ** 3).sum()


def compare_buffers_with_plain_ddp(rank):
    model, plain = start(WithBuffers), start(WithBuffers)
    handle, sent = thinwire.torch.compress(model, "none"), []
    for step in range(7):
        before = handle.stats()["bytes_sent"]
        for one in (model, plain):
            table = one.module.table.data
            if (step, rank) in ((3, 0), (5, 1)):  # A swap leaves the values' sum as it was.
                table[:400] = table[:400].flip(0)
            one.zero_grad()
            plain_loss(one, step, rank).backward()
        sent.append(handle.stats()["bytes_sent"] - before > 1e6)
        for ours, theirs in zip(model.buffers(), plain.buffers(), strict=True):
            assert ours.equal(theirs)
    assert values_broadcast_by_pytorch(lambda: plain_loss(model, 0, rank).backward()) == 0
    assert values_broadcast_by_pytorch(lambda: plain_loss(copy.deepcopy(model), 0, rank)) > 400_000
    return [step for step, is_large in enumerate(sent) if is_large]


def test_a_buffer_is_sent_only_after_some_rank_has_changed_it():
    assert in_processes(2, compare_buffers_with_plain_ddp) == [[3, 5], []]


def use_the_users_own_group(rank):
    model, plain = start(WithBuffers), start(WithBuffers)
    sys.stderr = SimpleNamespace(write=len, flush=bool)  # As a script's own tee would be.
    with tw.init() as parent, parent.split(0, -rank) as group:
        group.all_reduce(torch.ones(1 << 20))
        handle = thinwire.torch.compress(model, group=group)
        for one in (model, plain):
            plain_loss(one, 0, rank).backward()
            plain_loss(one, 1, rank).backward()
        assert handle._totals.link_bytes() < 1 << 20
    assert plain_loss(model.eval(), 2, rank) == plain_loss(plain.eval(), 2, rank)


def test_a_group_of_the_users_may_be_reordered_used_and_closed():
    in_processes(2, use_the_users_own_group)


def test_a_change_of_every_sign_in_a_large_buffer_is_seen():
    snapshots, buffers = Snapshots(), [torch.ones(512, 512, dtype=torch.float64)]
    snapshots.mark(buffers, [0])
    assert snapshots.changed(buffers) == [False]
    buffers[0].neg_()
    assert snapshots.changed(buffers) == [True]


def train_with_little_spare_memory(rank):
    steps._EARLY_VALUES = 200_000
    model = start()
    twin, kept = copy.deepcopy(model.module), []
    thinwire.torch.compress(model, "none")
    for step in range(5):
        model.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            plain_loss(model, step, rank).backward()
        exact = mean_gradients(twin, lambda m, r, step=step: plain_loss(m, step, r))
        kept.append(({name: p.grad for name, p in model.module.named_parameters()}, exact))
    for got, exact in kept:  # A later step must not write to an earlier step's gradients.
        torch.testing.assert_close(got, exact)
    matrix = 4 * 400 * 400
    return sum(event.self_cpu_memory_usage >= matrix for event in profile.events())


def test_a_large_models_means_use_the_memory_of_ddps_buckets():
    assert in_processes(2, train_with_little_spare_memory) == [3 + 1] * 2


def test_a_long_transfer_shows_its_progress(monkeypatch):
    monkeypatch.setattr(_report, "_PROGRESS_LINE_SECONDS", 0)
    with printed_lines() as lines, _report.progress_bar("weights", 4000, shown=True) as advance:
        advance(1000)
    assert lines == ["thinwire: weights: 25% of 4.0 kB"]

    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    with _report.progress_bar("weights", 4000, shown=True) as advance:
        advance(2000)
    assert "50%" in terminal.getvalue()
