"""``compress`` in real DDP jobs, against gradients worked out in one process."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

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
from ranks import eventually, in_processes, squared_error


def check_steps(model, loss_of, limit=2e-4, exact_limit=1e-10, keep_grads=False, **options):
    """Compresses the model and checks its gradients in four steps, past DDP's bucket rebuild."""
    twin = copy.deepcopy(model.module)
    handle = thinwire.torch.compress(model, "int8", **options)
    for step in range(4):
        model.zero_grad(set_to_none=not keep_grads)
        loss_of(model, step, dist.get_rank()).backward()
        expected = mean_gradients(twin, lambda m, rank, step=step: loss_of(m, step, rank))
        got = gradients(model.module)
        assert got.keys() >= expected.keys()
        for name, gradient in expected.items():
            allowed = exact_limit if handle.codecs[name].name == "none" else limit
            assert squared_error(got[name].double(), gradient.double()) <= allowed, (step, name)
    return handle, fingerprint(got)


def check_ddp_options(rank, options, keep_grads):
    handle, result = check_steps(start(**options), plain_loss, keep_grads=keep_grads)
    lossy = {name for name, codec in handle.codecs.items() if codec.name != "none"}
    assert lossy == {"first.weight", "second.weight", "branch.weight"}
    stats = handle.stats()
    share = 2 * (handle.group.size - 1) / handle.group.size
    assert stats["steps"] == 4
    assert 0.25 < stats["bytes_sent"] / stats["gradient_bytes"] / share < 0.28
    return result


@pytest.mark.parametrize("size", [2, 3])
def test_gradients_are_the_mean_and_identical(size):
    options = [{}, {"gradient_as_bucket_view": True}]
    if size == 2:
        options += [
            {"bucket_cap_mb": 0.1},
            {"static_graph": True},
            {"find_unused_parameters": True},
        ]
    first, *others = run_cases_in_one_job(
        size, check_ddp_options, [(it, size == 3) for it in options]
    )
    assert all(other == first for other in others)


def check_every_codec(rank):
    results = []
    for codec in tw.codec_names():
        model = start()
        twin, name = copy.deepcopy(model.module), "first.weight"
        thinwire.torch.compress(model, codec)
        plain_loss(model, 0, rank).backward()
        own = [mean_gradients(twin, lambda m, r: plain_loss(m, 0, r), [r])[name] for r in (0, 1)]
        got = gradients(model.module)[name]
        if not codec.startswith(
            ("eden", "lowrank")
        ):  # The other codecs use no random numbers, so the test can compute their result.
            whole = {
                "meanstd16": ":block=4096",
                "uniform8": ":block=65536",
                "quantile8": ":block=65536",
            }
            own = [
                torch.from_numpy(tw.decode(tw.encode(g, codec + whole.get(codec, "")))) for g in own
            ]
            assert got.equal(sum(own) / 2), codec
        assert (got - sum(own) / 2).norm() <= 0.8 * sum(g.norm() for g in own) / 2, codec
        results.append(tw.encode(got, "none"))
    return results


def test_every_codec_gives_the_mean_of_the_encoded_gradients():
    first, second = in_processes(2, check_every_codec)
    assert first == second


def check_policy(rank):
    model, observed, warm = start(), [], []
    later = tw.policy.per_tensor({"first.*": "int8+ef", 0: "bf16"}, otherwise="int8")
    policy = tw.policy.observe(
        lambda info: later if warm else "none",
        lambda info, codec: observed.append((info, codec.name)),
    )
    twin = copy.deepcopy(model.module)
    handle = thinwire.torch.compress(model, policy, exact=None)
    for step in range(3):
        observed.clear()
        model.zero_grad()
        plain_loss(model, step, rank).backward()
        expected = mean_gradients(twin, lambda m, r, step=step: plain_loss(m, step, r))
        for name, got in gradients(model.module).items():
            assert (1e-9 < squared_error(got, expected[name]) < 1e-3) == bool(warm)
        assert len(observed) == len(expected)
        assert {info.key: codec for info, codec in observed} == {
            name: codec.name for name, codec in handle.codecs.items()
        }
        warm.append(True)
    assert {info.role for info, _ in observed} == {"gradient"}
    return [handle.codecs[name].name for name in ("shift", "first.bias", "tiny.weight")]


def test_a_policy_is_asked_in_every_step():
    assert in_processes(2, check_policy)[0] == ["bf16", "int8+ef", "int8"]


def check_early_sending(rank, options):
    model = start(lambda: nn.Sequential(*(nn.Linear(400, 400) for _ in range(4))), **options)
    handle = thinwire.torch.compress(model, "eden2")
    for step in range(2):  # DDP rebuilds its buckets during these steps.
        model(batch(step, rank)).sum().backward()
    done = handle.group.stats()["operations"]
    # The first layer's gradient is held back until an exchange has completed.
    model.module[0].weight.register_hook(
        lambda _: eventually(lambda: handle.group.stats()["operations"] > done) and None
    )
    model(batch(2, rank)).sum().backward()


def test_gradients_are_sent_before_their_bucket_is_full():
    options = [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}]
    run_cases_in_one_job(2, check_early_sending, [(o | {"bucket_cap_mb": 25},) for o in options])


def check_sometimes_unused_branch(rank):
    def loss_of(model, step, rank):
        return model(batch(step, rank), use_branch=step != 2 and (step + rank) % 2 == 1)

    return check_steps(start(find_unused_parameters=True), loss_of)[1]


def test_parameters_unused_on_one_rank_or_on_all():
    first, second = in_processes(2, check_sometimes_unused_branch)
    assert first == second


def check_low_precision(rank, dtype):
    def loss_of(model, step, rank):
        return model(batch(step, rank).to(dtype))

    model = start(lambda: Network().to(dtype))
    return check_steps(model, loss_of, limit=3e-4, exact_limit=3e-5)[1]


def test_16_bit_models():
    first, second = run_cases_in_one_job(
        2, check_low_precision, [(torch.bfloat16,), (torch.float16,)]
    )
    assert first == second


class Assorted(nn.Module):
    """Channels-last, sparse, frozen, tied and fp64 parameters."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 32, sparse=True)
        self.convolution = nn.Conv2d(32, 512, 3).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(512, 64).requires_grad_(False)
        self.left = nn.Linear(64, 64)
        self.right = nn.Linear(64, 64)
        self.right.weight = self.left.weight
        self.wide = nn.Linear(64, 64).double()

    def forward(self, ids):
        x = self.convolution(self.table(ids).permute(0, 3, 1, 2)).mean((2, 3))
        return self.wide(self.right(self.left(self.frozen(x))).double()).square().mean()


def check_assorted_parameters(rank):
    def loss_of(model, step, rank):
        return model((batch(step, rank, (4, 5, 5)).abs() * 10).long().clamp(max=49))

    return check_steps(start(Assorted), loss_of, limit=3e-4)[1]


def test_channels_last_sparse_frozen_tied_and_fp64_parameters():
    first, second = in_processes(2, check_assorted_parameters)
    assert first == second


class Recomputed(Network):
    def forward(self, x):
        x = self.second(x)
        for _ in range(2):  # Each is a backward pass of its own, adding to the same gradient.
            x = checkpoint(self.first, x.tanh(), use_reentrant=True)
        return super().forward(x)


def check_double_accumulation(rank):
    check_steps(start(Recomputed, static_graph=True), plain_loss)


def test_a_static_graph_that_accumulates_twice():
    in_processes(2, check_double_accumulation)


class SharedGradientMemory(nn.Module):
    """The gradient of ``shift`` is the same memory that the backward of ``first`` reads later."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(400, 400)
        self.norm = nn.BatchNorm1d(400)
        self.shift = nn.Parameter(torch.randn(400 * 400))
        self.ignored = nn.Parameter(torch.ones(400))

    def forward(self, x, wait=lambda _: None):
        hidden = self.first(self.norm(x))
        hidden.register_hook(wait)
        return (NoGradient.apply(hidden, self.ignored) + self.shift.view(400, 400)).sin().sum()


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, ignored: x + ignored)
    backward = staticmethod(lambda ctx, gradient: (gradient, None))


def compare_with_plain_ddp(rank, keep_grads):
    model, plain = start(SharedGradientMemory), start(SharedGradientMemory)
    handle, kept = thinwire.torch.compress(model, "none"), []
    for step in range(5):
        done = handle.group.stats()["operations"]

        def wait(_, step=step, done=done):
            eventually(lambda: step < 2 or handle.group.stats()["operations"] > done)

        for one, arguments in ((model, (wait,)), (plain, ())):
            loss = one(batch(step, rank, (400, 400)), *arguments)
            one.zero_grad(set_to_none=not keep_grads)
            loss.backward()
        torch.testing.assert_close(gradients(model.module), gradients(plain.module))
        assert fingerprint(model.state_dict()) == fingerprint(plain.state_dict())  # The buffers.
        assert model.require_backward_grad_sync
        kept.append((model.module.shift.grad, plain.module.shift.grad))
    assert len({id(ours) for ours, _ in kept}) == (1 if keep_grads else 5)
    for ours, theirs in kept:
        torch.testing.assert_close(ours, theirs)


def test_steps_that_skip_the_buckets_give_plain_ddps_gradients_and_buffers():
    run_cases_in_one_job(2, compare_with_plain_ddp, [(False,), (True,)])


def count_bucket_copies(rank, options):
    model = start(**options)
    thinwire.torch.compress(model, "eden2")
    for step in range(3):
        model.zero_grad()
        with torch.profiler.profile() as profile:
            plain_loss(model, step, rank).backward()
    copies = sum("copy_bucket_to_grad" in event.name for event in profile.events())
    return copies, fingerprint(gradients(model.module))


def test_skipping_the_buckets_changes_no_bit():
    cases = [({},), ({"find_unused_parameters": True},)]
    (copies, direct), (more, bucketed) = run_cases_in_one_job(2, count_bucket_copies, cases)[0]
    assert (copies, more, direct) == (0, 9, bucketed)


def misuse_ddp(rank):
    def settled():
        model = start()
        thinwire.torch.compress(model, "int8")
        for step in range(2):
            plain_loss(model, step, rank).backward()
        return model

    model = settled()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3))
    assert model.require_backward_grad_sync
    model(batch(1, rank), use_branch=False).backward()
    with pytest.raises(RuntimeError, match=r"no gradient for branch\..*find_unused_parameters"):
        plain_loss(model, 2, rank)

    model = settled()
    loss = model(batch(1, rank), use_branch=False)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="twice in one step"):
        loss.backward()


def test_what_ddp_would_refuse_is_refused():
    in_processes(2, misuse_ddp)


class BackwardInsideForward(Network):
    def forward(self, x, **options):
        super().forward(x.flip(0), **options).backward()
        return super().forward(x, **options)


def check_irregular_passes(rank, options):
    """Compares with plain DDP when forward and backward passes do not simply alternate.

    Rank 0 retries a failed forward pass as two passes, and the second model calls backward inside
    its forward.
    """
    for network in (Network, BackwardInsideForward):
        model, plain = start(network, **options), start(network, **options)
        thinwire.torch.compress(model, "none")
        for step in range(4):
            for one in (model, plain):
                one.zero_grad()
                if rank == 0 and step > 1:
                    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                        one(torch.ones(3))
                    with one.no_sync():
                        plain_loss(one, step + 10, rank).backward()
                plain_loss(one, step, rank).backward()
            torch.testing.assert_close(gradients(model.module), gradients(plain.module))


def test_only_a_completed_forward_pass_starts_a_step():
    run_cases_in_one_job(2, check_irregular_passes, [({},), ({"gradient_as_bucket_view": True},)])


def check_compiled_model(rank):
    model = start()
    twin, wrapper = copy.deepcopy(model.module), torch.compile(model, backend="aot_eager")
    thinwire.torch.compress(wrapper, "none")
    for step in range(4):
        model.zero_grad()
        plain_loss(wrapper, step, rank).backward()
        expected = mean_gradients(twin, lambda m, r, step=step: plain_loss(m, step, r))
        torch.testing.assert_close(gradients(model.module), expected)


def test_a_compiled_model():
    in_processes(2, check_compiled_model)


def check_no_sync(rank):
    model = start()
    twin = copy.deepcopy(model.module)
    handle = thinwire.torch.compress(model, "int8")
    for step in range(0, 6, 2):
        model.zero_grad()
        before = handle.group.stats()["operations"]
        with model.no_sync():
            plain_loss(model, step, rank).backward()
        with torch.no_grad():
            plain_loss(model, step, rank)
        assert handle.group.stats()["operations"] == before
        plain_loss(model, step + 1, rank).backward()
        expected = mean_gradients(
            twin, lambda m, r, s=step: plain_loss(m, s, r) + plain_loss(m, s + 1, r)
        )
        for name, gradient in gradients(model.module).items():
            assert squared_error(gradient, expected[name]) < 2e-4


def test_no_sync_accumulates_and_sends_nothing():
    in_processes(2, check_no_sync)


def check_uneven_inputs(rank):
    model = start()
    thinwire.torch.compress(model, "int8")
    twin = copy.deepcopy(model.module)
    with model.join():
        for step in range(2 + 2 * rank):
            model.zero_grad()
            plain_loss(model, step, rank).backward()
    if rank == 1:
        expected = mean_gradients(twin, lambda m, r: plain_loss(m, 3, r) / 2, ranks=[1])
        assert squared_error(model.module.first.weight.grad, expected["first.weight"]) < 2e-4


def test_a_rank_that_runs_out_of_data():
    in_processes(2, check_uneven_inputs)


def check_subgroups(rank):
    dist.init_process_group("gloo")
    members = [[0, 2], [1, 3]]
    model = start(process_group=[dist.new_group(ranks) for ranks in members][rank % 2])
    twin = copy.deepcopy(model.module)
    thinwire.torch.compress(model, "none")
    plain_loss(model, 0, rank).backward()
    expected = mean_gradients(twin, lambda m, r: plain_loss(m, 0, r), members[rank % 2])
    torch.testing.assert_close(gradients(model.module), expected)
    dist.barrier()


def test_a_model_on_a_subgroup_averages_within_it():
    in_processes(4, check_subgroups)


def freeze_and_copy(rank):
    model = start(find_unused_parameters=True)
    model.module.branch.requires_grad_(False)
    check_steps(model, plain_loss)
    torch.save(model, io.BytesIO())
    assert plain_loss(copy.deepcopy(model), 0, rank) == plain_loss(model.module, 0, rank)


def test_a_model_may_be_partly_frozen_and_copied():
    in_processes(2, freeze_and_copy)


def use_different_codecs(rank):
    model = start()
    thinwire.torch.compress(model, ["int8", "eden2"][rank])
    with pytest.raises(tw.MismatchError, match=r"codec (int8|eden2).*\.weight.*codec (int8|eden2)"):
        plain_loss(model, 0, rank).backward()


def test_ranks_with_different_codecs_raise_a_mismatch():
    in_processes(2, use_different_codecs)


def check_mistakes(rank):
    model = start()
    with pytest.raises(TypeError, match="wrap the model"):
        thinwire.torch.compress(model.module)
    with pytest.raises(ValueError, match="did you mean 'eden2'"):
        thinwire.torch.compress(model, "eden22")
    with pytest.raises(ValueError, match="has 2 ranks"):
        thinwire.torch.compress(model, group=tw.local_groups(2)[0])
    with pytest.raises(TypeError, match=r"thinwire\.init"):
        thinwire.torch.compress(model, group=dist.group.WORLD)
    handle = thinwire.torch.compress(model, exact=lambda name, _: name != "shift")
    assert [name for name, codec in handle.codecs.items() if codec.name == "auto"] == ["shift"]
    with pytest.raises(RuntimeError, match="once"):
        thinwire.torch.compress(model)
    with pytest.raises(ValueError, match="another model's"):
        handle.load_state_dict(handle.state_dict() | {"streams": {"other": b""}})
    twin = copy.deepcopy(model.module)
    plain_loss(model, 0, 0).backward()
    expected = mean_gradients(twin, lambda m, r: plain_loss(m, 0, r))
    assert fingerprint(gradients(model.module)) == fingerprint(expected)

    network = nn.Sequential(nn.Linear(4, 4))
    network[0].bias.requires_grad_(False)
    delays = {"delay_all_reduce_named_params": [("0.weight", network[0].weight)]}
    with pytest.raises(ValueError, match="none to compress"):
        thinwire.torch.compress(
            start(lambda: network, **delays, param_to_hook_all_reduce=network[0].weight)
        )


def test_mistakes_are_refused_and_a_single_rank_keeps_exact_gradients():
    in_processes(1, check_mistakes)
