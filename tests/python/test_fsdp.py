"""``compress`` on FSDP2, against gradients worked out in one process."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import thinwire as tw
import thinwire.torch
from ranks import DEADLINE, Job, in_processes, send_to_test, squared_error
from thinwire.demo import text
from thinwire.demo.model import ByteTransformer
from thinwire.torch import _compat


class Network(nn.Sequential):
    """A model whose dimensions shard unevenly. One layer has fewer rows than there are ranks."""

    def __init__(self):
        super().__init__(nn.Linear(101, 203), nn.Tanh(), nn.Linear(203, 203), nn.Linear(203, 1))

    def forward(self, x):
        return super().forward(x.to(self[3].weight.dtype)).float().square().mean()


def start(backend="gloo", mesh_shape=None, **options):
    """Returns a sharded `Network` and an unsharded copy of it."""
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group(backend)
    torch.manual_seed(0)
    model = Network()
    twin = copy.deepcopy(model)
    names = ("replicate", "shard") if mesh_shape else None
    mesh = init_device_mesh("cpu", mesh_shape or (dist.get_world_size(),), mesh_dim_names=names)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model, twin


def batch(step, rank):
    return torch.randn(16, 101, generator=torch.Generator().manual_seed(100 * step + rank))


def errors_after(model, twin, steps):
    """Runs the steps on both models, and returns each accumulated gradient's squared error."""
    size = dist.get_world_size()
    for step in steps:
        model(batch(step, dist.get_rank())).backward()
        for rank in range(size):
            (twin(batch(step, rank)) / size).backward()
    return {
        name: squared_error(own.grad.full_tensor().double(), exact.grad.double())
        for (name, own), exact in zip(model.named_parameters(), twin.parameters(), strict=True)
        if exact.grad is not None
    }


def compress_gradients_only(rank, ranks_per_host):
    model, twin = start()
    group = tw.init(ranks_per_host=ranks_per_host)
    handle = thinwire.torch.compress(model, "int8", group, local_codec="fp16")
    for name, error in errors_after(model, twin, range(2)).items():  # Both steps accumulate.
        lossy = name in ("0.weight", "2.weight")
        assert handle.codecs[name].name == ("int8" if lossy else "none")
        assert 1e-7 < error < 2e-4 if lossy else error < 1e-10
    return handle.stats()


@pytest.mark.parametrize(("size", "ranks_per_host"), [(2, None), (3, None), (4, 2)])
def test_gradients_are_the_mean(size, ranks_per_host):
    stats = in_processes(size, compress_gradients_only, ranks_per_host)[0]
    assert stats["steps"] == 2
    assert stats["bytes_sent"] < 0.4 * stats["gradient_bytes"]


def compress_weights_too(rank, dtype):
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=dtype)
    model, twin = start(reshard_after_forward=2, mp_policy=policy)
    group = tw.init(ranks_per_host=2)
    handle = thinwire.torch.compress(model, "int4", group, weight_codec="int8")
    assert max(errors_after(model, twin, [0]).values()) < 0.03
    return handle.stats()["bytes_sent_to_other_hosts"], model(batch(0, 0)).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_cross_between_hosts_once_and_are_the_same_everywhere(dtype):
    crossed, losses = zip(*in_processes(4, compress_weights_too, dtype), strict=True)
    assert len(set(losses)) == 1
    values = sum(parameter.numel() for parameter in Network().parameters())
    assert 1.5 < sum(crossed) / values < 2  # One byte for a weight, and half for its gradient.


def check_divide_factor_and_frozen_or_unused_parameters(rank):
    model, twin = start()
    model[0].bias.requires_grad_(False)
    twin[0].bias.requires_grad_(False)
    for module in (model[0], model[2], model):
        module.set_gradient_divide_factor(8)
    thinwire.torch.compress(model, "int8")
    for parameter in twin.parameters():
        parameter.requires_grad and parameter.register_hook(lambda grad: grad / 4)
    assert max(errors_after(model, twin, [0]).values()) < 2e-4

    model = Network()
    model.unused = nn.Parameter(torch.ones(4))
    twin = copy.deepcopy(model)
    thinwire.torch.compress(fully_shard(model, mesh=init_device_mesh("cpu", (2,))), "int8")
    assert 1e-7 < max(errors_after(model, twin, [0]).values()) < 2e-4
    assert model.unused.grad is None


def test_a_divide_factor_and_frozen_or_unused_parameters():
    in_processes(2, check_divide_factor_and_frozen_or_unused_parameters)


class EqualSizedWeights(nn.Module):
    """Two weights of one size, so that the length of FSDP's buffer does not tell them apart."""

    def __init__(self):
        super().__init__()
        self.coarse, self.fine = (nn.Linear(101, 40, bias=False) for _ in range(2))

    def forward(self, x):
        return (self.coarse(x) * self.fine(x)).square().mean()


def check_codec_per_parameter(rank):
    dist.init_process_group("gloo")
    policy = tw.policy.per_tensor({"coarse.*": "int4", "fine.*": "none"})

    def check(prepare):
        torch.manual_seed(0)
        twin = copy.deepcopy(model := EqualSizedWeights())
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        prepare(model, twin, lambda: thinwire.torch.compress(model, policy))
        errors = errors_after(model, twin, [0])
        assert errors["coarse.weight"] > 1e-3
        assert errors.get("fine.weight", 0) < 1e-10

    def swap_what_is_frozen(model, twin, compress):
        model.coarse.requires_grad_(False)
        compress()
        model(batch(9, rank)).backward()
        model.zero_grad()
        for one in (model, twin):
            one.coarse.requires_grad_(True), one.fine.requires_grad_(False)

    def assign_new_tensors(model, twin, compress):
        compress()
        for one in (model, twin):
            one.load_state_dict({k: 2 * v for k, v in one.state_dict().items()}, assign=True)

    def replace_a_parameter_first(model, twin, compress):
        for one in (model, twin):
            one.coarse.weight = nn.Parameter(2 * one.coarse.weight.detach())
        compress()

    check(replace_a_parameter_first)
    check(swap_what_is_frozen)
    check(assign_new_tensors)

    if hasattr(torch.Tensor, "grad_dtype"):  # FSDP packs these gradients in the order 0, 2, 1.
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(101, 101, bias=False) for _ in range(3)))
        model.register_forward_hook(lambda *arguments: arguments[2].square().mean())
        twin, model[1].weight.grad_dtype = copy.deepcopy(model), torch.float64
        in_fp32 = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=in_fp32)
        thinwire.torch.compress(model, tw.policy.per_tensor({"1.*": "int4"}, otherwise="none"))
        assert [error > 1e-3 for error in errors_after(model, twin, [0]).values()] == [0, 1, 0]


def test_each_gradient_gets_its_own_codec_whatever_has_changed():
    in_processes(2, check_codec_per_parameter)


def check_resuming_and_overflow(rank):
    def fresh():
        model, _ = start()
        return model, thinwire.torch.compress(
            model, "eden2+ef", weight_codec="int8:rounding=stochastic"
        )

    def gradients(model, step, factor=1):
        model.zero_grad()
        (model(batch(step, rank)) * factor).backward()
        return [parameter.grad.to_local().tolist() for parameter in model.parameters()]

    def residuals(handle):
        return {key: raw[48:].tolist() for key, raw in handle.state_dict()["streams"].items()}

    (uninterrupted, first), (resumed, second) = fresh(), fresh()
    gradients(uninterrupted, 0)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert gradients(resumed, 1) == gradients(uninterrupted, 1)

    # Only the first layer overflows, on one rank, after the later ones have been exchanged.
    before = residuals(first)
    uninterrupted[0].register_forward_hook(
        lambda _, x, y: y.register_hook(lambda g: g / rank) and None
    )
    gradients(uninterrupted, 2)
    assert residuals(first) == before
    assert any(before["2.weight"])


def test_state_resumes_and_forgets_a_step_that_overflowed():
    in_processes(2, check_resuming_and_overflow)


def check_reentrant_checkpoints(rank):
    model, twin = start()
    handle = thinwire.torch.compress(model, "int8+ef")
    model.forward = lambda x: (
        model[3](
            checkpoint(
                model[2],
                checkpoint(model[0], x.requires_grad_(), use_reentrant=True).tanh(),
                use_reentrant=True,
            )
        )
        .square()
        .mean()
    )
    assert max(errors_after(model, twin, range(3)).values()) < 2e-4
    assert handle.stats()["steps"] == 3


def test_reentrant_checkpoints_make_one_step():
    in_processes(2, check_reentrant_checkpoints)


def check_refusals(rank):
    with pytest.raises(ValueError, match="drop weight_codec="):
        thinwire.torch.compress(start(mesh_shape=(2, 1))[0], weight_codec="int8")
    if _compat.VERSION >= (2, 16):
        from torch.distributed._composable.replicate_with_fsdp import replicate

        with pytest.raises(ValueError, match="sharded on one mesh"):
            thinwire.torch.compress(replicate(Network(), mesh=init_device_mesh("cpu", (2,))))
    model, _ = start()
    with pytest.raises(ValueError, match="holds the shards of"):
        thinwire.torch.compress(model, group=tw.init().split(0, -rank))
    thinwire.torch.compress(model)
    with pytest.raises(ValueError, match="already"):
        thinwire.torch.compress(model)
    with pytest.raises(ValueError, match="for FSDP2"):
        thinwire.torch.compress(nn.parallel.DistributedDataParallel(Network()), weight_codec="int8")


def test_unsupported_meshes_groups_and_options_are_refused():
    in_processes(2, check_refusals)


def check_thinwire_backend(rank):
    model, twin = start("thinwire")
    assert max(errors_after(model, twin, [0]).values()) < 1e-10
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 1e9) for m in (model, twin)]
    assert norms[0].full_tensor().item() == pytest.approx(norms[1].item())

    model, twin = start()
    thinwire.torch.compress(model, "int8")
    assert 1e-7 < max(errors_after(model, twin, [0]).values()) < 2e-4


def test_fsdp_works_over_the_thinwire_backend():
    in_processes(3, check_thinwire_backend)


def final_loss(rank, windows, group=None, reshard=True, **codecs):
    torch.manual_seed(0)
    model, mesh = ByteTransformer(16, width=64, depth=1), init_device_mesh("cpu", (4,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    if group:
        thinwire.torch.compress(model, group=group, **codecs)
    # The optimizer works on the shards, since a step on DTensors takes longer than all the rest.
    shards = [parameter.detach().to_local() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(shards, 8e-3, foreach=True)
    for step in range(12):
        model(windows[32 * step + 8 * rank :][:8]).backward()
        for shard, parameter in zip(shards, model.parameters(), strict=True):
            shard.grad, parameter.grad = parameter.grad.to_local(), None
        optimizer.step()
    return model(windows[-128:]).item()


COMBINATIONS = list(
    itertools.product([True, 2], ["none", "int4", "int4+ef"], ["none", "int8"], [None, "int8"])
)


def train_every_combination(rank):
    """Sends each loss to the test as it comes, so that each run has its own deadline."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    group = tw.init(ranks_per_host=2)
    windows = torch.tensor(list(text.load()[:20_000])).unfold(0, 17, 17)
    send_to_test(final_loss(rank, windows))
    for reshard, codec, local, weights in COMBINATIONS:
        codecs = {"codec": codec, "local_codec": local, "weight_codec": weights}
        send_to_test(final_loss(rank, windows, group, reshard, **codecs))
    dist.barrier()


@pytest.mark.timeout(5 * DEADLINE)
def test_on_two_hosts_every_combination_ends_within_3_percent_of_the_exact_loss():
    with Job(4) as job:
        for rank in range(4):
            job.start(rank, train_every_combination)
        exact = [job.receive(rank) for rank in range(4)]
        assert max(exact) < 4  # The loss begins at 5.7.
        for combination in COMBINATIONS:
            losses = [job.receive(rank) for rank in range(4)]
            assert losses == pytest.approx(exact, rel=0.03), combination


def accumulate_with_both_compressed(rank, deferred):
    model, twin = start()
    handle = thinwire.torch.compress(model, "int8", weight_codec="int8")
    model.set_requires_gradient_sync(not deferred)
    for step in range(2):
        model(batch(step, rank)).backward()
        for peer in range(3):
            (twin(batch(step, peer)) / 3).backward()
    model.set_requires_gradient_sync(True)
    assert 1e-7 < max(errors_after(model, twin, [2]).values()) < 0.01
    return handle.stats()["steps"]


@pytest.mark.parametrize("deferred", [False, True])
def test_uneven_shards_accumulate_with_both_exchanges_compressed(deferred):
    assert in_processes(3, accumulate_with_both_compressed, deferred) == [1 if deferred else 3] * 3
