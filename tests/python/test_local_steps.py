"""``compress(model, optimizer=...)`` with a fixed number of local steps, in real processes."""

import copy
import gc
import io
import math
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thinwire.torch
from ddp_models import batch, start
from frameworks import assert_same_on_all_ranks, digest, pytorch_collectives, weights
from ranks import in_processes

CODECS = ("none", "eden2", "int4+ef", "lowrank:rank=8", "topk:fraction=0.05", "auto")


def network():
    return nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64))


def loss_of(model, step, rank):
    x = batch(step, rank, (16, 64)).to(next(model.parameters()).dtype)
    return (model(x) - x.roll(1, 1)).float().square().mean()


def set_up(codec="none", local_steps=4, make=network, kind=torch.optim.AdamW, lr=2e-3, **options):
    model = start(make, **options)
    optimizer = kind(model.parameters(), lr=lr)
    handle = thinwire.torch.compress(model, codec, optimizer=optimizer, local_steps=local_steps)
    return model, optimizer, handle


def train(model, optimizer, steps, loss_of=loss_of):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, dist.get_rank()).backward()
        optimizer.step()


def flat(model):
    return torch.cat([x.flatten() for x in weights(model).values()])


def check_against_a_simulation(rank):
    """A round begins every two steps. Two steps later, each rank trades its part for the mean."""
    model, optimizer, handle = set_up(local_steps=2, kind=torch.optim.SGD, lr=0.3)
    size = dist.get_world_size()
    twins = [copy.deepcopy(model.module) for _ in range(size)]
    shared, sent = flat(model), None
    for step in range(7):
        train(model, optimizer, [step])
        for other, twin in enumerate(twins):
            twin.zero_grad()
            loss_of(twin, step, other).backward()
            torch.optim.SGD(twin.parameters(), 0.3).step()
        if step % 2:
            if sent is not None:
                shared += sent.mean(0)
                for twin, own in zip(twins, sent, strict=True):
                    nn.utils.vector_to_parameters(
                        flat(twin) + sent.mean(0) - own, twin.parameters()
                    )
            sent = torch.stack([flat(twin) - shared for twin in twins])
        torch.testing.assert_close(flat(model), flat(twins[rank]), atol=1e-6, rtol=0)
    assert not torch.allclose(flat(twins[0]), flat(twins[1]), atol=1e-4)
    handle.sync()
    torch.testing.assert_close(flat(model), sum(map(flat, twins)) / size, atol=1e-6, rtol=0)
    assert_same_on_all_ranks(digest(model))
    assert (handle.stats()["steps"], handle.decision.local_steps) == (7, 2)

    before = handle.stats()["bytes_sent"], digest(model)
    handle.sync()
    assert handle.stats()["bytes_sent"] - before[0] < 5000 * size
    assert digest(model) == before[1]


def check_every_codec_learns(rank):
    def held_out_loss(codec, local_steps):
        model, optimizer, handle = set_up(codec, local_steps)
        train(model, optimizer, range(40))
        handle.sync()
        assert_same_on_all_ranks(digest(model))
        stats = handle.stats()
        return loss_of(model.module, 99, 0).item(), stats["gradient_bytes"] / stats["bytes_sent"]

    plain, _ = held_out_loss("none", 1)
    first = loss_of(start(network).module, 99, 0).item()
    for codec in CODECS:
        loss, saving = held_out_loss(codec, 4)
        share = 0.5 if codec.startswith(("lowrank", "topk")) else 0.9
        assert first - loss > share * (first - plain), codec
        assert saving > (1.5 if codec in ("none", "auto") else 10), codec


@pytest.mark.parametrize("size", [2, 3])
def test_local_steps_follow_a_simulation_and_learn_under_every_codec(size):
    in_processes(size, run_checks, check_against_a_simulation, check_every_codec_learns)


def run_checks(rank, *checks):
    for check in checks:
        check(rank)


def with_batch_norm():
    return nn.Sequential(nn.BatchNorm1d(64), network())


def check_silence_and_buffers(rank):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        model, optimizer, handle = set_up(local_steps=8, make=with_batch_norm, **options)
        train(model, optimizer, range(2))
        assert pytorch_collectives(lambda: train(model, optimizer, range(2, 20))) == 0  # noqa: B023
        handle.sync()
        assert_same_on_all_ranks(digest(model))

    for step in range(3):  # Each rank sees inputs with a mean of its own.
        train(model, optimizer, [step], lambda m, *_: m(batch(0, 0, (16, 64)) + 10 * rank).sum())
    own = model.module[0].running_mean.mean().item()
    handle.sync()
    assert abs(model.module[0].running_mean.mean().item() - own) > 0.4


def check_that_buffers_cause_no_broadcast(rank):
    model, optimizer, handle = set_up("lowrank:rank=2", 8, with_batch_norm)
    before = handle.stats()["bytes_sent"]
    train(model, optimizer, [0])
    assert handle.stats()["bytes_sent"] - before < 5000


def check_that_copies_are_freed(rank):
    model, optimizer, handle = set_up("auto", "auto")
    handle.pin({"#local_steps": "4", "0.weight": "int8", "2.weight": "int8"})
    train(model, optimizer, range(8))
    shared = weakref.ref(handle._active.planner._steps._shared["0.weight"])
    gc.disable()
    handle.pin({"0.weight": "int8"})
    assert shared() is None
    gc.enable()


def check_buffers_follow_the_data(rank):
    for local_steps in (2, 8):
        model, optimizer, handle = set_up(local_steps=local_steps, make=with_batch_norm)
        train(model, optimizer, range(60), lambda m, *at: m(batch(*at, (16, 64)) + 9 + rank).mean())
        assert model.module[0].running_mean.mean().item() == pytest.approx(9.5, abs=0.4)
        handle.sync()
        assert model.module[0].running_mean.mean().item() == pytest.approx(9.5, abs=0.05)


def check_uneven_steps(rank):
    for codec in ("lowrank:rank=8", "auto"):
        model, optimizer, handle = set_up(codec)
        for steps in ((1, 14), (9, 0)):
            before = digest(model)
            train(model, optimizer, range(steps[rank]))
            handle.sync()
            assert_same_on_all_ranks(digest(model))
            assert digest(model) != before
    with pytest.raises(RuntimeError, match="remove it"), model.join():
        train(model, optimizer, [0])


def check_a_scaler_that_skips_on_one_rank(rank):
    model, optimizer, handle = set_up()
    scaler = torch.amp.GradScaler("cpu", init_scale=256)  # compress is not told of it.
    for step in range(16):
        optimizer.zero_grad()
        overflows = rank == 1 and step % 4 != 0
        scaler.scale(loss_of(model, step, rank) * (math.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        dist.barrier()  # A rank that had fallen behind would now be waited for in two places.
    assert handle.stats()["steps"] == 16
    assert scaler.get_scale() == (256 if rank == 0 else 256 / 2**12)
    handle.sync()
    assert flat(model).isfinite().all()
    assert pickle.loads(pickle.dumps(scaler)).step.__func__ is type(scaler).step


def check_a_step_that_raises(rank):
    def run(failing_step):
        model, optimizer, handle = set_up("lowrank:rank=8")
        for step in range(12):
            if step == failing_step:
                hook = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
                with hook, pytest.raises(ZeroDivisionError):
                    train(model, optimizer, [step])
            train(model, optimizer, [step])
            assert optimizer.param_groups[0]["lr"] == 2e-3
        handle.sync()
        return digest(model)

    assert run(failing_step=5 + rank) == run(failing_step=None)


def check_weights_that_are_not_finite(rank):
    def poisoned(bad_steps):
        return lambda model, step, rank: (
            loss_of(model, step, rank) * (math.nan if rank == 1 and step in bad_steps else 1)
        )

    for codec in ("none", "lowrank:rank=8", "topk"):
        model, optimizer, handle = set_up(codec, kind=torch.optim.SGD, lr=0.1)
        with pytest.warns(UserWarning, match="not finite"):
            train(model, optimizer, range(16), poisoned([4]))
        handle.sync()
        assert flat(model).isfinite().all()
        assert_same_on_all_ranks(digest(model))
    with pytest.warns(UserWarning, match="not finite"), pytest.raises(FloatingPointError):
        train(model, optimizer, range(40), poisoned(range(40)))


def check_loaded_weights_prevail(rank):
    model, optimizer, handle = set_up("lowrank:rank=8")
    train(model, optimizer, range(7))
    torch.manual_seed(5)
    loaded = network()
    if rank == 1:
        model.module.load_state_dict(loaded.state_dict())
    handle.sync()
    assert torch.equal(flat(model), flat(loaded))


def check_added_parameters(rank):
    """Low rank leaves much unsent, which a change of the parameters must not lose."""

    def run(adds):
        model = start(network, find_unused_parameters=True)
        first, last = model.module[0], model.module[2]
        optimizer = torch.optim.SGD((last if adds else model).parameters(), lr=0.3)
        handle = thinwire.torch.compress(
            model, "lowrank:rank=2", optimizer=optimizer, local_steps=2
        )
        first.requires_grad_(False)
        with torch.inference_mode():
            handle.sync()
        train(model, optimizer, range(20))
        before = loss_of(model.module, 99, 0).item()
        first.requires_grad_(True)
        if adds:
            optimizer.add_param_group({"params": first.parameters()})
        train(model, optimizer, range(20, 21))
        assert loss_of(model.module, 99, 0).item() < before + 0.01
        train(model, optimizer, range(21, 26))
        dist.all_reduce(mean := first.bias.detach() / 2)
        handle.sync()
        torch.testing.assert_close(first.bias.detach(), mean)

        first.requires_grad_(False)
        handle.load_state_dict(saved_and_loaded(handle.state_dict()))
        train(model, optimizer, range(4))
        handle.sync()

    run(adds=True)
    run(adds=False)


def check_odd_parameters(rank):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.by_columns = nn.Parameter(torch.randn(48, 64).T)
            self.kernel = nn.Parameter(
                torch.randn(32, 8, 3, 3).to(memory_format=torch.channels_last)
            )
            self.scalar, self.empty = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(0, 4))
            self.precise = nn.Parameter(torch.randn(40, 40, dtype=torch.float64))
            self.complex = nn.Parameter(torch.randn(40, 40, dtype=torch.complex64))

        def forward(self, target):
            return sum((p - target).abs().square().sum() for p in self.parameters())

    for codec in ("none", "lowrank:rank=16", "topk:fraction=0.5"):
        model, optimizer, handle = set_up(codec, 2, Odd, torch.optim.SGD, lr=0.1)
        train(model, optimizer, range(60), lambda model, *_: model(3.0 + rank / 8))
        handle.sync()
        for name, parameter in model.named_parameters():
            assert (parameter - 3.06).abs().sum() <= 0.2 * parameter.numel(), (codec, name)


def test_the_users_loop_works_as_before():
    checks = check_silence_and_buffers, check_a_scaler_that_skips_on_one_rank
    checks += (
        check_a_step_that_raises,
        check_that_buffers_cause_no_broadcast,
        check_that_copies_are_freed,
        check_buffers_follow_the_data,
        check_weights_that_are_not_finite,
        check_loaded_weights_prevail,
    )
    in_processes(
        2, run_checks, *checks, check_added_parameters, check_odd_parameters, check_uneven_steps
    )


def check_bfloat16(rank):
    """One rank's steps reach the other although each mean is below bf16's resolution."""
    for codec in ("none", "lowrank:rank=8"):

        def ones():
            return nn.Sequential(nn.Linear(64, 64, False, dtype=torch.bfloat16)).apply(
                lambda m: [nn.init.ones_(p) for p in m.parameters()]
            )

        def pull(model, step, rank):
            model(torch.zeros(1, 64, dtype=torch.bfloat16))
            return model.module[0].weight.sum() * (rank == 0 and step < 20 and step % 2 == 0)

        model, optimizer, handle = set_up(codec, 2, ones, torch.optim.SGD, lr=2**-8)
        train(model, optimizer, range(60), pull)
        handle.sync()
        assert flat(model).float().mean().item() == pytest.approx(1 - 5 * 2**-8, abs=2**-9)
        before = handle.state_dict()["local"]["common"]["0.weight"].clone()
        train(model, optimizer, range(60, 80), pull)
        after = handle.state_dict()["local"]["common"]["0.weight"]
        torch.testing.assert_close(after, before, atol=2**-12, rtol=0)


def check_rows_that_no_rank_moves(rank):
    def lookup(model, step, rank):
        rows = torch.tensor([0, 1 + rank, 40 + step % 3])
        return (model(rows) - batch(step, rank, (3, 96))).square().sum()

    for codec in ("eden2", "lowrank:rank=4"):
        model, optimizer, handle = set_up(
            codec, make=lambda: nn.Embedding(100, 96, padding_idx=0), kind=torch.optim.Adam
        )
        before = weights(model.module)["weight"]
        train(model, optimizer, range(16), lookup)
        handle.sync()
        moved = (model.module.weight != before).any(1).nonzero().flatten().tolist()
        assert moved == [1, 2, 40, 41, 42]


def check_step_scale(rank):
    """Adam's step is its rate if its betas are 0, so the step shows the factor."""

    def step_over_rate(kind, is_independent, **options):
        model = start(lambda: nn.Linear(256, 256, False))
        optimizer = kind(model.parameters(), lr=0.01, **options)
        handle = thinwire.torch.compress(model, "none", optimizer=optimizer, local_steps=2)
        for step in range(41):
            model.module.weight.grad = batch(step, rank * is_independent, (256, 256)).sign()
            before = flat(model)
            optimizer.step()
        assert optimizer.param_groups[0]["lr"] == 0.01
        step = (flat(model) - before).abs().mean().item()
        handle.sync()
        return step / 0.01

    assert step_over_rate(torch.optim.Adam, True, betas=(0.0, 0.0)) == pytest.approx(2**0.5, 0.03)
    assert step_over_rate(torch.optim.Adam, False, betas=(0.0, 0.0)) == pytest.approx(1, 0.001)
    assert step_over_rate(torch.optim.SGD, True) == pytest.approx(1, 0.001)


def check_lookahead(rank):
    """Only rank 0 has gradients, so each step of Adam moves the ranks' mean by half its rate."""
    model, optimizer, handle = set_up("none", 2, lambda: nn.Linear(4, 4, False), torch.optim.Adam)
    weight, first = model.module.weight, flat(model)
    for _ in range(6):
        weight.grad = torch.full_like(weight, 1 - rank)
        optimizer.step()
    shared = handle.state_dict()["local"]["common"]["weight"].flatten()
    torch.testing.assert_close(shared, first - (6 + 3) * 1e-3)
    handle.sync()
    torch.testing.assert_close(flat(model), first - 6 * 1e-3)


def test_16_bit_weights_still_rows_and_the_length_of_a_step():
    checks = check_bfloat16, check_rows_that_no_rank_moves, check_step_scale, check_lookahead
    in_processes(2, run_checks, *checks)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_resuming(rank, folder):
    for codec, syncs in zip(CODECS[:5], (True, True, False, True, False), strict=True):
        model, optimizer, handle = set_up(codec, make=with_batch_norm)
        train(model, optimizer, range(9))
        if syncs:
            handle.sync()
        state = saved_and_loaded({"thinwire": handle.state_dict(), "model": model.state_dict()})
        dcp.save({"thinwire": handle}, checkpoint_id=folder / codec)
        train(model, optimizer, range(9, 20))
        handle.sync()
        unbroken = digest(model)

        for through_dcp in (False, True):
            model, optimizer, handle = set_up(codec, make=with_batch_norm)
            if through_dcp:
                dcp.load({"thinwire": handle}, checkpoint_id=folder / codec)
            else:
                handle.load_state_dict(state["thinwire"])
            model.load_state_dict(state["model"])
            train(model, optimizer, range(9, 20))
            handle.sync()
            assert digest(model) == unbroken, (codec, through_dcp)

    dist.broadcast_object_list(of_rank_0 := [state["thinwire"]])
    if rank == 1:
        with pytest.raises(ValueError, match="local steps of rank 0"):
            handle.load_state_dict(of_rank_0[0])
    handle.load_state_dict(of_rank_0[0], residuals=False)
    train(model, optimizer, range(5))
    handle.sync()
    assert_same_on_all_ranks(digest(model))


def check_pins(rank):
    model, optimizer, handle = set_up("auto", 8)
    with pytest.raises(ValueError, match="chosen nothing yet"):
        handle.pin()
    train(model, optimizer, range(4))
    assert handle.pin()["#local_steps"] == "8"
    assert "8 local steps" in str(handle.decision)

    assert handle.pin({"0.weight": "eden1"})["#local_steps"] == "8"
    train(model, optimizer, range(8))
    assert handle.codecs["0.weight"].name == "eden1"

    pinned = handle.pin() | {"0.weight": "lowrank:rank=4"}
    results = []
    for _ in range(2):
        model, optimizer, handle = set_up("auto", None)
        assert handle.pin(pinned) == pinned
        train(model, optimizer, range(20))
        assert (handle.decision.local_steps, handle.codecs["0.weight"].name) == (
            8,
            "lowrank:rank=4",
        )
        handle.sync()
        results.append(digest(model))
    assert results[0] == results[1]

    train(model, optimizer, range(3))
    handle.pin({"0.weight": "int8"})  # Back to gradients, with one optimizer state for all.
    for step in range(3):
        train(model, optimizer, [step])
        assert_same_on_all_ranks(digest(model))


def check_unequal_optimizers(rank):
    """As when each host resumes from its own checkpoint of local steps."""
    scaler, model = torch.amp.GradScaler("cpu", init_scale=256 << rank), start(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 * (1 + rank))
    with model.no_sync():
        train(model, optimizer, range(2))
    thinwire.torch.compress(model, scaler=scaler, optimizer=optimizer, local_steps=1)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step, rank)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert_same_on_all_ranks(digest(model))


def check_mistakes(rank):
    model = start(network)
    optimizer = torch.optim.SGD(model.module[0].parameters())
    for options, error, text in [
        ({"local_steps": 4}, ValueError, "pass optimizer="),
        ({"local_steps": 0, "optimizer": optimizer}, ValueError, "from 1 up"),
        ({"local_steps": "often", "optimizer": optimizer}, ValueError, "from 1 up"),
        ({"local_steps": 2.5, "optimizer": optimizer}, TypeError, "integer"),
        ({"optimizer": "adam"}, TypeError, "must be a torch.optim.Optimizer"),
    ]:
        with pytest.raises(error, match=text):
            thinwire.torch.compress(model, **options)
    other = torch.optim.SGD(model.module[2].parameters())
    with pytest.raises(ValueError, match="a single optimizer"):
        thinwire.torch.compress(model, optimizer=other, local_steps=4)

    sharded = fully_shard(network())
    optimizer = torch.optim.SGD(sharded.parameters())
    with pytest.raises(ValueError, match="a mesh of two dimensions"):
        thinwire.torch.compress(sharded, optimizer=optimizer, local_steps=4)


def check_state(rank, folder):
    check_resuming(rank, folder)
    run_checks(rank, check_pins, check_unequal_optimizers, check_mistakes)


def test_checkpoints_pins_and_mistakes(tmp_path):
    in_processes(2, check_state, tmp_path)


def check_hsdp(rank):
    start(network)
    shape = 2, dist.get_world_size() // 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))

    def run(codec=None, local_steps=None, kind=torch.optim.SGD, lr=0.3):
        torch.manual_seed(0)
        model = network()
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        optimizer = kind(model.parameters(), lr=lr)
        if codec:
            handle = thinwire.torch.compress(
                model, codec, optimizer=optimizer, local_steps=local_steps
            )
        train(model, optimizer, range(12))
        if codec:
            handle.sync()
            assert handle.stats()["steps"] == 12
        assert_same_on_all_ranks(digest(model))
        return flat(model)

    first, plain = flat(start(network)), run()
    torch.testing.assert_close(run("none"), plain)
    for codec, most in (("none", 0.1), ("auto", 0.1), ("lowrank:rank=16", 0.8)):
        assert 0 < (run(codec, 4) - plain).norm() < most * (plain - first).norm(), codec
    assert run("auto", 4, torch.optim.AdamW, 1e-3).isfinite().all()


@pytest.mark.parametrize("size", [2, 4])
def test_fsdp2_replicas_average_gradients_or_take_local_steps(size):
    in_processes(size, check_hsdp)
