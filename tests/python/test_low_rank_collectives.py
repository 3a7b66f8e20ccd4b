"""``lowrank`` in a group's operations, and under ``compress``."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddp_models
import test_fsdp
import thinwire as tw
import thinwire.torch
from matrices import error, harmonic, of_rank
from ranks import in_processes, in_threads, normal

SHAPE = (150, 203)
LAYOUTS = [(2, None), (3, None), (4, None), (4, 2)]


def input_of(rank, step=0, shape=SHAPE):
    return normal(shape, 10 * step + rank)


def residual_of(group, key="w", shape=SHAPE):
    record = group.state_dict()["streams"][key]
    return np.frombuffer(record, np.float32, np.prod(shape), offset=48).reshape(shape)


def assert_identical(results):
    assert len({np.asarray(result).tobytes() for result in results}) == 1


def average(group):
    inputs = (harmonic() + input_of(group.rank, step, (256, 480)) / 500 for step in range(5))
    return [group.all_reduce(x, "mean", "lowrank:rank=8", key="w") for x in inputs], group.stats()


def average_in_a_process(rank, engine):
    with tw.init(engine=engine) as group:
        return average(group)


def check_averaging(results):
    outputs, stats = zip(*results, strict=True)
    assert_identical(outputs)
    encoder = tw.Encoder("lowrank:rank=8")
    for step, got in enumerate(outputs[0]):
        noise = np.mean([input_of(rank, step, (256, 480)) for rank in range(len(results))], 0)
        assert error(got, tw.decode(encoder.encode(harmonic() + noise / 500))) < 1e-4
    assert stats[0]["bytes_sent"] < 5 * 4 * 8 * (256 + 480) * len(results)


@pytest.mark.parametrize(("size", "ranks_per_host"), LAYOUTS)
def test_all_reduce_equals_one_stream_on_the_mean(size, ranks_per_host):
    check_averaging(in_threads(size, average, ranks_per_host=ranks_per_host))


@pytest.mark.parametrize("engine", ["tcp", "shm"])
def test_all_reduce_between_processes(engine):
    check_averaging(in_processes(3, average_in_a_process, engine))


@pytest.mark.parametrize(("size", "ranks_per_host"), LAYOUTS)
@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("factors", ["fp32", "bf16", "int8", "int4"])
def test_all_reduce_outputs_and_residuals_add_up_to_the_inputs(size, ranks_per_host, op, factors):
    def body(group):
        codec = f"lowrank:rank=5,factors={factors}"
        works = [
            group.all_reduce(input_of(group.rank, step), op, codec, None, "w", True)
            for step in range(8)
        ]
        return sum(work.wait() for work in works), residual_of(group)

    outputs, residuals = zip(*in_threads(size, body, ranks_per_host=ranks_per_host), strict=True)
    assert_identical(outputs)
    inputs = sum(input_of(rank, step) for rank in range(size) for step in range(8))
    assert error(outputs[0] * (size if op == "mean" else 1) + sum(residuals), inputs) < 1e-5
    assert error(sum(residuals), inputs) > 0.3


def test_residuals_stay_bounded_where_ranks_keep_differing():
    def body(group):
        bias, norms = of_rank(2, SHAPE) * (-1) ** group.rank, []
        for step in range(600):
            group.all_reduce(bias + input_of(group.rank, step), "mean", "lowrank:rank=20", key="w")
            norms += [np.linalg.norm(residual_of(group))] if step % 200 == 199 else []
        return norms

    first, _, last = in_threads(2, body)[0]
    assert last < 1.3 * first


def test_another_codec_can_take_over_the_residuals_of_a_reduce_scatter():
    codecs = ["lowrank:rank=6", "int4+ef", "lowrank:rank=6", "sign+ef"]

    def body(group):
        slices = [
            group.reduce_scatter(input_of(group.rank, step), "sum", codec, "w")
            for step, codec in enumerate(codecs)
        ]
        return sum(slices), residual_of(group)

    slices, residuals = zip(*in_threads(2, body), strict=True)
    inputs = sum(input_of(rank, step) for rank in range(2) for step in range(len(codecs)))
    assert error(np.concatenate(slices).reshape(SHAPE) + sum(residuals), inputs) < 1e-5


def test_with_quantised_factors_ranks_that_differ_do_not_drift_apart():
    def body(group):
        x = of_rank(2, SHAPE) + of_rank(2, SHAPE, seed=7) * (-1) ** group.rank
        for _ in range(300):
            result = group.all_reduce(
                x, "mean", "lowrank:rank=6,factors=int8", key="w", out=np.empty_like(x)
            )
        return error(result, of_rank(2, SHAPE))

    assert in_threads(2, body)[0] < 0.1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_and_strides(dtype):
    def body(group):
        x = torch.from_numpy(of_rank(2, (40, 90), group.rank)).to(dtype).view(40, 10, 3, 3)
        result = group.all_reduce(
            x.to(memory_format=torch.channels_last), "sum", "lowrank:rank=4", key="w"
        )
        assert result.dtype == dtype
        assert group.stats()["bytes_sent"] < 3000  # The first dimension makes the rows.
        return result.double().reshape(40, 90)

    results = in_threads(2, body)
    assert_identical(results)
    assert error(results[0], of_rank(2, (40, 90), 0) + of_rank(2, (40, 90), 1)) < 0.02


@pytest.mark.parametrize(("shape", "exact"), [((4000,), True), ((16, 16), True), ((17, 17), False)])
def test_a_tensor_is_factored_only_if_that_saves_over_half(shape, exact):
    [result, _] = in_threads(
        2, lambda g: g.all_reduce(input_of(g.rank, 0, shape), codec="lowrank:rank=4", key="w")
    )
    assert (result == input_of(0, 0, shape) + input_of(1, 0, shape)).all() == exact


def test_the_warm_up_is_exact_and_resumes_where_it_was():
    def body(group):
        exact = []
        for _ in range(4):
            group.load_state_dict(group.state_dict())
            result = group.all_reduce(input_of(group.rank), codec="lowrank:warmup=2", key="w")
            exact.append((result == input_of(0) + input_of(1)).all())
        return exact

    assert in_threads(2, body) == [[True, True, False, False]] * 2


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("factors", ["fp32", "int4"])
def test_an_overflow_on_one_rank_shows_on_all_and_leaves_no_trace(size, factors):
    def body(group):
        def reduce(x):
            return group.all_reduce(x, codec=f"lowrank:factors={factors}", key="w")

        assert not reduce(np.zeros(SHAPE, np.float32)).any()
        assert reduce(input_of(group.rank)).any()
        before, x = group.state_dict(), input_of(group.rank)
        x[77, 5] = np.inf if group.rank == 1 else 0
        assert np.isnan(reduce(x)).all()
        assert group.state_dict() == before
        assert np.isfinite(reduce(input_of(group.rank))).all()

    in_threads(size, body)


def test_lowrank_mistakes_are_refused_before_any_traffic():
    def body(group):
        x = input_of(group.rank)
        group.all_reduce(x, codec="lowrank", key="w")
        before = group.state_dict()
        for options, message in [
            ({"codec": "lowrank:feedback=off"}, "name this one with a key"),
            ({"codec": "lowrank", "key": "v", "op": "max"}, "sum or a mean"),
            ({"codec": "lowrank", "key": "v", "reply_codec": "int8"}, "whole reduction"),
            ({"codec": "int8", "key": "v", "reply_codec": "lowrank"}, "whole reduction"),
            ({"key": "v", "local_codec": "lowrank"}, "whole reduction"),
            ({"codec": "lowrank:columns=11", "key": "v"}, "whole rows"),
            ({"codec": "lowrank:columns=150", "key": "w"}, "'w' is for a matrix of 150 x 203"),
        ]:
            with pytest.raises(ValueError, match=message):
                group.all_reduce(x, **options)
        assert group.state_dict() == before
        group.all_reduce(x, codec="lowrank", key="w")

    in_threads(2, body)


def mismatch_message(rank, codecs, seeds):
    with pytest.raises(tw.MismatchError) as caught:
        tw.init(seed=seeds[rank]).all_reduce(input_of(rank), codec=codecs[rank], key="w")
    return str(caught.value)


@pytest.mark.parametrize(
    ("codecs", "seeds", "words"),
    [
        (["lowrank:rank=2", "lowrank:rank=3"], [0, 0], ["rank=2", "rank=3"]),
        (["lowrank"] * 2, [4, 5], ["seed 4", "seed 5"]),
    ],
)
def test_a_different_matrix_rank_or_seed_raises_a_mismatch(codecs, seeds, words):
    for message in in_processes(2, mismatch_message, codecs, seeds):
        assert all(word in message for word in words)


@pytest.mark.parametrize(("size", "ranks_per_host"), LAYOUTS)
def test_reduce_scatter_gives_slices_of_the_all_reduce_whatever_shares_the_call(
    size, ranks_per_host
):
    shapes = [SHAPE, (999,), (31, 7, 50), (0, 4)]

    def body(group):
        for step in range(3):
            xs = [input_of(group.rank, step, shape) for shape in shapes]
            slices = group.reduce_scatter(xs, "mean", "lowrank:rank=4", "s")
            for number, (x, got) in enumerate(zip(xs, slices, strict=True)):
                whole = group.all_reduce(x, "mean", "lowrank:rank=4", key=number).ravel()
                length = -(-whole.size // size)
                np.testing.assert_array_equal(got, whole[group.rank * length :][:length])

    in_threads(size, body, ranks_per_host=ranks_per_host)


@pytest.mark.parametrize("codec", ["lowrank", "lowrank:rank=3,factors=int8,warmup=1"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_send_gives_what_an_encoder_would(codec, dtype):
    inputs, scales = normal((4, 6, 25, 203), 0, dtype), [1, 1, 4, 2]

    def body(group):
        if group.rank > 0:
            return [group.recv(np.empty_like(x), 0) for x in inputs]
        works = [
            group.send(x, dst, codec, "a", async_op=True, loss_scale=scale)
            for x, scale in zip(inputs, scales, strict=True)
            for dst in (1, 2)
        ]
        return [work.wait() for work in works]

    encoder = tw.Encoder(codec)
    expected = [
        tw.decode(encoder.encode(x, loss_scale=s)) for x, s in zip(inputs, scales, strict=True)
    ]
    assert_identical([expected, *in_threads(3, body)[1:]])


def test_factors_may_be_larger_than_any_message():
    x = np.ones((4_300_000, 3), np.float32)
    _, got = in_threads(
        2, lambda g: g.recv(np.empty_like(x), 0) if g.rank else g.send(x, 1, "lowrank:rank=1", "a")
    )
    assert error(got, x) < 0.01


def through_encoders(inputs, codec="lowrank:rank=3"):
    encoder = tw.Encoder(codec)
    return [tw.decode(encoder.encode(x)) for x in inputs]


@pytest.mark.parametrize(("size", "ranks_per_host"), LAYOUTS)
def test_broadcast_all_gather_and_all_to_all_give_what_an_encoder_would(size, ranks_per_host):
    def body(group):
        rank, codec, results = group.rank, "lowrank:rank=3", []
        for step in range(2):
            results.append(
                (
                    group.broadcast(input_of(rank, step), 1, codec, "b"),
                    group.all_gather(input_of(rank, step), codec, "g"),
                    group.all_to_all(input_of(rank, step, (size, 40, 50)), codec, "a"),
                )
            )
        return results[-1]

    def second_output(rank, shape=SHAPE, piece=...):
        return through_encoders(input_of(rank, step, shape)[piece] for step in range(2))[1]

    for rank, results in enumerate(in_threads(size, body, ranks_per_host=ranks_per_host)):
        assert_identical([results[0], second_output(1)])
        assert_identical([results[1], [second_output(other) for other in range(size)]])
        assert_identical(
            [results[2], [second_output(other, (size, 40, 50), rank) for other in range(size)]]
        )


def test_all_gather_and_all_to_all_take_uneven_sizes():
    rows, codec = [0, 2, 300], "lowrank:rank=3,feedback=off"

    def body(group):
        x = of_rank(3, (302, 90), group.rank)
        gathered = group.all_gather(x[: rows[group.rank]], codec, "g", sizes=rows)
        exchanged = group.all_to_all(x, codec, "a", sizes=rows)
        return gathered, exchanged, group.stats()["bytes_sent"]

    inputs = [of_rank(3, (302, 90), rank) for rank in range(3)]
    results = in_threads(3, body)
    for gathered, _, sent in results:
        assert (
            error(gathered, np.concatenate([x[:n] for x, n in zip(inputs, rows, strict=True)]))
            < 1e-4
        )
        assert sent < 20_000
    assert results[0][1].shape == (0, 90)
    assert error(results[2][1], np.concatenate([x[2:] for x in inputs])) < 1e-4


def check_ddp(rank, bucket_cap_mb):
    """A batch of 8 on 2 ranks makes gradients of rank 16."""
    model = ddp_models.start(bucket_cap_mb=bucket_cap_mb)
    twin = copy.deepcopy(model.module)
    handle = thinwire.torch.compress(model, "lowrank:rank=4,warmup=1")
    encoders = {name: tw.Encoder(codec) for name, codec in handle.codecs.items()}
    for step in range(5):
        model.zero_grad()
        ddp_models.plain_loss(model, step, rank).backward()
        got = ddp_models.gradients(model.module)
        means = ddp_models.mean_gradients(
            twin, lambda m, r, step=step: ddp_models.plain_loss(m, step, r)
        )
        for name, mean in means.items():
            assert error(got[name], tw.decode(encoders[name].encode(mean))) < 1e-3, (step, name)
        assert (error(got["first.weight"], means["first.weight"]) > 0.1) == (step > 0)
    return ddp_models.fingerprint(got)


def test_ddp_with_any_number_of_buckets():
    results = [result for size in (25, 0.1) for result in in_processes(2, check_ddp, size)]
    assert all(result == results[0] for result in results)


def resume_after_an_overflow(rank):
    def train(steps, saved=None, poisoned=None):
        model = ddp_models.start(lambda: nn.Sequential(nn.Linear(400, 90), nn.Linear(90, 400)))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        handle = thinwire.torch.compress(model, "lowrank:rank=2", scaler=scaler)
        if saved:
            state = torch.load(io.BytesIO(saved), weights_only=True)
            model.load_state_dict(state["model"])
            handle.load_state_dict(state["thinwire"])
        for step in steps:
            for overflows in [True] * (step == poisoned) + [False]:
                optimizer.zero_grad()
                hook = model.module[0].weight.register_hook(
                    lambda g, on=overflows and rank: g * np.inf if on else g
                )
                scaler.scale(model(ddp_models.batch(step, rank)).square().mean()).backward()
                hook.remove()
                scaler.step(optimizer)
                scaler.update()
        torch.save(
            {"model": model.state_dict(), "thinwire": handle.state_dict()}, file := io.BytesIO()
        )
        return ddp_models.fingerprint(model.state_dict()), file.getvalue()

    uninterrupted, _ = train(range(6))
    assert train(range(3, 6), train(range(3), poisoned=2)[1])[0] == uninterrupted


def test_ddp_skips_an_overflow_and_resumes_bit_for_bit():
    in_processes(2, resume_after_an_overflow)


def check_fsdp(rank):
    model, twin = test_fsdp.start()
    handle = thinwire.torch.compress(model, "lowrank:rank=4")
    test_fsdp.errors_after(model, twin, [0])
    for layer in (0, 2):
        expected = tw.decode(tw.encode(twin[layer].weight.grad, "lowrank:rank=4", seed=0))
        assert error(model[layer].weight.grad.full_tensor(), expected) < 1e-3
    stats = handle.stats()
    assert stats["bytes_sent"] < 0.15 * stats["gradient_bytes"]
    dist.barrier()


def test_fsdp_factors_each_parameter_in_its_own_shape():
    in_processes(3, check_fsdp)
