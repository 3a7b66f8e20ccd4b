"""Tests ``compress_pipeline`` in real jobs, against gradients computed in one process."""

import io
import itertools
import os
import signal
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
from matrices import error
from ranks import Job, in_processes
from thinwire.torch import compress, compress_pipeline

WIDTH, ROWS = 64, 40


class Layer(nn.Module):
    def __init__(self, index, tied):
        super().__init__()
        torch.manual_seed(index)
        self.linear = nn.Linear(WIDTH, WIDTH)
        torch.manual_seed(99)
        self.table = nn.Parameter(torch.randn(WIDTH, WIDTH) / 8) if tied else None

    def forward(self, x):
        return (x + self.linear(x if self.table is None else x @ self.table)).tanh()


def layers(stages, tied=False):
    return [Layer(index, tied and index in (0, stages - 1)) for index in range(stages)]


def batch(step, replica, microbatches):
    generator = torch.Generator().manual_seed(100 * step + replica)
    return torch.randn(2, microbatches * ROWS, WIDTH, generator=generator)


def start_stage(
    stages,
    *,
    slices=1,
    microbatches=4,
    schedule="Schedule1F1B",
    tied=False,
    backend="gloo",
    ddp=False,
):
    """Builds this rank's pipeline stage and schedule on a (slice, replica, stage) mesh."""
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group(backend)
    shape = (slices, dist.get_world_size() // stages // slices, stages)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("slice", "replica", "stage"))
    piece, replica, index = mesh.get_coordinate()
    module = layers(stages, tied)[index]
    examples = {
        name: torch.ones(ROWS, WIDTH, requires_grad=name == "output_args" or index > 0)
        for name in ("input_args", "output_args")
    }
    stage = pipelining.PipelineStage(
        DistributedDataParallel(module, process_group=mesh.get_group("replica")) if ddp else module,
        index,
        stages,
        torch.device("cpu"),
        group=mesh.get_group("stage"),
        **examples if ddp else {},
    )
    runner = getattr(pipelining, schedule)(stage, microbatches, loss_fn=mse_loss)

    def step(number, run=runner.step):
        x, target = batch(number, replica + 10 * piece, microbatches)
        module.zero_grad()
        return run(*[x][: stage.is_first], target=target if stage.is_last else None)

    return SimpleNamespace(
        stage=stage,
        module=module,
        step=step,
        runner=runner,
        index=index,
        piece=piece,
        replicas=mesh.get_group("replica"),
    )


def run_reference(references, step, replica=0, microbatches=4, forward=None, backward=None):
    """Runs one step of all stages in this process, and returns them with their gradients.

    ``forward`` and ``backward`` stand in for the links between stages. Each takes the sending
    stage, the micro-batch's number and a tensor, and returns the tensor that arrives.
    """
    for number, (x, target) in enumerate(
        zip(*(t.chunk(microbatches) for t in batch(step, replica, microbatches)), strict=True)
    ):
        for index, reference in enumerate(references):
            if index > 0 and forward:
                x = x.clone()
                x.data = forward(index - 1, number, x.detach())
            if index > 0 and backward:
                x.register_hook(lambda grad, place=(index, number): backward(*place, grad))
            x = reference(x)
        mse_loss(x, target).backward()
    for weight in nn.ModuleList(references).parameters():
        weight.grad /= microbatches
    return references


def simulated_link(codec, wanted=lambda stage, number: True):
    """Returns a link for ``run_reference`` that compresses the sends that ``wanted`` selects."""
    encoders = {}

    def transmit(stage, number, x):
        encoder = encoders.setdefault(stage, tw.Encoder(codec))
        return torch.from_numpy(tw.decode(encoder.encode(x))) if wanted(stage, number) else x

    return transmit


def assert_gradients(module, reference, limit=1e-5):
    for (name, own), exact in zip(module.named_parameters(), reference.parameters(), strict=True):
        assert error(own.grad, exact.grad) < limit, name


def use_default_seed(handle):
    """Gives the handle an Encoder's default seed, so that both draw the same random numbers."""
    state = handle.state_dict()
    state["links"]["seed"] = state["replicas"]["seed"] = 0
    handle.load_state_dict(state)
    return handle


def check_link_codecs(rank, schedule, backend, forward, backward):
    """Checks the gradients, and returns the bytes sent relative to uncompressed float32."""
    job = start_stage(3, schedule=schedule, backend=backend)
    handle = use_default_seed(
        compress_pipeline(job.stage, forward_codec=forward, backward_codec=backward)
    )
    links = {"forward": simulated_link(forward), "backward": simulated_link(backward)}
    # Residuals carry over between micro-batches and between steps.
    for step in range(3):
        job.step(step)
        assert_gradients(job.module, run_reference(layers(3), step, **links)[rank], 1e-4)
    return handle.stats()["bytes_sent_to_stages"] / (12 * 4 * ROWS * WIDTH)


@pytest.mark.parametrize(
    ("schedule", "backend", "forward", "backward", "shares"),
    [  # A lossy gradient comes with a message that lists its zeros, which adds 0.01 here.
        ("Schedule1F1B", "gloo", "none", "lowrank:rank=4", (1, 0.17)),
        ("ScheduleGPipe", "gloo", "none", "lowrank:rank=4", (1, 0.17)),
        ("Schedule1F1B", "thinwire", "lowrank:rank=4", "none", (0.16, 1)),
        ("ScheduleGPipe", "thinwire", "int8", "int4+ef", (0.25, 0.14)),
    ],
)
def test_each_direction_goes_through_its_codec(schedule, backend, forward, backward, shares):
    first, _, last = in_processes(3, check_link_codecs, schedule, backend, forward, backward)
    assert (first, last) == pytest.approx(shares, abs=0.03)


def check_every_codec(rank):
    for codec in tw.codec_names():
        job = start_stage(2)
        handle = compress_pipeline(job.stage, forward_codec=codec, backward_codec=codec)
        job.step(0)
        assert job.module.linear.weight.grad.isfinite().all()
        share = handle.stats()["bytes_sent_to_stages"] / (4 * 4 * ROWS * WIDTH)
        assert (share < 1) == (codec != "none"), codec


def test_every_codec_gives_finite_gradients_and_saves_bytes():
    in_processes(2, check_every_codec)


def check_zero_gradients(rank, schedule):
    """The last stage ignores padded rows, a column, and in step 1 values at random."""
    dist.init_process_group("gloo")

    def ignored(step, microbatch):
        generator = torch.Generator().manual_seed(10 * step + microbatch)
        mask = torch.rand(ROWS, WIDTH, generator=generator) < (0.3 if step == 1 else 0)
        mask[ROWS - 5 * microbatch - 2 :] = mask[:, 3] = True
        return mask & (step != 2)

    def masking(module, inputs):
        return inputs[0].masked_fill(ignored(step, next(numbers)), 0)

    def recording(module, inputs, output):
        number = next(numbers)
        output.register_hook(lambda gradient: arrived.update({number: gradient.clone()}))

    for codec in ["eden2", "eden2+ef", "lowrank:rank=4", "sign", "int8", lambda info: "eden3"]:
        module = layers(2)[rank]
        stage = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"))
        handle = compress_pipeline(stage, backward_codec=codec)
        runner = getattr(pipelining, schedule)(stage, 4, loss_fn=mse_loss)
        for step in range(-1, 3):  # In step -1 the stage also runs once to infer shapes.
            if step == 0 and rank == 0:
                module.register_forward_hook(recording)
            elif step == 0:
                module.register_forward_pre_hook(masking)
            numbers, arrived, before = itertools.count(), {}, handle.stats()["bytes_sent_to_stages"]
            x, target = batch(step + 1, 0, 4)
            runner.step(target=target) if rank else runner.step(x)
            assert len(arrived) == (4 if rank == 0 and step >= 0 else 0)
            for number, gradient in arrived.items():
                zero = ignored(step, number)
                assert not gradient[zero].any(), codec
                assert (gradient[~zero] != 0).float().mean() > 0.95, codec
            if rank == 1 and codec == "eden2" and step >= 0:
                bits = 8 * (handle.stats()["bytes_sent_to_stages"] - before) / x.numel()
                assert bits < (4.5 if step == 1 else 3.6)
    dist.barrier()


@pytest.mark.parametrize("schedule", ["Schedule1F1B", "ScheduleGPipe"])
def test_gradients_that_are_zero_arrive_as_zero(schedule):
    in_processes(2, check_zero_gradients, schedule)


def count_epilogue_sends(rank):
    job = start_stage(4, microbatches=16)
    handle = use_default_seed(
        compress_pipeline(job.stage, backward_codec="lowrank:rank=4", epilogue_only=True)
    )
    late = {3: [15], 2: [14, 15], 1: [13, 14, 15]}
    backward = simulated_link("lowrank:rank=4", lambda stage, number: number in late[stage])
    for step in range(2):
        job.step(step)
        assert_gradients(
            job.module, run_reference(layers(4), step, 0, 16, backward=backward)[rank], 1e-4
        )
    stats = handle.stats()
    return stats["compressed_backward_sends"] / 2, stats["backward_sends"] / 2


def test_epilogue_only_compresses_just_the_last_micro_batches():
    assert in_processes(4, count_epilogue_sends) == [(0, 0), (3, 16), (2, 16), (1, 16)]


def run_reference_replicas(replicas, stages, step, tied=False, first=0):
    """Returns reference stages whose gradients are the mean over all replicas."""
    runs = [
        run_reference(layers(stages, tied), step, first + replica) for replica in range(replicas)
    ]
    for weights in zip(*(nn.ModuleList(run).parameters() for run in runs), strict=True):
        weights[0].grad = sum(weight.grad for weight in weights) / replicas
    return runs[0]


def check_tied_table(rank, stages, slices):
    job = start_stage(stages, slices=slices, tied=True)
    # These offsets must vanish: all copy their weights from the first replica, and the tied table
    # from its first stage.
    with torch.no_grad():
        for name, weight in job.module.named_parameters():
            weight += dist.get_rank(job.replicas) + job.index * (name == "table")
    table = () if job.module.table is None else job.module.table
    handle = compress_pipeline(job.stage, backward_codec="none", replicas=job.replicas, tied=table)
    before = handle.stats()["bytes_sent_for_tied"]
    job.step(0)
    handle.average_gradients()

    references = run_reference_replicas(
        job.replicas.size(), stages, 0, tied=True, first=10 * job.piece
    )
    references[0].table.grad = references[-1].table.grad = (
        references[0].table.grad + references[-1].table.grad
    )
    assert_gradients(job.module, references[job.index])
    if job.module.table is None:
        return None
    tables_sent = (handle.stats()["bytes_sent_for_tied"] - before) / table.nbytes
    return tw.encode(table.grad, "none"), tables_sent


def test_one_fused_reduction_of_tied_gradients_equals_averaging_then_summing():
    gradients, tables_sent = zip(*in_processes(8, check_tied_table, 2, 1), strict=True)
    assert len(set(gradients)) == 1
    assert tables_sent == pytest.approx([1.75] * 8, abs=0.15)  # Two reductions would send 2.5.


def test_each_slice_has_a_table_of_its_own_and_middle_stages_have_none():
    results = in_processes(6, check_tied_table, 3, 2)
    assert results[1] is results[4] is None
    assert results[0][0] == results[2][0] != results[3][0] == results[5][0]


def check_buffers_are_broadcast(rank):
    job = start_stage(1)
    job.module.register_buffer("projection", batch(0, rank, 1))
    job.module.register_buffer("mask", batch(1, rank, 1) > 0)
    compress_pipeline(job.stage, replicas=job.replicas)
    assert job.module.projection.equal(batch(0, 0, 1))
    assert job.module.mask.equal(batch(1, 0, 1) > 0)


def test_replicas_start_with_the_same_buffers():
    in_processes(2, check_buffers_are_broadcast)


def check_selective_compression(rank, ddp):
    job = start_stage(2, ddp=ddp)
    if ddp:
        compress_pipeline(job.stage, backward_codec="none")
        compress(job.stage.submod, "none" if job.index else "lowrank:rank=4")
    else:
        options = {
            "replicas": job.replicas,
            "gradient_codec": "lowrank:rank=4",
            "compressed_stages": 1,
        }
        handle = use_default_seed(compress_pipeline(job.stage, backward_codec="none", **options))
    encoder = tw.Encoder("lowrank:rank=4")
    for step in range(3):
        job.step(step)
        ddp or handle.average_gradients()
        references = run_reference_replicas(2, 2, step)
        first = references[0].linear.weight
        first.grad = torch.from_numpy(tw.decode(encoder.encode(first.grad)))
        assert_gradients(job.module, references[job.index], 1e-4)
    return tw.encode(job.module.linear.weight.grad, "none")


@pytest.mark.parametrize("ddp", [False, True])
def test_only_early_stages_compress_their_average(ddp):
    results = in_processes(4, check_selective_compression, ddp)
    assert results[:2] == results[2:]


def check_resuming(rank):
    def train(steps, saved=None):
        job = start_stage(2)
        codecs = dict.fromkeys(
            ["forward_codec", "backward_codec", "gradient_codec"], "lowrank:rank=4"
        )
        handle = compress_pipeline(job.stage, replicas=job.replicas, **codecs)
        if saved:
            state = torch.load(io.BytesIO(saved), weights_only=True)
            with pytest.raises(tw.DecodeError):
                handle.load_state_dict(state | {"replicas": {}})
            assert not handle.state_dict()["links"]["streams"]
            handle.load_state_dict(state)
            outputs = [job.step(77, job.runner.eval) for _ in range(2)]  # This changes no state.
            assert job.stage.is_first or outputs[0].equal(outputs[1])
        for step in steps:
            job.step(step)
            handle.average_gradients()
        torch.save(handle.state_dict(), file := io.BytesIO())
        return job.module.linear.weight.grad, file.getvalue()

    unbroken = train(range(4))[0]
    assert train(range(2, 4), train(range(2))[1])[0].equal(unbroken)
    assert not train(range(2, 4))[0].equal(unbroken)


def test_a_resumed_run_equals_an_unbroken_one():
    in_processes(4, check_resuming)


def check_changes_between_steps(rank, folder):
    """Replaces the weights, leaves one unused, and resumes from a distributed checkpoint."""

    def make():
        job = start_stage(2, tied=True)
        job.module.unused = nn.Parameter(torch.ones(4))
        options = {"replicas": job.replicas, "tied": job.module.table, "backward_codec": "int8+ef"}
        return job, compress_pipeline(job.stage, gradient_codec=policy, **options)

    def policy(info):
        asked.append(info.key)
        return "none"

    asked = []
    job, handle = make()
    copies = {name: weight.clone() for name, weight in job.module.state_dict().items()}
    job.module.load_state_dict(copies, assign=True)
    job.step(0)
    handle.average_gradients()
    references = run_reference_replicas(2, 2, 0, tied=True)
    assert error(job.module.linear.weight.grad, references[job.index].linear.weight.grad) < 0.02
    assert error(job.module.table.grad, references[0].table.grad + references[1].table.grad) < 0.02
    assert job.module.unused.grad is None

    dcp.save({"thinwire": handle}, checkpoint_id=folder)
    resumed_job, second = make()
    dcp.load({"thinwire": second}, checkpoint_id=folder)
    for each_job, each_handle in ((job, handle), (resumed_job, second)):
        asked.clear()
        each_job.step(1)
        each_handle.average_gradients()
        assert asked.count("linear.weight") == 1
    assert resumed_job.module.linear.weight.grad.equal(job.module.linear.weight.grad)


def test_replaced_and_unused_weights_and_a_distributed_checkpoint(tmp_path):
    in_processes(4, check_changes_between_steps, tmp_path)


def check_two_stages_per_rank(rank):
    dist.init_process_group("gloo")
    stages = [
        pipelining.PipelineStage(layers(4)[index], index, 4, torch.device("cpu"))
        for index in (rank, rank + 2)
    ]
    compress_pipeline(stages, forward_codec="int8", backward_codec="int4+ef")
    x, target = batch(0, 0, 4)
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_fn=mse_loss)
    schedule.step(target=target) if rank else schedule.step(x)
    references = run_reference(
        layers(4), 0, forward=simulated_link("int8"), backward=simulated_link("int4+ef")
    )
    for stage in stages:
        assert_gradients(stage.submod, references[stage.stage_index], 1e-4)


def test_an_interleaved_schedule_matches_the_reference():
    in_processes(2, check_two_stages_per_rank)


def check_overflow(rank):
    def train(steps):
        job, scaler = start_stage(2, tied=True), torch.amp.GradScaler("cpu")
        codecs = dict.fromkeys(["backward_codec", "gradient_codec"], "lowrank:rank=4")
        handle = compress_pipeline(
            job.stage, replicas=job.replicas, tied=job.module.table, scaler=scaler, **codecs
        )
        for step in steps:
            job.step(step)
            if step == 9 and rank == 0:  # Backward alone would not take this to the last stage.
                job.module.linear.bias.grad[0] = torch.inf
            handle.average_gradients()
            assert job.module.linear.weight.grad.isfinite().all() == (step != 9)
        return job.module.linear.weight.grad

    assert train([0, 9, 1]).equal(train([0, 1]))


def test_an_overflow_shows_on_every_stage_and_does_not_affect_later_steps():
    in_processes(4, check_overflow)


def check_sharded_weights(rank):
    job = start_stage(2, tied=True)
    fully_shard(job.module, mesh=dist.DeviceMesh.from_group(job.replicas, "cpu"))
    handle = compress_pipeline(job.stage, backward_codec="lossless", tied=job.module.table)
    job.step(0)
    handle.average_gradients()
    references = run_reference_replicas(2, 2, 0, tied=True)
    assert (
        error(
            job.module.table.grad.full_tensor(), references[0].table.grad + references[1].table.grad
        )
        < 1e-5
    )


def test_tied_gradients_are_summed_across_stages_that_fsdp_has_sharded():
    in_processes(4, check_sharded_weights)


def check_per_edge_groups(rank):
    with dist.config.patch(pipeline_per_edge_p2p=True):
        job = start_stage(3)
        # Factors of rank 30 save no bytes here, so the gradients are sent uncompressed.
        handle = compress_pipeline(job.stage, backward_codec="lowrank:rank=30")
        job.step(0)
    assert_gradients(job.module, run_reference(layers(3), 0)[rank])
    assert handle.stats()["compressed_backward_sends"] == 0


def test_pytorch_may_use_a_group_for_each_edge():
    if not hasattr(getattr(dist, "config", None), "pipeline_per_edge_p2p"):
        pytest.skip("this PyTorch has no such groups")
    in_processes(3, check_per_edge_groups)


def check_invalid_arguments(rank):
    job = start_stage(2, tied=True)
    for kind, message, stage, options in [
        (TypeError, "expected a PipelineStage", job.module, {}),
        (ValueError, "did you mean 'lowrank'", job.stage, {"backward_codec": "lowrnak"}),
        (ValueError, "must be a parameter of", job.stage, {"tied": torch.ones(3)}),
        (ValueError, "pass their process group", job.stage, {"gradient_codec": "int8"}),
        (ValueError, "from 0 up", job.stage, {"compressed_stages": -1}),
        (TypeError, "replicas must be a process group", job.stage, {"replicas": 2}),
        (ValueError, "all ranks of the job", job.stage, {"group": tw.local_groups(1)[0]}),
        (
            tw.MismatchError,
            "numbers of tied weights",
            job.stage,
            {"tied": [job.module.table][:rank]},
        ),
    ]:
        with pytest.raises(kind, match=message):
            compress_pipeline(stage, **options)
    compress_pipeline(job.stage)
    with pytest.raises(ValueError, match="already compressed"):
        compress_pipeline(job.stage)
    job.step(0)


def test_invalid_arguments_are_refused_with_a_reason():
    in_processes(2, check_invalid_arguments)


def train_until_a_stage_is_lost(rank, failure):
    job = start_stage(2)
    compress_pipeline(job.stage, group=tw.init(heartbeat_timeout=4))
    job.step(0)
    dist.barrier()
    if rank == 1:
        job.module.register_forward_hook(lambda *_: os.kill(os.getpid(), failure))
    with pytest.raises(tw.PeerLostError) as caught:
        job.step(1)
    return caught.value.rank


@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_stage_is_named(failure):
    with Job(2) as job:
        for rank in range(2):
            job.start(rank, train_until_a_stage_is_lost, failure)
        assert job.result(0) == 1
