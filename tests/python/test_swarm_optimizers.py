"""Tests that a swarm's optimizers keep the ``torch.optim.Optimizer`` contract and its results."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import thinwire as tw
from ranks import in_processes, in_threads
from swarm_models import (  # noqa: F401
    backward,
    batch,
    flat,
    frozen_heap,
    load_distributed,
    long_peer_timeouts,
    network,
    one_thread,
    own_state,
    peers_of,
    reloaded,
    save_distributed,
)
from swarms import SECRET, map_in_threads, swarm_of
from thinwire.torch import CollaborativeOptimizer, DiLoCo, OneBitAdam, TrainingAverager

pytestmark = pytest.mark.usefixtures("one_thread", "long_peer_timeouts", "frozen_heap")

# With a single peer, each wrapper trains exactly as its inner optimizer does.
WRAPPERS = {
    "diloco": lambda *given: DiLoCo(*given, sync_every=2, outer_lr=1, outer_momentum=0),
    "gradients": lambda *given: CollaborativeOptimizer(*given, target_batch_size=1, batch_size=1),
    "local_updates": lambda *given: CollaborativeOptimizer(
        *given, target_batch_size=2, batch_size=1, local_updates=True
    ),
}


class MixedModel(nn.Module):
    """A model with a complex parameter, and a parameter that never has a gradient."""

    def __init__(self):
        super().__init__()
        self.body, self.unused = network(), nn.Parameter(torch.ones(3))
        self.gain = nn.Parameter(torch.tensor([1 + 1j, 2 - 1j]))

    def forward(self, step):
        x, y = batch(step)
        return (self.body(x) * self.gain - y).abs().square().mean()


def step_with_closures(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        (loss := model(step)).backward()
        return loss

    for step in steps:  # noqa: B007
        with torch.no_grad():
            loss = optimizer.step(torch.enable_grad()(closure))
        yield loss.item()


@pytest.mark.parametrize("method", WRAPPERS)
def test_schedulers_closures_and_hooks_work_on_the_wrapper(method):
    def run(wrap):
        optimizer = wrap(torch.optim.AdamW((model := MixedModel()).parameters(), weight_decay=0.5))
        scheduler, calls, losses = OneCycleLR(optimizer, 0.05, total_steps=9), [], []
        optimizer.register_step_post_hook(lambda *_: calls.append("step"))
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"note": "kept"})
        optimizer.register_load_state_dict_pre_hook(lambda _, state: calls.append(state["note"]))
        for loss in step_with_closures(model, optimizer, range(8)):
            losses.append(loss)
            optimizer.load_state_dict(reloaded(optimizer.state_dict()))
            scheduler.step()
        assert calls == ["step", "kept"] * 8
        assert model.unused.equal(torch.ones(3))
        return losses, list(model.parameters()), optimizer.state[model.gain]["exp_avg"]

    with swarm_of(1) as [peer]:
        wrapped = run(lambda inner: WRAPPERS[method](inner, peer))
    torch.testing.assert_close(wrapped, run(lambda inner: inner), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("method", ["diloco", "local_updates"])
def test_an_inner_optimizer_may_call_the_closure_again(method):
    def run(wrap):
        optimizer = wrap(torch.optim.LBFGS((model := MixedModel()).parameters(), 0.1, max_iter=3))
        return list(step_with_closures(model, optimizer, [0] * 3))

    with swarm_of(1) as [peer]:
        losses = run(lambda inner: WRAPPERS[method](inner, peer))
        with pytest.raises(TypeError, match="local_updates=True"):
            run(lambda inner: WRAPPERS["gradients"](inner, peer))
    assert losses == pytest.approx(run(lambda inner: inner), rel=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_with_diloco_as_a_plain_loop_does():
    lightning = pytest.importorskip("lightning")

    def wrap(model, group):
        inner = torch.optim.SGD(model.parameters(), 0.1)
        return DiLoCo(inner, group, sync_every=2, overlap_steps=1)

    class Module(lightning.LightningModule):
        def training_step(self, step):
            x, y = batch(step)
            return nn.functional.mse_loss(self.model(x), y)

        def on_train_epoch_end(self):
            self.optimizers().outer_step()

        def configure_optimizers(self):
            return [optimizer := wrap(self, group)], [StepLR(optimizer, 1, 0.5)]

    with peers_of("group", 1) as [group]:
        (module := Module()).model = network()
        lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(module, range(4))
        scheduler = StepLR(optimizer := wrap(model := network(), group), 1, 0.5)
        for _ in range(2):
            train_and_finish(optimizer, model, 0, 4)
            scheduler.step()
    assert flat(module).equal(flat(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("method", ["diloco", "gradients", "one_bit_adam"])
def test_lightning_clips_under_mixed_precision_as_with_the_plain_optimizer(method, precision):
    """The third batch overflows under the scaler."""
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, step):
            x, y = batch(step)
            factor = torch.inf if (step, precision) == (2, "16-mixed") else 1 + step
            return nn.functional.mse_loss(self.model(x).float(), y) * factor

        def configure_optimizers(self):
            return self.make(self.parameters())

    def run(make):
        module = Module()
        module.model, module.make = network(), make
        scaler = torch.amp.GradScaler("cpu", 4.0) if precision == "16-mixed" else None
        plugin = lightning.pytorch.plugins.MixedPrecision(precision, "cpu", scaler)
        options = {"gradient_clip_val": 0.01, "plugins": [plugin], "barebones": True}
        lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(module, range(6))
        return flat(module)

    def plain(parameters):
        return torch.optim.Adam(parameters, 0.01, eps=0.01)

    def wrapped(parameters):
        if method == "one_bit_adam":
            return OneBitAdam(parameters, 0.01, eps=0.01, warmup_steps=9, group=peer)
        return WRAPPERS[method](plain(parameters), peer)

    with peers_of("swarm" if method == "gradients" else "group", 1) as [peer]:
        torch.testing.assert_close(run(wrapped), run(plain))


@pytest.mark.parametrize(
    ("method", "kind", "options"),
    [
        ("diloco", "group", {"codec": "eden2"}),
        ("diloco", "group", {"codec": "sign+ef", "fragments": 2, "overlap_steps": 1}),
        ("diloco", "swarm", {"codec": "int4+ef"}),
        ("gradients", "swarm", {"codec": "eden4"}),
        ("gradients", "swarm", {"codec": "int8", "reply_codec": "eden4"}),
        ("local_updates", "swarm", {"codec": "lowrank:rank=2"}),
        ("averager", "swarm", {"codec": "eden4"}),
        ("averager", "swarm", {"codec": "eden4", "reply": "difference"}),
    ],
)
def test_rows_and_columns_that_no_peer_touches_stay_unchanged(method, kind, options):
    """Row 0 is the padding, each peer uses ten rows of its own, and no input has feature 3."""
    start = torch.randn(40, 24, generator=torch.Generator().manual_seed(0))

    def make(peer):
        table = nn.Embedding.from_pretrained(start.clone(), freeze=False, padding_idx=0)
        inner = torch.optim.Adam([table.weight, nn.Parameter(start.clone())], 0.05)
        if method == "diloco":
            return DiLoCo(inner, peer, sync_every=2, **options), table
        if method == "averager":
            return TrainingAverager(inner, peer, parameters=False, gradients=True, **options), table
        sizes = {"target_batch_size": 1, "batch_size": 1, "local_updates": method != "gradients"}
        return CollaborativeOptimizer(inner, peer, **sizes, **options), table

    def train(rank, made):
        optimizer, table = made
        _, weight = parameters = optimizer.optimizer.param_groups[0]["params"]
        for _ in range(4):
            optimizer.optimizer.zero_grad()
            x = table(torch.tensor([0, *range(1 + 10 * rank, 11 + 10 * rank)]))
            (x * (torch.arange(24) != 3) @ weight.T).sin().sum().backward()
            optimizer.step()
            if method == "averager":
                optimizer.optimizer.step()
        return [p.detach() != start for p in parameters]

    with peers_of(kind, 2) as peers:
        for table, weight in map_in_threads(train, range(2), map_in_threads(make, peers)):
            assert table.any(1).tolist() == [1 <= row <= 20 for row in range(40)]
            assert weight.any(0).tolist() == [column != 3 for column in range(24)]


def test_error_feedback_still_delivers_a_row_that_was_touched_once():
    def body(group):
        table = nn.Parameter(torch.zeros(8, 8))
        options = {"outer_lr": 1, "outer_momentum": 0, "codec": "topk:fraction=0.02+ef"}
        optimizer = DiLoCo(torch.optim.SGD([table], 1), group, sync_every=1, **options)
        for step in range(20):
            table.grad = torch.zeros(8, 8)
            table.grad[group.rank] = torch.arange(1.0, 9) * (step == 0)
            optimizer.step()
        return table.detach()

    exact = torch.zeros(8, 8)
    exact[:2] = -torch.arange(1.0, 9) / 2
    torch.testing.assert_close(in_threads(2, body), [exact] * 2)


@pytest.mark.parametrize(("method", "kind"), [("diloco", "group"), ("gradients", "swarm")])
def test_parameters_of_any_shape_and_layout(method, kind):
    def make(peer, scale):
        values = [torch.ones(()), torch.ones(0, 3), torch.ones(4, 3, 2, 2).transpose(1, 3)]
        parameters = [nn.Parameter(scale * x) for x in values]
        return WRAPPERS[method](torch.optim.SGD(parameters, 0.25), peer)

    def train(optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            sum(p.square().sum() for p in optimizer.param_groups[0]["params"]).backward()
            optimizer.step()
        return torch.cat([p.flatten() for p in optimizer.param_groups[0]["params"]]).tolist()

    with peers_of(kind, 2) as peers:
        optimizers = [*(map_in_threads if kind == "group" else map)(make, peers, [4, 8])]
        assert map_in_threads(train, optimizers) == [[1] * 49] * 2


def test_adding_a_param_group_or_copying_a_wrapper_is_refused():
    with swarm_of(1) as [peer]:
        optimizer = WRAPPERS["diloco"](torch.optim.SGD(network().parameters()), peer)
        with pytest.raises(ValueError, match="wrap it again"):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        with pytest.raises(TypeError, match="state_dict"):
            copy.deepcopy(optimizer)


def test_peers_whose_schedulers_differ_step_at_the_mean_rate():
    def step(index, optimizer, model):
        scheduler = StepLR(optimizer, 1, [1, 0.5][index])
        for number in range(2):
            backward(model, batch(10 * index + number))
            assert optimizer.step()
            scheduler.step()
        return optimizer.param_groups[0]["lr"]

    with swarm_of(2) as peers:
        models = [network(), network()]
        optimizers = [
            WRAPPERS["gradients"](torch.optim.SGD(model.parameters(), 0.4), peer)
            for model, peer in zip(models, peers, strict=True)
        ]
        assert map_in_threads(step, range(2), optimizers, models) == [0.4, 0.1]
    reference = network()
    for number, rate in enumerate([0.4, 0.3]):
        backward(reference, [*map(torch.cat, zip(batch(number), batch(10 + number), strict=True))])
        torch.optim.SGD(reference.parameters(), rate).step()
    assert flat(models[0]).equal(flat(models[1]))
    torch.testing.assert_close(flat(models[0]), flat(reference))


@pytest.mark.parametrize("averager", [False, True])
def test_a_parameter_is_stepped_if_any_peer_has_a_gradient_for_it(averager):
    """Three parameters get a gradient never, on one peer in one step, and always."""

    def make():
        parameters = [nn.Parameter(torch.ones(300)) for _ in range(3)]
        return torch.optim.AdamW(parameters, 0.1, weight_decay=0.5)

    def run(inner, step, peers):
        _, rarely, always = parameters = inner.param_groups[0]["params"]
        for number in range(4):
            inner.zero_grad()
            loss = sum(always.square().sum() * (1 + peer) for peer in peers)
            ((loss + rarely.sum() if number == 1 and 1 in peers else loss) / len(peers)).backward()
            step()
        return parameters

    def stepper(inner, peer):
        if not averager:
            return WRAPPERS["gradients"](inner, peer).step
        it = TrainingAverager(inner, peer, parameters=False, gradients=True)
        return lambda: (it.step(), inner.step())

    with swarm_of(2) as peers:
        inner = [make(), make()]
        results = map_in_threads(run, inner, [*map(stepper, inner, peers)], [[0], [1]])
    torch.testing.assert_close(results, [run(plain := make(), plain.step, [0, 1])] * 2)


def plain_diloco(counts, every):
    """Returns the weights that DiLoCo should reach, computed in plain PyTorch.

    A rank that has run out of steps contributes no change, as under DDP's ``join``.
    """
    models, common = [network() for _ in counts], nn.Parameter(flat(network()))
    outer = torch.optim.SGD([common], 0.7, momentum=0.6, nesterov=True)
    for first in range(0, max(counts), every):
        for rank, model in enumerate(models):
            nn.utils.vector_to_parameters(common.detach().clone(), model.parameters())
            for step in range(first, min(first + every, counts[rank])):
                backward(model, batch(100 * rank + step))
                torch.optim.SGD(model.parameters(), 0.1).step()
        common.grad = common.detach() - sum(map(flat, models)) / len(counts)
        outer.step()
    return common.detach()


def train_and_finish(optimizer, model, rank, count):
    for step in range(count):
        backward(model, batch(100 * rank + step))
        optimizer.step()
    optimizer.outer_step()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("group", {}),
        ("group", {"fragments": 2, "overlap_steps": 1, "codec": "int4+ef"}),
        ("swarm", {"fragments": 2, "overlap_steps": 1}),
    ],
)
@pytest.mark.parametrize("counts", [(9, 8, 8), (0, 14, 3)])
def test_peers_with_uneven_step_counts_finish_together(kind, options, counts):
    def make(model, peer):
        return DiLoCo(torch.optim.SGD(model.parameters(), 0.1), peer, sync_every=4, **options)

    with peers_of(kind, 3) as peers:
        models = [network() for _ in peers]
        map_in_threads(
            train_and_finish, map_in_threads(make, models, peers), models, range(3), counts
        )
    assert all(flat(model).equal(flat(models[0])) for model in models)
    assert backward(models[0], batch(0, 200)) < 0.8 * backward(network(), batch(0, 200))
    if not options:
        torch.testing.assert_close(flat(models[0]), plain_diloco(counts, 4))


@pytest.mark.parametrize("counts", [(9, 8, 8), (0, 14, 3)])
@pytest.mark.parametrize("options", [{}, {"fragments": 2, "overlap_steps": 1}])
def test_two_optimizers_on_one_group_finish_after_uneven_step_counts(counts, options):
    def body(group):
        models = [network(), network()]
        both = [
            DiLoCo(torch.optim.SGD(it.parameters(), 0.1), group, sync_every=4, **options)
            for it in models
        ]
        for step in range(counts[group.rank]):
            for model, optimizer in zip(models, both, strict=True):
                backward(model, batch(100 * group.rank + step))
                optimizer.step()
        for optimizer in both:
            optimizer.outer_step()
        return [*map(flat, models)]

    results = [weights for pair in in_threads(3, body) for weights in pair]
    assert all(weights.equal(results[0]) for weights in results)
    if not options:
        torch.testing.assert_close(results[0], plain_diloco(counts, 4))


def test_ranks_that_call_two_optimizers_in_another_order_get_an_error():
    def body(group):
        both = [DiLoCo(torch.optim.SGD(network(it).parameters()), group) for it in range(2)]
        with pytest.raises(tw.MismatchError, match="same order"):
            both[group.rank].outer_step()

    in_threads(2, body)


def train_under_fsdp(rank, folder):
    """Trains on two sites of two shards each. The last bias has one value in each shard."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh, site = init_device_mesh("cpu", (2, 2), mesh_dim_names=("sites", "shards")), rank // 2
    world = tw.init()
    founder = tw.Swarm("test", SECRET) if rank == 0 else None
    dist.broadcast_object_list(address := [founder and founder.address])
    swarm = founder or tw.Swarm("test", SECRET, address)

    def make(peers, seed):
        model = fully_shard(network(seed), mesh=mesh["shards"])
        return DiLoCo(torch.optim.SGD(model.parameters(), 0.1), peers, sync_every=4), model

    def whole(model):
        return torch.cat([p.detach().full_tensor().flatten() for p in model.parameters()]).tolist()

    results = []
    for peers, seed in [(world, site), (world.split(rank % 2), site), (swarm, 0)]:
        optimizer, model = make(peers, seed)
        dist.barrier()
        train_and_finish(optimizer, model, site, 4 if peers is swarm else 6 - site)
        results.append(whole(model))

    optimizer, model = make(world, 5)
    model.load_state_dict(fully_shard(network(), mesh=mesh["shards"]).state_dict())
    optimizer.load_state_dict(reloaded(optimizer.state_dict()))
    train_and_finish(optimizer, model, site, 6 - site)
    with pytest.raises(ValueError, match="each rank's own"):
        optimizer.load_state_dict(own_state(optimizer) | {"shard": f"{1 - rank % 2} of 2"})
    for unsupported in (WRAPPERS["gradients"], TrainingAverager):
        with pytest.raises(TypeError, match="use DiLoCo"):
            unsupported(optimizer.optimizer, swarm)
    with pytest.raises(TypeError, match="use DiLoCo"):
        OneBitAdam(model.parameters(), warmup_steps=1, group=world)
    results.append(whole(model))

    ends = []
    for resumed in (False, True):  # The sites have different moments under the same keys.
        model = fully_shard(network(resumed), mesh=mesh["shards"])
        optimizer = DiLoCo(torch.optim.AdamW(model.parameters(), 0.1), world, sync_every=2)
        if not resumed:
            train_and_finish(optimizer, model, site, 3)
        (load_distributed if resumed else save_distributed)(model, optimizer, folder)
        train_and_finish(optimizer, model, site, 3)
        ends.append(whole(model))
    assert ends[0] == ends[1]
    dist.barrier()
    return results


def test_diloco_averages_each_fsdp_shard_with_the_same_shard_of_other_sites(tmp_path):
    exact = torch.stack([plain_diloco(counts, 4) for counts in [(6, 5), (6, 5), (4, 4), (6, 5)]])
    for results in in_processes(4, train_under_fsdp, tmp_path):
        torch.testing.assert_close(torch.tensor(results), exact)
