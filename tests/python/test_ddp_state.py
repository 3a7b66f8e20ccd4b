"""The state of ``compress`` on DDP: residuals, overflows, checkpoints and failed steps."""

import copy
import io
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import thinwire as tw
import thinwire.torch
from ddp_models import (
    Network,
    batch,
    fingerprint,
    gradients,
    mean_gradients,
    plain_loss,
    run_cases_in_one_job,
    start,
)
from ranks import Job, eventually, in_processes, squared_error


def residuals(handle):
    streams = handle.state_dict()["streams"]
    return {name: raw[48:].view(torch.float32) for name, raw in streams.items() if len(raw) > 48}


def check_residual_conservation(rank):
    """Checks that the residual equals what compression lost, while the loss scale changes."""
    model = start(bucket_cap_mb=0.1)
    twin = copy.deepcopy(model.module)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    handle = thinwire.torch.compress(model, "int4+ef", scaler=scaler)
    lost = 0
    for step, scale in enumerate([4.0, 64.0, 64.0, 2.0, 512.0]):
        model.zero_grad()
        scaler.scale(torch.ones(()))
        scaler.update(scale)
        scaler.scale(plain_loss(model, step, rank)).backward()
        expected = mean_gradients(twin, lambda m, r, s=step: plain_loss(m, s, r))
        lost += expected["first.weight"] - model.module.first.weight.grad / scale
    residual = handle.group.all_reduce(residuals(handle)["first.weight"] / scale, "mean")
    assert squared_error(residual, lost.flatten()) < 1e-8


def test_residuals_follow_their_parameter_and_the_loss_scale():
    in_processes(2, check_residual_conservation)


def train_with_one_overflow(rank, codec):
    model = start(bucket_cap_mb=0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    handle = thinwire.torch.compress(model, codec, scaler=scaler)
    skipped = []
    for step in range(8):

        def inject_overflow(gradient, step=step):
            if (step, rank) == (5, 1):
                gradient[3, 3] = torch.inf

        hook = model.module.first.weight.register_hook(inject_overflow)
        weights, residual = model.module.second.weight.clone(), fingerprint(residuals(handle))
        optimizer.zero_grad()
        scaler.scale(plain_loss(model, step, rank)).backward()
        scaler.step(optimizer)
        scaler.update()
        hook.remove()
        assert all(values.isfinite().all() for values in residuals(handle).values())
        if weights.equal(model.module.second.weight):
            skipped.append(step)
            assert fingerprint(residuals(handle)) == residual
    return skipped, scaler.get_scale()


STATEFUL = ["int4+ef", "eden2+ef", "int8+ef:beta=0.5", "sign+ef", "topk+ef", "threshold1"]
STATEFUL += ["threshold2:threshold=0.001"]  # The default would send nothing of such gradients.


@pytest.mark.parametrize(("size", "codecs"), [(2, ["eden2", *STATEFUL]), (3, ["fp16+ef"])])
def test_an_overflow_on_one_rank_skips_one_step_on_all(size, codecs):
    for results in run_cases_in_one_job(
        size, train_with_one_overflow, [(codec,) for codec in codecs]
    ):
        assert dict(zip(codecs, results, strict=True)) == dict.fromkeys(codecs, ([5], 512))


def train_and_save(rank, codec, steps, checkpoints):
    model = start()
    optimizer = torch.optim.AdamW(model.parameters())
    parts = [model, optimizer, thinwire.torch.compress(model, codec)]
    if checkpoints:
        states = torch.load(io.BytesIO(checkpoints[rank]), weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    for step in steps:
        optimizer.zero_grad()
        plain_loss(model, step, rank).backward()
        optimizer.step()
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    return file.getvalue(), fingerprint(model.state_dict())


@pytest.mark.parametrize(("size", "codec"), [(2, "eden2"), (3, "eden2+ef")])
def test_resuming_in_new_processes_changes_no_bit(size, codec):
    cases = [(codec, range(20), None), (codec, range(10), None)]
    uninterrupted, halfway = zip(*run_cases_in_one_job(size, train_and_save, cases), strict=True)
    saved = [file for file, _ in halfway]
    if "+ef" not in codec:
        saved = [saved[0]] * size  # The usual script saves on rank 0 alone.
    resumed = in_processes(size, train_and_save, codec, range(10, 20), saved)
    assert all(weights == uninterrupted[0][1] for _, weights in [*resumed, *uninterrupted])


def lose_rank_one(rank, signum):
    model = start()
    handle = thinwire.torch.compress(model, "int4+ef", tw.init(heartbeat_timeout=4))
    for step in range(3):
        plain_loss(model, step, rank).backward()
    before = fingerprint(handle.state_dict()["streams"])
    done = handle.group.stats()["operations"]

    def signal_self(gradient):  # After part of the step has succeeded.
        eventually(lambda: handle.group.stats()["operations"] > done)
        os.kill(os.getpid(), signum)

    if rank == 1:
        model.module.first.weight.register_hook(signal_self)
    with pytest.raises(tw.PeerLostError) as caught:
        plain_loss(model, 3, rank).backward()
    assert fingerprint(handle.state_dict()["streams"]) == before
    return caught.value.rank


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_backward_raises_when_a_rank_is_lost_and_the_step_leaves_no_trace(signum):
    with Job(2) as job:
        for rank in range(2):
            job.start(rank, lose_rank_one, signum)
        assert job.result(0) == 1


def interrupt_backward(rank):
    model = start()
    handle = thinwire.torch.compress(model, "int4+ef")
    for step in range(2):
        plain_loss(model, step, rank).backward()
    before, done = fingerprint(handle.state_dict()["streams"]), handle.group.stats()["operations"]

    def interrupt(gradient):
        eventually(lambda: handle.group.stats()["operations"] > done)
        raise KeyboardInterrupt

    model.module.first.weight.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        plain_loss(model, 1, rank).backward()
    assert fingerprint(handle.state_dict()["streams"]) == before
    dist.barrier()


def test_a_checkpoint_after_ctrl_c_holds_no_part_of_the_step():
    in_processes(2, interrupt_backward)


def check_conservation_with_an_unused_branch(rank, as_views, set_to_none):
    def loss_of(model, step, rank):
        """No rank uses the branch in steps 2 and 4, and only one in the others."""
        return model(batch(step, rank), use_branch=(step + rank) % 2 == 1 and step not in (2, 4))

    model = start(bucket_cap_mb=0.1, find_unused_parameters=True, gradient_as_bucket_view=as_views)
    twin = copy.deepcopy(model.module)
    handle = thinwire.torch.compress(model, "int4+ef")
    lost = dict.fromkeys(["first.weight", "second.weight", "branch.weight"], 0)
    for step in range(6):
        model.zero_grad(set_to_none)
        loss_of(model, step, rank).backward()
        expected = mean_gradients(twin, lambda m, r, s=step: loss_of(m, s, r))
        got = gradients(model.module)
        lost = {
            name: total + expected.get(name, 0) - got.get(name, 0) for name, total in lost.items()
        }
    for name, total in lost.items():
        residual = handle.group.all_reduce(residuals(handle)[name].clone(), "mean")
        assert squared_error(residual, total.flatten()) < 1e-8, name


def test_a_residual_follows_a_parameter_that_some_or_all_ranks_do_not_use():
    cases = [(False, True), (False, False), (True, True), (True, False)]
    run_cases_in_one_job(2, check_conservation_with_an_unused_branch, cases)


def resume_with_another_world_size(rank, saved):
    weights, _, state = torch.load(io.BytesIO(saved), weights_only=True)
    model = start()
    model.load_state_dict(weights)
    twin, handle = copy.deepcopy(model.module), thinwire.torch.compress(model, "int8+ef")
    with pytest.raises(ValueError, match="residuals=False"):
        handle.load_state_dict(state)
    handle.load_state_dict(state, residuals=False)
    assert not residuals(handle)
    plain_loss(model, 3, rank).backward()
    got = gradients(model.module)
    for name, mean in mean_gradients(twin, lambda m, r: plain_loss(m, 3, r)).items():
        assert squared_error(got[name], mean) < 3e-4
    return fingerprint(got)


def test_one_ranks_checkpoint_from_a_job_of_four_resumes_three_or_five_ranks():
    saved, _ = in_processes(4, train_and_save, "int8+ef", range(3), None)[2]
    for size in (3, 5):
        first, *others = in_processes(size, resume_with_another_world_size, saved)
        assert all(other == first for other in others)


def resume_from_dcp(rank, folder, sharded, codec, pin=None):
    def make():
        wrapped = start()
        model = fully_shard(Network(), mesh=DeviceMesh("cpu", [0, 1])) if sharded else wrapped
        return {"model": model, "thinwire": thinwire.torch.compress(model, codec)}

    def train(state, steps):
        for step in steps:
            state["model"].zero_grad()
            plain_loss(state["model"], step, rank).backward()
            torch.optim.SGD(state["model"].parameters(), 0.1).step()
        local = [p.to_local() if sharded else p for p in state["model"].parameters()]
        return fingerprint(dict(enumerate(local)))

    uninterrupted, resumed = make(), make()
    if pin:
        uninterrupted["thinwire"].pin(pin)
    train(uninterrupted, range(3))
    dcp.save(uninterrupted, checkpoint_id=folder)
    expected = train(uninterrupted, range(3, 5))
    for state in (resumed, uninterrupted):  # A new handle, then one that has trained further.
        dcp.load(state, checkpoint_id=folder)
        assert train(state, range(3, 5)) == expected, (sharded, codec)


def load_dcp_with_more_ranks(rank, stateless, with_residuals):
    def calls(handle):
        return int(handle.state_dict()["streams"]["first.weight"][16:24].view(torch.int64))

    handle = thinwire.torch.compress(start())
    dcp.load({"thinwire": handle}, checkpoint_id=stateless)

    other = thinwire.torch.compress(start(), "lowrank:rank=4")
    state = {"thinwire": other.state_dict()}
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=with_residuals, planner=planner)
    other.load_state_dict(state["thinwire"], residuals=False)
    return handle.pin(), calls(handle), calls(other)


def test_a_run_resumes_bit_for_bit_from_torch_distributed_checkpoint(tmp_path):
    pin = {"first.weight": "eden4", "second.weight": "int8", "branch.weight": "eden4"}
    cases = [(False, "auto", pin), (False, "lowrank:rank=4"), (True, "int4+ef")]
    cases = [(tmp_path / str(number), *case) for number, case in enumerate(cases)]
    run_cases_in_one_job(2, resume_from_dcp, cases)
    assert (
        in_processes(3, load_dcp_with_more_ranks, tmp_path / "0", tmp_path / "1")
        == [(pin, 3, 3)] * 3
    )
