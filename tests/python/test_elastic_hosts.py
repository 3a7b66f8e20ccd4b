"""``compress`` in a swarm, with real processes: hosts of several ranks, trainers, and faults."""

import copy
import math
import multiprocessing
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
import thinwire.torch
from elastic_hosts import Host, network
from frameworks import digest
from ranks import DEADLINE, Job, free_port, job_variables, send_to_test
from swarms import PORT, SECRET, Internet, enter


def start_host(job, name, ranks, body, *arguments):
    """Starts a job of its own, as a launcher on one machine would."""
    port = free_port()
    for rank in range(ranks):
        local = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}
        variables = job_variables(rank, ranks, port) | local
        job.start((name, rank), body, *arguments, **variables)
    return [(name, rank) for rank in range(ranks)]


def open_swarm(ports, index):
    """Every rank of a host runs this, with the same port."""
    addresses = [f"127.0.0.1:{port}" for port in ports]
    if os.environ["WORLD_SIZE"] == "1":  # Otherwise the frameworks would make a group of one.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    return tw.Swarm("test", SECRET, addresses, addresses[index])


def wait_for_hosts(handle, count):
    """Takes no step until the run has ``count`` hosts."""
    deadline, host = time.monotonic() + DEADLINE, handle._join()
    while count > 1 and host.is_first and not (host.hosts == count and host._peer.run.plan):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def train_wrapped(rank, ports, index, wrapper):
    if wrapper != "plain":
        dist.init_process_group("gloo")
    time.sleep(0.5 * (rank == 0))  # So another rank gets the port first.
    swarm, model = open_swarm(ports, index), network(index, norm=True)
    model[0].bias.requires_grad_(False)
    if wrapper == "fsdp":
        fully_shard(model[3])
        fully_shard(model)
    wrapped = DistributedDataParallel(model) if wrapper == "ddp" else model
    host = Host(swarm, wrapped, 10 * index + rank, codec="lowrank:rank=8", local_steps=4)
    wait_for_hosts(host.handle, 3)
    before = host.loss(256).item()
    while host.handle.step < 150:
        host.step(0.01)
    host.handle.sync()
    return digest(model), host.loss(256).item() / before, host.handle.decision.local_steps


def test_a_plain_module_ddp_and_fsdp_train_together():
    ports = [free_port() for _ in range(3)]
    with Job(1) as job:
        names = []
        for index, (wrapper, ranks) in enumerate({"plain": 1, "ddp": 2, "fsdp": 3}.items()):
            names += start_host(job, wrapper, ranks, train_wrapped, ports, index, wrapper)
        digests, losses, local_steps = zip(*map(job.result, names), strict=True)
    assert len(set(digests)) == 1
    assert max(losses) < 0.2
    assert set(local_steps) == {4}


def run_transformers(rank, ports, index, folder, options, hosts=2, dies_at=None):
    import transformers

    from test_transformers import gpt2

    seen, rates = [], {}
    multiprocessing.set_start_method("fork", force=True)  # For a data loader's workers.

    def collate(rows):
        seen.extend(rows)
        tokens = (torch.tensor(rows)[:, None] + torch.arange(8)) % 128
        return {"input_ids": tokens, "labels": tokens}

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, args, state, *_, **__):
            wait_for_hosts(handle, hosts)
            rates["began"] = state.global_step

        def on_step_end(self, args, state, *_, optimizer, **__):
            rates[state.global_step] = optimizer.param_groups[0]["lr"]
            if dies_at and state.global_step >= dies_at:
                send_to_test()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)

    swarm = open_swarm(ports, index)
    arguments = transformers.TrainingArguments(
        str(folder / str(index)),
        **{"per_device_train_batch_size": 4, "learning_rate": 3e-3, "logging_steps": 10},
        **{"use_cpu": True, "disable_tqdm": True, "report_to": "none", "save_steps": 25},
        **{"remove_unused_columns": False} | options,
    )
    trainer = transformers.Trainer(gpt2(), arguments, collate, range(1600), callbacks=[Watch()])
    handle = thinwire.torch.compress(trainer, group=swarm)
    trainer.train()
    losses = [it["loss"] for it in trainer.state.log_history if "loss" in it]
    return digest(trainer.model), seen, rates, losses, handle.stats()["steps"]


@pytest.mark.timeout(300)
def test_trainers_share_an_epoch_and_its_schedule(tmp_path):
    ports, options = [free_port() for _ in range(2)], {"num_train_epochs": 1}
    with Job(1) as job:
        names = start_host(job, 0, 1, run_transformers, ports, 0, tmp_path, options)
        names += start_host(job, 1, 2, run_transformers, ports, 1, tmp_path, options)
        digests, seen, rates, losses, _ = zip(*map(job.result, names), strict=True)
    assert len(set(digests)) == 1
    rows = [row for own in seen for row in own]
    assert 1600 <= len(rows) < 3200  # Each would take 1600 alone.
    assert len(set(rows)) > 1200  # Independent shuffles would cover about 1100.
    for own, total in zip(rates, (400, 200, 200), strict=True):
        del own["began"]
        assert own == pytest.approx({step: 3e-3 * (1 - step / total) for step in own})
        assert max(own) == total
    assert all(3.5 < own[0] < 5.5 and 0 < own[-1] < own[0] - 1 for own in losses), losses


@pytest.mark.timeout(300)
def test_trainers_resume_from_the_newest_checkpoint_of_any_host(tmp_path):
    ports, options = [free_port() for _ in range(2)], {"max_steps": 120}
    with Job(1) as job:
        for index, step in enumerate((30, 90)):
            start_host(job, index, 1, run_transformers, ports, index, tmp_path, options, 2, step)
        for index in range(2):
            job.receive((index, 0))
    (tmp_path / "1" / "checkpoint-100").mkdir()  # As if it had been killed while saving.
    with Job(1) as job:
        for index in range(2):
            start_host(job, index, 1, run_transformers, ports, index, tmp_path, options)
        results = [job.result((index, 0)) for index in range(2)]
    digests, _, rates, _, steps = zip(*results, strict=True)
    assert len(set(digests)) == 1
    assert rates[1]["began"] >= 75
    assert all(0 < count <= 50 for count in steps), steps
    assert all(own[120] == 0 for own in rates)


@pytest.mark.timeout(300)
def test_a_trainer_resumes_with_accumulation_workers_and_only_the_model_saved(tmp_path):
    options = {"max_steps": 60, "gradient_accumulation_steps": 2, "save_only_model": True}
    arguments = run_transformers, [free_port()], 0, tmp_path
    with Job(1) as job:
        start_host(job, "killed", 1, *arguments, options | {"dataloader_num_workers": 1}, 1, 30)
        job.receive(("killed", 0))
    with Job(1) as job:
        start_host(job, "resumed", 1, *arguments, options, 1)
        _, seen, rates, _, steps = job.result(("resumed", 0))
    assert (rates.pop("began"), steps) == (25, 35)
    assert len(set(seen)) >= 35 * 8 - 8
    assert rates == pytest.approx({step: 3e-3 * (1 - step / 60) for step in range(26, 61)})


def run_the_example(rank, address, folder):
    from stores import run_example
    from test_transformers import save_tiny_model

    os.chdir(folder)
    save_tiny_model(folder)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    os.environ["THINWIRE_SECRET"] = SECRET
    options = "--steps", 60, "--lora", "--listen", address, "--peers", address
    return run_example(rank, "two_machines.py", "model", "text.txt", *options)


@pytest.mark.timeout(300)
def test_the_example_fine_tunes(tmp_path):
    with Job(1) as job:
        [name] = start_host(job, 0, 1, run_the_example, f"127.0.0.1:{free_port()}", tmp_path)
        assert float(job.result(name).split()[-1]) < math.log(128) - 0.1
    assert (tmp_path / "fine-tune/checkpoint-60/thinwire.swarm.pt").exists()


def run_lightning(rank, ports, index, folder, resumes=False):
    import lightning.pytorch as lightning

    from elastic_hosts import TRUTH

    rows, seen = torch.randn(1600, 32, generator=torch.Generator().manual_seed(0)), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network(index)

        def on_train_start(self):
            if not resumes:
                wait_for_hosts(handle, 2)
            copy.deepcopy(self)  # As a callback for a moving average would.

        def training_step(self, numbers):
            seen.extend(numbers.tolist())
            time.sleep(0.02)
            return (self.network(rows[numbers]) - rows[numbers] @ TRUTH).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.004)
            total = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.25, total)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    swarm, module = open_swarm(ports, index), Module()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2 if resumes else 1,
        min_epochs=1,
        enable_checkpointing=False,
        **quiet,
    )
    handle, path = thinwire.torch.compress(trainer, group=swarm), folder / f"{index}.ckpt"
    loader = torch.utils.data.DataLoader(range(1600), 4, shuffle=True)
    trainer.fit(module, loader, ckpt_path=path if resumes else None)
    trainer.save_checkpoint(path)
    loss = (module.network(rows) - rows @ TRUTH).square().mean().item()
    return digest(module), seen, trainer.optimizers[0].param_groups[0]["lr"], loss


@pytest.mark.timeout(300)
def test_lightning_hosts_share_an_epoch_and_its_schedule(tmp_path):
    ports = [free_port() for _ in range(2)]
    with Job(1) as job:
        for index in range(2):
            start_host(job, index, 1, run_lightning, ports, index, tmp_path)
        digests, seen, rates, losses = zip(*(job.result((i, 0)) for i in range(2)), strict=True)
        start_host(job, "resumed", 1, run_lightning, ports, 0, tmp_path, True)
        _, seen_later, _, later_loss = job.result(("resumed", 0))
    assert len(set(digests)) == 1
    assert 1600 <= len(seen[0] + seen[1]) < 3200
    assert len(set(seen[0] + seen[1])) > 1300
    assert rates == pytest.approx([0.001, 0.001])
    assert later_loss < losses[0] < 2
    assert 800 < len(seen_later) <= 1600


def train_until_told(rank, place, entries, stop_file):
    """Reports (hosts in the last round, own steps, rounds) after each step."""
    enter(place)
    with tw.Swarm("test", SECRET, entries, f"0.0.0.0:{PORT}") as swarm:
        host = Host(swarm, network(rank), rank)
        while not stop_file.exists():
            host.step(0.02)
            if (steps := host.handle.stats()["steps"]) % 5 == 0:
                send_to_test((host.handle._host.hosts, steps, host.rounds))
        host.handle.sync()
        return host.digest(), host.loss(256).item()


def wait_for_rounds(job, name, hosts):
    """Waits until the host has had some rounds among so many ``hosts``."""
    job.receive_pending(name)
    deadline, first = time.monotonic() + DEADLINE, None
    while True:
        count, _, rounds = job.receive(name)
        first = (rounds if first is None else first) if count == hosts else None
        if first is not None and rounds >= first + 8:
            return
        assert time.monotonic() < deadline


def final_results(job, *names):
    """Returns the digests and the losses with which ``train_until_told`` ends."""
    results = []
    for name in names:
        while len(result := job.receive(name)) == 3:
            pass
        results.append(result)
    return zip(*results, strict=True)


@pytest.mark.timeout(400)
def test_a_run_outlives_a_death_a_freeze_and_an_outage_with_a_host_behind_nat(tmp_path):
    with Internet(4, 10**7) as internet, Job(4) as job:
        places = [*map(internet.place, range(3)), internet.behind_nat(3)]
        arguments = [internet.entry(0), internet.entry(1)], tmp_path / "stop"
        for rank, place in enumerate(places):
            job.start(rank, train_until_told, place, *arguments)
        wait_for_rounds(job, 3, 4)

        os.kill(job.pid(0), signal.SIGKILL)
        wait_for_rounds(job, 3, 3)
        job.start("again", train_until_told, places[0], *arguments, RANK="7")
        wait_for_rounds(job, "again", 4)

        os.kill(job.pid(1), signal.SIGSTOP)
        wait_for_rounds(job, 3, 3)
        os.kill(job.pid(1), signal.SIGCONT)
        wait_for_rounds(job, 2, 4)

        internet.cut_off([3])
        wait_for_rounds(job, 2, 3)
        internet.cut_off([])
        wait_for_rounds(job, 2, 4)

        (tmp_path / "stop").touch()
        digests, losses = final_results(job, "again", 1, 2, 3)
    assert len(set(digests)) == 1
    assert max(losses) < 1


@pytest.mark.timeout(300)
def test_a_host_that_drops_out_briefly_at_the_end_gets_the_final_weights(tmp_path):
    with Internet(3, 10**7) as internet, Job(3) as job:
        arguments = [internet.entry(0), internet.entry(1)], tmp_path / "stop"
        for rank in range(3):
            job.start(rank, train_until_told, internet.place(rank), *arguments)
        wait_for_rounds(job, 0, 3)

        os.kill(job.pid(2), signal.SIGSTOP)
        job.receive_pending(0)
        while job.receive(0)[0] == 3:
            pass
        (tmp_path / "stop").touch()
        time.sleep(1)  # The other two could finish and leave in this time.
        os.kill(job.pid(2), signal.SIGCONT)
        digests, _ = final_results(job, 0, 1, 2)
    assert len(set(digests)) == 1
