"""``compress`` alongside the rest of a DDP script: frameworks, timeouts and other models."""

import copy
import gc
import inspect
import io
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
import thinwire.torch
from ddp_models import Network, batch, fingerprint, gradients, mean_gradients, plain_loss, start
from ranks import DEADLINE, in_processes, squared_error
from thinwire.torch._ddp.steps import Step


def assert_mean_gradients(model, twin, steps, loss_of=plain_loss):
    for step in steps:
        model.zero_grad()
        loss_of(model, step, dist.get_rank()).backward()
        expected = mean_gradients(twin, lambda m, rank, step=step: loss_of(m, step, rank))
        torch.testing.assert_close(gradients(model.module), expected)


def check_lightning(rank, automatic):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Module(lightning.LightningModule):
        def __init__(self, network, automatic):
            super().__init__()
            self.network, self.automatic_optimization = network, automatic

        def on_train_start(self):
            self.handle = thinwire.torch.compress(self.trainer.strategy.model, "none")

        def training_step(self, step):
            loss = plain_loss(self.network, step, rank)
            if self.automatic_optimization:
                return loss
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            return None

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    for mode in automatic:
        twin = copy.deepcopy(network := start().module)
        module, cluster = Module(network, mode), {"devices": 1, "num_nodes": 2, "strategy": "ddp"}
        with mock.patch.dict("os.environ", LOCAL_RANK="0", GROUP_RANK=str(rank)):
            plugins = [TorchElasticEnvironment()]
            lightning.Trainer(
                accelerator="cpu", max_epochs=1, plugins=plugins, barebones=True, **cluster
            ).fit(module, range(5))
        for step in range(5):
            mean_gradients(twin, lambda m, r, step=step: plain_loss(m, step, r))
            torch.optim.SGD(twin.parameters(), 0.1).step()
        torch.testing.assert_close(network.state_dict(), twin.state_dict())
        assert module.handle.stats()["steps"] == 5


def test_lightning_with_automatic_and_manual_optimization():
    in_processes(2, check_lightning, [True, False])


def shortcut_of_fourth_step(model):
    twin, deliver = copy.deepcopy(model.module), Step.deliver
    thinwire.torch.compress(model, "none")
    with mock.patch.object(Step, "deliver", autospec=True, side_effect=deliver) as spy:
        assert_mean_gradients(model, twin, range(4))
    return spy.call_args.args[0].shortcut.name


def check_shortcuts(rank):
    assert shortcut_of_fourth_step(start()) == "DIRECT"

    for setting, expected in [(False, "DIRECT"), (True, "NONE")]:
        option = property(lambda _, setting=setting: setting, lambda *_: None)
        with mock.patch.object(DistributedDataParallel, "new_option", option, create=True):
            assert shortcut_of_fourth_step(start()) == expected

    class Subclass(DistributedDataParallel):
        def _post_forward(self, output):
            assert self.require_backward_grad_sync
            return super()._post_forward(output)

    assert shortcut_of_fourth_step(Subclass(Network())) == "NONE"

    # A copy is plain DDP, so it can be compressed too.
    shortcut_of_fourth_step(original := start())
    torch.save(original, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for duplicate in (copy.deepcopy(original), loaded):
        assert shortcut_of_fourth_step(duplicate) == "DIRECT"

    on_two_devices = start()
    on_two_devices.is_multi_device_module = True
    assert shortcut_of_fourth_step(on_two_devices) == "NONE"

    # A module that is wrapped again keeps no reference to its first wrapper.
    first = start()
    shortcut_of_fourth_step(first)
    module, gone, second = first.module, weakref.ref(first), start(lambda: first.module)
    first = None
    gc.collect()
    assert gone() is None
    assert second.module is module
    assert shortcut_of_fourth_step(second) == "DIRECT"


def test_only_known_ddp_configurations_get_a_shortcut():
    in_processes(2, check_shortcuts)


def check_python_reducer(rank):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model = start(lambda: nn.Sequential(nn.Linear(400, 50), nn.Linear(50, 40)))
    twin, handle = copy.deepcopy(model.module), thinwire.torch.compress(model, "none")

    def loss_of(model, step, rank):
        return model(batch(step, rank)).square().mean()

    assert_mean_gradients(model, twin, range(4), loss_of)
    assert handle.stats()["steps"] == 4

    model.zero_grad()
    loss = loss_of(model, 4, rank)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    expected = mean_gradients(twin, lambda m, r: loss_of(m, 4, r))
    torch.testing.assert_close(gradients(model.module), expected)


def test_ddps_python_reducer_with_and_without_compiled_autograd():
    in_processes(2, check_python_reducer)


def join_with_skippable_buckets(rank):
    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = start(bucket_cap_mb=0.1, **options)
    handle = thinwire.torch.compress(model)
    with model.join():
        for step in range(3 * rank):
            plain_loss(model, step, rank).backward()
    return handle.stats()["steps"]


@pytest.mark.skipif(
    "skip_all_reduce_unused_params" not in inspect.signature(DistributedDataParallel).parameters,
    reason="this PyTorch never skips a bucket",
)
def test_a_rank_without_data_takes_all_buckets_as_one_step():
    assert in_processes(2, join_with_skippable_buckets) == [3, 3]


def join_two_models(rank):
    """Only the first model of a Join learns how many ranks are left."""
    results = []
    for compressed in (False, True):
        models = [start(), start()]
        for model in models * compressed:
            thinwire.torch.compress(model, "none")
        with Join(models, divide_by_initial_world_size=False):
            for step in range(2 + 2 * rank):
                for model in models:
                    model.zero_grad()
                    plain_loss(model, step, rank).backward()
        results.append([gradients(model.module) for model in models])
    torch.testing.assert_close(*results)


def test_a_join_of_two_models_divides_as_plain_ddp_does():
    in_processes(2, join_two_models)


def unfreeze_a_parameter(rank):
    model, asked = start(find_unused_parameters=True), {}
    twin = copy.deepcopy(model.module)
    model.module.branch.requires_grad_(False)
    policy = tw.policy.observe("int8", lambda info, _: asked.update({info.key: info}))
    thinwire.torch.compress(model, policy)
    model.module.branch.requires_grad_(True)
    plain_loss(model, 0, rank).backward()
    expected = mean_gradients(twin, lambda m, r: plain_loss(m, 0, r))["branch.weight"]
    assert 1e-7 < squared_error(model.module.branch.weight.grad, expected) < 2e-4
    assert asked["branch.weight"].shape == (400, 400)


def test_a_parameter_that_is_unfrozen_later_gets_its_codec_from_the_policy():
    in_processes(2, unfreeze_a_parameter)


def change_memory_layout(rank):
    def loss_of(model, step, rank):
        return model(batch(step, rank, (2, 4, 6, 6))).square().mean()

    def make():  # The last layer is large enough to be sent before the bucket is full.
        return nn.Sequential(nn.Conv2d(4, 128, 3), nn.Conv2d(128, 128, 3))

    for options, when in [({}, 3), ({"find_unused_parameters": True}, 0)]:
        model = start(make, gradient_as_bucket_view=True, **options)
        twin = copy.deepcopy(model.module)
        thinwire.torch.compress(model, "none")
        assert_mean_gradients(model, twin, range(when), loss_of)
        model.zero_grad()  # Converting a view of a bucket would break plain DDP too.
        model.to(memory_format=torch.channels_last)
        assert_mean_gradients(model, twin, range(when, 6), loss_of)


def test_a_layout_that_changes_after_ddp_has_built_its_buckets():
    in_processes(2, change_memory_layout)


def train_two_models_on_one_group(rank):
    """Trains two models with equal names and shapes, which the ranks reduce in different orders."""
    start()
    models = [start(process_group=dist.new_group()) for _ in range(2)]
    models[1].module.tiny.weight.detach().mul_(2)
    twins, group = [copy.deepcopy(model.module) for model in models], tw.init(timeout=DEADLINE / 4)
    handles = [thinwire.torch.compress(model, "auto:error=0", group) for model in models]
    for step in range(5):
        for model in models:
            model.zero_grad()
        # Backward takes the later model first. In step 1, DDP's own forward waits for all ranks.
        order = models[::-1] if rank == 1 and step != 1 else models
        losses = [plain_loss(model, step, rank) for model in order]
        sum(losses).backward()
        for model, twin in zip(models, twins, strict=True):
            expected = mean_gradients(twin, lambda m, r, step=step: plain_loss(m, step, r))
            torch.testing.assert_close(gradients(model.module), expected)
    assert [handle.stats()["steps"] for handle in handles] == [5, 5]
    assert int(group.all_reduce(torch.tensor(rank + 1))) == 3
    return fingerprint(gradients(models[1].module))


def test_two_models_on_one_group():
    first, second = in_processes(2, train_two_models_on_one_group)
    assert first == second


def read_timeouts(rank, backend):
    dist.init_process_group(backend, timeout=timedelta(seconds=77))
    models = start(), start(process_group=dist.new_group(timeout=timedelta(seconds=99)))
    return [thinwire.torch.compress(model).group._core.options.timeout for model in models]


@pytest.mark.parametrize("backend", ["gloo", "thinwire"])
def test_the_timeout_is_that_of_the_process_group(backend):
    assert in_processes(1, read_timeouts, backend) == [[77, 99]]
