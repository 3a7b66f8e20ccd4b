"""Codecs that are written in Python.

The reference is the built-in ``bf16``, whose bits a codec in NumPy must match in every pattern.
Each test runs in processes of its own, because a registered name stays for good.
"""

import copy
import gc
import json
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import ddp_models
import reference
import thinwire as tw
import thinwire.torch
from commands import run_command
from ranks import in_processes, in_threads, normal, squared_error
from ranks import thinwire as thinwire_command
from stores import with_store
from swarms import average_all, map_in_threads, swarm_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "ternary.py"
COUNT = 3 * 65536 - 5
"""Three ranks divide this in the same way under both codecs."""
POISON = 1024


class CodecBugError(Exception):
    pass


class Truncate(tw.CustomCodec):
    """bfloat16. A method that is named in ``fails`` raises if it meets a value near `POISON`."""

    def __init__(self, fails=""):
        self.fails = fails

    def encoded_size(self, count):
        return 2 * count

    def encode(self, values, seed):
        assert values.any()
        assert np.isfinite(values).all()
        if self.fails == "encode" and np.isclose(values, POISON, atol=8).any():
            raise CodecBugError("cannot encode")
        return values.astype(ml_dtypes.bfloat16).view(np.uint16)

    def decode(self, data, count, seed):
        values = np.frombuffer(data, ml_dtypes.bfloat16).astype(np.float32)
        if self.fails == "decode" and np.isclose(values, POISON, atol=8).any():
            raise CodecBugError("cannot decode")
        return values


class RandomHalf(tw.CustomCodec):
    """Sends twice every other value, from a position that only the seed tells the receiver."""

    def encoded_size(self, count):
        return 4 * ((count + 1) // 2)

    def encode(self, values, seed):
        return torch.from_numpy(2 * np.append(values, [0, 0])[seed % 2 :: 2]).float()[
            : (len(values) + 1) // 2
        ]

    def decode(self, data, count, seed):
        values = np.zeros(count + 2)
        sent = np.frombuffer(data, np.float32)
        values[seed % 2 :: 2][: len(sent)] = sent
        return values[:count]


def register(fails=""):
    tw.register_codec("mine", codec := Truncate(fails))
    tw.set_num_threads(3)
    return codec


def poisoned(shape, seed):
    """The poison is in the last block, so that the codec fails after it has done other work."""
    x = normal(shape, seed)
    x.flat[-1] = POISON
    return x


def check_tensors(_):
    register()
    assert tw.codec_names()[-1] == "mine"
    assert tw.Codec("mine:block=65536").name == "mine"
    assert tw.Codec("mine").ratio() == pytest.approx(0.5, rel=1e-3)
    for codec in ("mine", "mine:block=256"):
        for x in (normal((), 0), normal((0, 3), 0), normal(COUNT, 0), normal((70, 999), 1).T):
            for typed in (x, x.astype(np.float16), x.astype(np.float64), x.astype(np.int32)):
                data = tw.encode(typed, codec)
                assert len(data) == tw.encoded_size(typed, codec)
                np.testing.assert_array_equal(
                    tw.decode(data), tw.decode(tw.encode(typed, "bf16")), strict=True
                )

    x = np.concatenate([np.zeros(256), np.full(256, np.inf), [1, 2, 3]]).astype(np.float32)
    data = tw.encode(x, "mine:block=256")
    np.testing.assert_array_equal(tw.decode(data), np.where(np.isinf(x), np.nan, x))
    tail = bytes.fromhex("803f 0040 4040 00 01")
    assert reference.split(data)[1] == bytes(520) + bytes(519) + b"\2" + tail

    ours, built_in = tw.Encoder("mine+ef:bits=16"), tw.Encoder("bf16+ef:bits=16")
    for x in normal((3, COUNT), 2):
        np.testing.assert_array_equal(tw.decode(ours.encode(x)), tw.decode(built_in.encode(x)))

    tw.register_codec("mine", RandomHalf())
    x = normal(1025, 3)
    decoded = [tw.decode(tw.encode(x, "mine:block=256", seed=seed)) for seed in range(200)]
    assert all(((y == 0) | (y == 2 * x)).all() for y in decoded)
    assert squared_error(np.mean(decoded, 0), x) < 0.02
    assert len({tuple(y[:1024:256] == 0) for y in decoded}) == 16  # Each block has its own seed.
    return tw.encode(x, "mine")


def test_tensors_are_encoded_and_only_the_name_is_stored():
    [data] = in_processes(1, check_tensors)
    with pytest.raises(tw.DecodeError, match="unknown codec 'mine'"):
        tw.decode(data)


def check_mistakes(_):
    for name in ("", "Mine", "1st", "_x", "a:b", "a+b", "x" * 33, "é", "int8", "auto"):
        with pytest.raises(ValueError, match="name"):
            tw.register_codec(name, Truncate())
    for name, codec in ((3, Truncate()), ("mine", Truncate), ("mine", object())):
        with pytest.raises(TypeError):
            tw.register_codec(name, codec)

    def with_method(method, result):
        codec = Truncate()
        setattr(codec, method, lambda *_: result)
        tw.register_codec("mine", codec)
        return tw.decode(tw.encode(normal(4, 0), "mine"))

    for size, error in ((-1, ValueError), (10**6, ValueError), (2.0, TypeError)):
        with pytest.raises(error):
            with_method("encoded_size", size)
    assert "mine" not in tw.codec_names()
    with pytest.raises(ValueError, match=r"returned 3 bytes for 4 values, but encoded_size\(4\)"):
        with_method("encode", b"abc")
    with pytest.raises(ValueError, match="returned 5 values, not 4"):
        with_method("decode", np.ones(5))
    for method in ("encode", "decode"):
        with pytest.raises(TypeError, match=f"{method} returned NoneType"):
            with_method(method, None)
    with pytest.raises(ValueError, match=r"did you mean 'mine'.* needs register_codec"):
        tw.Codec("minne")
    with pytest.raises(ValueError, match="power of two"):
        tw.Codec("mine:block=100")
    with pytest.raises(ValueError, match="hivemind"):
        tw.hivemind.dumps(normal(4, 0), "mine")


def test_a_mistake_in_a_codec_gets_a_clear_error():
    in_processes(1, check_mistakes)


def exchanges(group, codec):
    """Yields the result of each pattern in a group."""
    x, size = normal(COUNT, group.rank), group.size
    for _ in range(2):
        yield group.all_reduce(x.copy(), "mean", f"{codec}+ef", key=codec)
    yield group.all_reduce(x.copy(), "sum", codec)
    yield group.reduce_scatter([x], "mean", codec)[0]
    yield group.all_gather(x, codec)
    yield group.broadcast(x.copy(), 1, codec)
    yield group.all_to_all(normal((size, 70_000), group.rank), codec)
    sending = group.send(x, (group.rank + 1) % size, codec, async_op=True)
    yield group.recv(np.empty_like(x), (group.rank - 1) % size)
    sending.wait()

    gossip = tw.Gossip(group, tw.topology.ring(size))
    yield gossip.average(x.copy(), codec=codec, key=codec)
    window = gossip.window(codec, shared := x.copy())
    for _ in range(2):  # The first put is exact.
        shared *= 1.5
        window.put(shared, codec=codec)
        group.barrier()
        window.update()
        group.barrier()
    yield shared
    window.free()

    with tw.ParameterStore(group, shard_above=1000) as store:
        table = normal((700, 300), group.rank)
        store.init("w", table)
        store.set_optimizer("sgd", lr=0.5)
        store.set_codec(f"{codec}+ef")
        for _ in range(2):
            yield store.pushpull("w", table.copy(), pull_codec=codec)
        store.push_rows("w", [5, 600], table[:2])
        yield store.pull_rows("w", [5, 6, 600], codec)[1]


def check_exchanges(_):
    register()
    with tw.init() as group:
        ours, built_in = list(exchanges(group, "mine")), list(exchanges(group, "bf16"))
        for number, pair in enumerate(zip(ours, built_in, strict=True)):
            np.testing.assert_array_equal(*pair, f"exchange {number}")
        return len(ours)


def test_collectives_gossip_windows_and_the_store_match_a_built_in_codec():
    assert in_processes(3, check_exchanges) == [13] * 3


def check_training(rank):
    # The name begins as a built-in codec's does, which must not make it count as one.
    tw.register_codec("topk_bf16", Truncate())

    def train(codec, local_steps):
        model = ddp_models.start()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        handle = thinwire.torch.compress(model, codec, optimizer=optimizer, local_steps=local_steps)
        for step in range(6):
            optimizer.zero_grad()
            ddp_models.plain_loss(model, step, rank).backward()
            optimizer.step()
        handle.sync()
        return ddp_models.fingerprint(model.state_dict())

    for suffix, local_steps in (("", 1), ("+ef", 1), ("", 2)):
        ours = train(f"topk_bf16{suffix}", local_steps)
        assert ours == train(f"bf16{suffix}", local_steps)
        assert ours != train("none", local_steps)
    return ours


def test_compress_matches_a_built_in_codec():
    first, second = in_processes(2, check_training)
    assert first == second


def check_swarm(_):
    register()
    inputs = [[normal(COUNT, peer)] for peer in range(3)]
    with swarm_of(3) as peers:
        for codec in ("mine", "mine+ef"):
            tensors = copy.deepcopy(inputs)
            average_all(peers, tensors, codec=codec, key="w", group_size=3, min_group_size=3)
            assert all(np.array_equal(own, tensors[0]) for own in tensors)
            assert 1e-6 < squared_error(tensors[0], np.mean(inputs, 0)) < 1e-5


def test_a_swarm_averages():
    in_processes(1, check_swarm)


def fail_in_a_group(rank, method, pattern):
    register(method if rank == 1 else "")
    with tw.init() as group:
        exchange = tw.Gossip(group).average if pattern == "gossip" else group.all_reduce
        options = {"codec": "mine" if pattern == "gossip" else "mine+ef", "key": "w"}
        exchange(np.zeros(COUNT, np.float32), **options)
        before = group.state_dict()["streams"]
        try:
            exchange(poisoned(COUNT, rank), **options)
            group.barrier()
        except (CodecBugError, tw.PeerLostError) as error:
            assert rank == 0 or group.state_dict()["streams"] == before
            return type(error), str(error)
    return None


@pytest.mark.parametrize("method", ["encode", "decode"])
@pytest.mark.parametrize("pattern", ["all_reduce", "gossip"])
def test_an_exception_reaches_its_caller_and_the_other_rank(method, pattern):
    (kind, message), own = in_processes(2, fail_in_a_group, method, pattern)
    assert own == (CodecBugError, f"cannot {method}")
    assert kind is tw.PeerLostError
    assert f"rank 1 left: the codec 'mine' failed to {method}: CodecBugError" in message


def fail_in_backward(rank):
    codec = register()
    thinwire.torch.compress(model := ddp_models.start(), "mine")
    ddp_models.plain_loss(model, 0, rank).backward()
    if rank == 1:
        codec.encode = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError if rank else tw.PeerLostError):
        ddp_models.plain_loss(model, 1, rank).backward()


def test_an_exception_reaches_backward():
    in_processes(2, fail_in_backward)


def fail_on_a_worker(_, method):
    register(method)

    def body(store, fails):
        store.init("w", np.zeros((700, 300), np.float32))
        store.set_codec("mine+ef")
        for step in range(2):
            if fails and store.rank == 1:
                with pytest.raises(CodecBugError):
                    store.push("w", poisoned((700, 300), 9))
            store.push("w", normal((700, 300), (step, store.rank)))
        return store.pull("w")

    np.testing.assert_array_equal(*(with_store(2, lambda it, f=f: body(it, f)) for f in (0, 1)))


@pytest.mark.parametrize("method", ["encode", "decode"])
def test_a_push_that_fails_sends_nothing_and_keeps_its_residual(method):
    in_processes(1, fail_on_a_worker, method)


def fail_on_a_server(rank, mode, fault):
    if rank == 1 or fault == "decode":
        register("" if rank else "decode")
    with tw.init() as group:
        store = tw.ParameterStore(group, mode, shard_above=1000)
        store.init("w", np.zeros((700, 300), np.float32))
        store.set_optimizer("add")
        gradient = normal((700, 300), rank)
        gradient[::100] = POISON
        if rank == 1 or mode == "sync":
            with pytest.raises(tw.Error, match="rank 0, a server of key 'w'") as failure:
                store.pushpull("w", gradient, "mine" if rank else "none")
            assert mode == "async" or fault in str(failure.value)
        group.barrier()  # Neither rank has had to leave for the other to learn of the failure.
        if rank == 0 and mode == "async":
            np.testing.assert_array_equal(store.pushpull("w", gradient.copy()), gradient)
        group.barrier()


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("fault", ["decode", "unknown codec 'mine'"])
def test_a_failure_on_a_server_reaches_every_call_that_would_wait(mode, fault):
    in_processes(2, fail_on_a_server, mode, fault)


def fail_for_one_destination(_):
    register()
    tw.register_codec("broken", broken := Truncate())

    def body(group):
        gossip = tw.Gossip(group, tw.topology.fully_connected(3))
        window = gossip.window("w", x := normal(1000, group.rank))
        window.put(x, codec="mine")
        if group.rank == 0:
            window.put(x, codec="broken")  # This also measures the codec's rate.
            broken.encode = lambda *_: 1 / 0
            with pytest.raises(ZeroDivisionError):
                window.put(2 * x, codec={1: "mine", 2: "broken"})
        window.put(x, codec="mine")
        group.barrier()
        return window.update()

    expected = np.mean([normal(1000, rank) for rank in range(3)], 0)
    assert all(squared_error(result, expected) < 1e-5 for result in in_threads(3, body))


def test_a_window_goes_on_after_a_put_has_failed():
    in_processes(1, fail_for_one_destination)


def fail_in_a_reducer(_):
    """Only the mean has the poison, and only the first peer reduces."""
    register("encode")
    tensors = [np.float32([POISON + 64]), np.float32([POISON - 64])]

    with swarm_of({}, {"kind": "client"}) as (reducer, client):
        waiting = client.average([tensors[0]], codec="mine", min_group_size=2, async_op=True)
        with pytest.raises(CodecBugError):
            reducer.average([tensors[1]], codec="mine", min_group_size=2)
        waiting.cancel()
    assert tensors == [POISON + 64, POISON - 64]


def test_an_exception_in_a_reducer_reaches_that_peer():
    in_processes(1, fail_in_a_reducer)


def fail_in_a_swarm(_, method):
    register(method)
    inputs = [poisoned(COUNT, 0), normal(COUNT, 1), normal(COUNT, 2)]
    tensors = copy.deepcopy(inputs)

    def average(peer, x):
        try:
            return peer.average([x], codec="mine+ef", key="w", group_size=3, min_group_size=2)
        except CodecBugError as error:
            return error

    with swarm_of(3) as peers:
        failure, *reports = map_in_threads(average, peers, tensors)
    assert isinstance(failure, CodecBugError)
    assert [len(report.members) for report in reports] == [2, 2]
    np.testing.assert_array_equal(tensors[0], inputs[0])
    assert squared_error(tensors[1], np.mean(inputs[1:], 0)) < 1e-5


@pytest.mark.parametrize("method", ["encode", "decode"])
def test_a_swarm_goes_on_without_the_peer_whose_codec_fails(method):
    in_processes(1, fail_in_a_swarm, method)


def wait_while_a_codec_runs(_):
    """Each of these calls waits, with the GIL held, for a thread that needs the GIL."""
    register()

    def body(group):
        window = tw.Gossip(group).window("w", normal(10, 0))
        store = tw.ParameterStore(group)
        store.init("w", normal(10, 0))
        done = threading.Event()
        watcher = threading.Thread(target=lambda: [group.stats() for _ in iter(done.is_set, True)])
        watcher.start()
        works = [group.all_reduce(normal(COUNT, 0), codec="mine:block=256", async_op=True)]
        while not works[0].done():
            window.state_dict(), store.state_dict()
        for _ in range(20):
            works.append(group.all_reduce(normal(9000, 0), codec="mine:block=256", async_op=True))
        del window
        gc.collect()
        done.set()
        watcher.join()
        return np.concatenate([work.wait() for work in works])

    np.testing.assert_array_equal(*in_threads(2, body))


def test_calls_that_wait_for_the_event_loop_do_not_deadlock():
    in_processes(1, wait_while_a_codec_runs)


def drop_a_cycle_before_a_codec_runs(_):
    """The codec allocates enough to start the collector, if that were allowed."""
    codec = register()
    codec.decode = lambda data, count, seed: np.zeros(len([[] for _ in range(count)]))
    tw.set_num_threads(1)
    groups = tw.local_groups(2)
    cycle = map_in_threads(lambda group: tw.Gossip(group).window("w", normal(10, 0)), groups)
    gc.collect()
    cycle.append(cycle)
    del cycle
    map_in_threads(lambda group: group.all_reduce(normal(COUNT, 0), codec="mine"), groups)
    assert gc.isenabled()


def test_the_garbage_collector_does_not_run_on_the_event_loop():
    in_processes(1, drop_a_cycle_before_a_codec_runs)


def test_a_process_exits_while_its_codec_runs(tmp_path):
    (script := tmp_path / "leave.py").write_text(
        f"{EXAMPLE.read_text()}\n"
        "group = tw.init()\n"
        "group.all_reduce(np.ones(2**24, np.float32), codec='ternary:block=256', async_op=True)\n"
    )
    done = thinwire_command("run", "-n", 2, script)
    assert done.returncode == 0, done.stderr


def test_the_commands_import_a_codec():
    assert len(EXAMPLE.read_text().splitlines()) < 30
    options = f"--import {EXAMPLE} --codec ternary --json"
    [(output, _)] = in_processes(1, run_command, f"codecs {options}")
    [row] = json.loads(output)["codecs"]
    assert row["bits_per_value"] == pytest.approx(2, abs=0.01)
    assert row["relative_squared_error"] == pytest.approx(0.19, abs=0.01)

    line = f"bench --link none --size 1MiB --collective all_reduce --rounds 1 {options}"
    [(output, _)] = in_processes(1, run_command, line)
    rows = {row["name"]: row for row in json.loads(output)["sections"][0]["results"]}
    assert rows["ternary"]["error"] == pytest.approx(0.19, abs=0.01)


@pytest.mark.parametrize("name", ["missing.py", "missing", "json.py"])
def test_a_module_that_cannot_be_imported_is_named(name):
    done = thinwire_command("codecs", "--import", name)
    assert done.returncode == 2
    assert f"cannot import {name}" in done.stderr
