"""``compress`` under Lightning's Trainer and Fabric.

Importing the frameworks takes seconds, so each job runs several checks.
"""

import csv
import importlib
import logging
import pickle
import signal
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import thinwire as tw
import thinwire.torch
from frameworks import (
    act_as_host,
    assert_same_on_all_ranks,
    digest,
    files_in,
    printed_lines,
    pytorch_collectives,
    values_broadcast_by_pytorch,
    weights,
)
from ranks import DEADLINE, in_processes

DATA = torch.randn(24, 64, generator=torch.Generator().manual_seed(0))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))


def make_module(seed=0, package="lightning.pytorch", manual=False, sharded=False):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.automatic_optimization = network(seed), not manual

        def configure_model(self):
            if sharded:
                fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

        def training_step(self, x):
            loss = (self.network(x) - x).square().mean()
            self.log("loss", loss)
            if not manual:
                return loss
            self.zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
            return None

        def validation_step(self, x):
            self.network(x)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(DATA, batch_size=4)

        val_dataloader = train_dataloader

        def configure_optimizers(self):
            assert_same_on_all_ranks(digest(self))  # An optimizer may keep a copy of the weights.
            return torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)

    return Module()


def make_trainer(package="lightning.pytorch", sharded=False, **options):
    pl = importlib.import_module(package)
    warnings.simplefilter("ignore")
    logging.getLogger(package).setLevel(logging.ERROR)
    size = dist.get_world_size()
    defaults = {"max_epochs": 2, "logger": False, "enable_checkpointing": "callbacks" in options}
    return pl.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=size,
        strategy=pl.strategies.ModelParallelStrategy(size, 1) if sharded else "ddp",
        plugins=[
            importlib.import_module(f"{package}.plugins.environments").TorchElasticEnvironment()
        ],
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )


def assert_trains_like_plain(rank, steps, module_options=(), fits=1, compiled=False, **options):
    results = []
    for compressed in (False, True):
        trainer = make_trainer(**options)
        # Under DDP, each rank starts from other weights, of which rank 0's count.
        module = make_module(0 if options.get("sharded") else rank, **dict(module_options))
        if compiled:
            module.network = torch.compile(module.network, backend="eager")
        handle = thinwire.torch.compress(trainer, "none") if compressed else None
        for fit in range(fits):
            trainer.fit_loop.max_epochs = 2 * (fit + 1)
            trainer.fit(module)
        results.append(weights(module))
    assert handle.stats()["steps"] == steps
    torch.testing.assert_close(*results, atol=1e-3 if "precision" in options else 1e-5, rtol=0)
    assert_same_on_all_ranks(digest(module))


def check_features(rank):
    assert_trains_like_plain(rank, 6)
    assert_trains_like_plain(rank, 6, {"manual": True})
    assert_trains_like_plain(rank, 4, accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert_trains_like_plain(rank, 6, precision="bf16-mixed")
    assert_trains_like_plain(rank, 6, compiled=True)
    assert_trains_like_plain(rank, 12, fits=2)
    assert_trains_like_plain(rank, 6, {"sharded": True}, sharded=True)
    assert_trains_like_plain(rank, 6, older := {"package": "pytorch_lightning"}, **older)


def check_start_and_reports(rank, disk):
    from lightning.pytorch.loggers import CSVLogger

    assert values_broadcast_by_pytorch(lambda: make_trainer().validate(make_module())) > 30_000
    trainer, module = make_trainer(logger=CSVLogger("logs"), log_every_n_steps=2), make_module(rank)
    handle = thinwire.torch.compress(trainer, "int8")
    assert type(pickle.loads(pickle.dumps(trainer.callbacks[0]))) is type(trainer.callbacks[0])
    assert values_broadcast_by_pytorch(lambda: trainer.validate(module)) < 1000
    assert digest(module) == digest(make_module(0))
    with printed_lines() as lines:
        assert values_broadcast_by_pytorch(lambda: trainer.fit(module)) < 1000
    assert [line.startswith("thinwire: the start and 6 steps sent") for line in lines] == [True] * (
        rank == 0
    )
    for path in [disk / "logs/lightning_logs/version_0/metrics.csv"] * (rank == 0):
        rows = [row for row in csv.DictReader(path.read_text().splitlines()) if row["loss"]]
        sent = [float(row["thinwire/sent_mb"]) for row in rows]
        assert sent == pytest.approx([0.07, 0.14, 0.21], rel=0.1)

    assert pickle.loads(pickle.dumps(handle)).stats()["steps"] == 0
    module.network[0].weight.data += rank
    handle.sync()
    assert_same_on_all_ranks(digest(module))
    with pytest.raises(RuntimeError, match="already compressed"):
        thinwire.torch.compress(trainer)
    for wrong in (module, trainer.strategy):
        with pytest.raises(TypeError, match=r"compress\(trainer\)"):
            thinwire.torch.compress(wrong)


def check_trainer(rank, folder):
    disk = act_as_host(rank, folder)
    check_features(rank)
    check_start_and_reports(rank, disk)


def test_a_trainer_trains_as_without_thinwire_starts_cheaply_and_reports(tmp_path):
    in_processes(2, check_trainer, tmp_path)


def fit(epochs, resume=None, sharded=False, local_steps=None, **checkpoint_options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    callback = ModelCheckpoint("saved", "{epoch}", **checkpoint_options)
    callback.dirpath = "saved"  # Relative, as rank 0 would otherwise name its own disk.
    trainer = make_trainer(max_epochs=epochs, callbacks=[callback], sharded=sharded)
    thinwire.torch.compress(trainer, "int4+ef", local_steps=local_steps)
    with printed_lines() as lines:
        trainer.fit(module := make_module(sharded=sharded), ckpt_path=resume)
    assert_same_on_all_ranks(result := digest(module))
    return result, any("residuals start from zero" in line for line in lines)


def check_resuming(rank, folder):
    act_as_host(rank, folder / "unbroken")
    unbroken = fit(4)
    disk = act_as_host(rank, folder / "own disks")
    fit(2)
    name = "saved/epoch=1.ckpt"
    assert files_in(disk) == [name, f"{name}.thinwire.rank{rank}.pt"]
    (disk / name).rename(disk / "saved/renamed.ckpt")
    assert fit(4, "saved/renamed.ckpt") == unbroken

    act_as_host(rank, folder / "links")
    fit(2, save_last="link")
    assert fit(4, "saved/last.ckpt", save_top_k=0) == unbroken
    with pytest.raises(tw.MismatchError, match="rank 1 has found none"):
        fit(4, None if rank else "saved/last.ckpt", save_top_k=0)

    disk = act_as_host(rank, folder / "unwritable")
    if rank == 1:
        (disk / "saved").touch()
    assert fit(4) == unbroken

    act_as_host(rank, folder, shared=True)
    fit(2, save_last="link")
    assert fit(4, "saved/last.ckpt", save_top_k=0) == unbroken

    act_as_host(rank, folder / "sharded", shared=True)
    unbroken = fit(4, sharded=True, save_top_k=-1)
    assert fit(4, name, sharded=True, save_top_k=0) == unbroken


def check_second_fit(rank):
    """Lightning makes a new optimizer for each fit, so this one has no state."""
    results = []
    for ends in ([4], [2, 4]):
        trainer, module = make_trainer(), make_module()
        module.configure_optimizers = lambda module=module: torch.optim.SGD(
            module.parameters(), 0.5
        )
        thinwire.torch.compress(trainer, "int4+ef")
        for trainer.fit_loop.max_epochs in ends:
            trainer.fit(module)
        results.append(digest(module))
    assert results[0] == results[1]


def fabric_loop(steps, save=None, load=None, sharded=False, with_handle=False, local_steps=1):
    from lightning.fabric import Fabric, loggers, strategies
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    size, rank = dist.get_world_size(), dist.get_rank()
    if sharded:
        strategy = strategies.ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), size, 1
        )
    else:
        strategy = strategies.DDPStrategy(init_sync=False)
    cluster, logger = TorchElasticEnvironment(), loggers.CSVLogger("logs")
    fabric = Fabric(
        accelerator="cpu",
        strategy=strategy,
        devices=1,
        num_nodes=size,
        plugins=cluster,
        loggers=logger,
    )
    fabric.launch()
    model = fabric.setup_module(network(0 if sharded else rank))
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.5, momentum=0.9))
    with pytest.raises(TypeError, match=r"fabric\.setup"):
        thinwire.torch.compress(fabric)
    handle = thinwire.torch.compress(model, "int4+ef", optimizer=optimizer, local_steps=local_steps)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if with_handle:
        state["ours"] = handle
    if load:
        assert fabric.load(load, state) == {}
    assert state["step"] == steps[0]
    for step in steps:
        x = DATA[3 * step + rank]
        optimizer.zero_grad()
        fabric.backward((model(x) - x).square().mean())
        optimizer.step()
        fabric.log("step", step)
        if load and not sharded:  # Only reading a checkpoint must change nothing.
            assert fabric.load(load)["step"] == steps[0]
        if save and step == 2:
            fabric.save(save, state | {"step": 3})
    handle.sync()
    assert rank or logger.experiment.metrics[-1]["thinwire/saving"] > 1
    assert_same_on_all_ranks(result := digest(model.module))
    return result


def check_fabric(rank, folder):
    for number, options in enumerate([{}, {"with_handle": True}, {"sharded": True}]):
        act_as_host(rank, folder / f"fabric{number}", shared=number > 0)
        fabric_loop(range(3), save="state.ckpt", **options)
        resumed = fabric_loop(range(3, 6), load="state.ckpt", **options)
        assert resumed == fabric_loop(range(6), **options)


def check_checkpoints(rank, folder):
    check_resuming(rank, folder)
    check_second_fit(rank)
    check_fabric(rank, folder)


def resume_on_three_ranks(rank, folder):
    act_as_host(rank, folder / "fabric1", shared=True)
    fabric_loop(range(3, 6), load="state.ckpt")
    act_as_host(rank, folder / "sharded", shared=True)
    fit(4, "saved/epoch=1.ckpt", sharded=True, save_top_k=0)
    act_as_host(rank, folder, shared=True)
    return fit(4, "saved/last.ckpt", save_top_k=0)[1]


def test_checkpoints_carry_each_ranks_state(tmp_path):
    in_processes(2, check_checkpoints, tmp_path)
    assert in_processes(3, resume_on_three_ranks, tmp_path) == [True, False, False]


def check_local_steps(rank, folder):
    def collectives_in(steps):
        trainer = make_trainer(max_steps=steps, limit_val_batches=0)
        thinwire.torch.compress(trainer, "none", local_steps=2)
        count = pytorch_collectives(lambda: trainer.fit(make_module()))
        assert_same_on_all_ranks(digest(trainer.lightning_module))
        return count

    act_as_host(rank, folder / "unbroken")
    assert collectives_in(1) == collectives_in(3)
    unbroken = fit(4, local_steps=2)
    act_as_host(rank, folder / "resumed")
    fit(2, local_steps=2)
    assert fit(4, "saved/epoch=1.ckpt", local_steps=2) == unbroken

    trainer, module = make_trainer(), make_module()
    module.on_validation_start = lambda: assert_same_on_all_ranks(digest(module))
    handle = thinwire.torch.compress(trainer, local_steps=2)
    for trainer.fit_loop.max_epochs in (2, 4):
        trainer.fit(module)
    assert (handle.stats()["steps"], handle.decision.local_steps) == (12, 2)

    from lightning.pytorch.callbacks import WeightAveraging

    trainer = make_trainer(callbacks=[WeightAveraging()], enable_checkpointing=False)
    thinwire.torch.compress(trainer, local_steps=2)
    trainer.fit(module := make_module())
    assert_same_on_all_ranks(digest(module))

    thinwire.torch.compress(trainer := make_trainer(), local_steps=2)
    with pytest.raises(ValueError, match="automatic optimization"):
        trainer.fit(make_module(manual=True))

    unbroken = fabric_loop(range(8), save="state.ckpt", local_steps=2)
    assert fabric_loop(range(3, 8), load="state.ckpt", local_steps=2) == unbroken


def check_exceptions_under_local_steps(rank):
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    trainer = make_trainer(limit_val_batches=0, enable_checkpointing=True)
    module, saved = make_module(), []
    module.on_save_checkpoint = lambda _: saved.append(digest(module))
    thinwire.torch.compress(trainer, local_steps=2)
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        trainer.fit(module)
    assert saved
    assert_same_on_all_ranks(saved)

    def stop(*_):
        if rank == 0:
            raise EOFError
        signal.raise_signal(signal.SIGTERM)

    trainer, module = make_trainer(), make_module()
    module.on_train_batch_end = stop
    thinwire.torch.compress(trainer, local_steps=4)
    with pytest.raises(SIGTERMException if rank else EOFError):
        trainer.fit(module)


def check_all_about_local_steps(rank, folder):
    check_local_steps(rank, folder)
    check_exceptions_under_local_steps(rank)


def test_local_steps_validate_save_and_end_on_shared_weights(tmp_path):
    in_processes(2, check_all_about_local_steps, tmp_path)


def test_no_framework_is_imported_until_it_is_used():
    frameworks = {"accelerate", "lightning", "peft", "pytorch_lightning", "transformers"}
    program = "import sys, thinwire.torch; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=DEADLINE)
    assert "thinwire.torch._frameworks" in output.split()
    assert frameworks.isdisjoint(output.split())
