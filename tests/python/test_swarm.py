"""Tests averaging rounds, DHT records and state downloads between peers in one process."""

import array
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch

import thinwire as tw
from codec_cases import CODECS, ERRORS
from matrices import of_rank
from ranks import eventually, free_port, normal, squared_error
from swarms import SECRET, average_all, map_in_threads, swarm_of


@pytest.fixture(scope="module")
def three_peers():
    with swarm_of({}, {}, {"kind": "client"}) as peers:
        yield peers


def random_tensors(shape, count=3, seed=0, dtype=np.float32):
    return [normal(shape, seed + peer, dtype) for peer in range(count)]


@pytest.mark.parametrize("codec", CODECS)
def test_all_peers_get_the_same_bits_under_every_codec(three_peers, codec):
    given = random_tensors(70_001)
    xs = [x.copy() for x in given]
    reports = average_all(three_peers, xs, codec=codec, key=codec, part_bytes=20_000)
    assert xs[0].tobytes() == xs[1].tobytes() == xs[2].tobytes()
    assert squared_error(xs[0], np.mean(given, 0, np.float64)) <= 3.2 * ERRORS[codec] + 1e-13
    assert all(sorted(it.contributors) == sorted(peer.id for peer in three_peers) for it in reports)
    bound = 4 * xs[0].size * tw.Codec(codec).ratio() * 2.1 + 5000
    assert 0 < reports[2].bytes_sent < bound


@pytest.mark.parametrize("codec", ["sign+ef", "topk:fraction=0.1+ef", "lowrank:rank=4", "int8+ef"])
def test_error_feedback_delivers_the_mean_over_many_rounds(three_peers, codec):
    given, total, key = random_tensors((40, 50)), 0, f"feedback {codec}"
    for _ in range(100):
        xs = [x.copy() for x in given]
        average_all(three_peers, xs, codec=codec, key=key)
        total += xs[0]
    assert squared_error(total / 100, np.mean(given, 0)) < 0.02
    with pytest.raises(ValueError, match="give a key"):
        three_peers[0].average(xs[0], codec=codec)


@pytest.mark.parametrize("codec", ["sign+ef", "topk:fraction=0.1", "lowrank:rank=4", "threshold2"])
def test_the_error_does_not_grow_when_replies_are_differences(three_peers, codec):
    xs = random_tensors((40, 50))
    mean, errors = np.mean(xs, 0), []
    for _ in range(40):
        average_all(three_peers, xs, codec=codec, reply="difference", key=f"twice {codec}")
        errors.append(squared_error(xs[0], mean))
    assert max(errors) < 2 * errors[0]


def test_a_difference_that_overflows_is_an_error(three_peers):
    def attempt(peer, sign):
        with pytest.raises(tw.Error, match="overflows"):
            peer.average(np.float16([sign * 60_000]), reply="difference")

    map_in_threads(attempt, three_peers, [1, 1, -1])


def test_codec_state_can_be_saved(three_peers):
    def one_round():
        xs = random_tensors(3000)
        average_all(three_peers, xs, codec="sign+ef", reply_codec="none", key="saved")
        return xs[0]

    first = one_round()
    states = [peer.state_dict(key="saved") for peer in three_peers]
    second = one_round()
    for peer, state in zip(three_peers, states, strict=True):
        peer.load_state_dict(state, key="saved")
    np.testing.assert_allclose(one_round(), second, atol=1e-6)
    assert not np.allclose(first, second, atol=0.1)


@pytest.mark.parametrize("reply", ["mean", "difference"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_weighted_averaging_accepts_any_float_dtype_shape_and_strides(three_peers, dtype, reply):
    def tensors(seed):
        x = torch.from_numpy(normal((30, 40), seed, np.float64)).to(dtype)
        return {
            "turned": x.clone().T,
            "sliced": x.clone()[::2, 1:],
            "scalar": x[0, 0].clone(),
            "empty": x[:0],
        }

    given, xs = ([tensors(peer) for peer in range(3)] for _ in range(2))
    map_in_threads(
        lambda peer, own, w: peer.average(own, w, reply=reply), three_peers, xs, [1, 2, 5]
    )
    for name in given[0]:
        exact = sum(w * each[name].double() for w, each in zip([1, 2, 5], given, strict=True)) / 8
        for own in xs:
            assert own[name].dtype == dtype
            torch.testing.assert_close(
                own[name].double(), exact, rtol=0, atol=4 * torch.finfo(dtype).eps
            )


@pytest.mark.parametrize("reply", ["mean", "difference"])
def test_out_receives_the_result_and_alpha_blends_it_with_the_input(three_peers, reply):
    given, xs, outs = random_tensors(500), random_tensors(500), random_tensors(500, seed=9)
    map_in_threads(
        lambda peer, x, out: peer.average(x, reply=reply, out=out, alpha=0.25),
        three_peers,
        xs,
        outs,
    )
    for x, own, out in zip(xs, given, outs, strict=True):
        np.testing.assert_array_equal(x, own)
        np.testing.assert_allclose(out, 0.75 * own + 0.25 * np.mean(given, 0), atol=1e-6)


def test_the_replies_can_be_kept(three_peers):
    xs = random_tensors(5000)
    for report in average_all(three_peers, xs, codec="int4", part_bytes=500, keep_replies=True):
        np.testing.assert_array_equal(np.concatenate([*map(tw.decode, report.replies)]), xs[0])
    assert average_all(three_peers, xs)[0].replies == ()


def test_a_round_accepts_python_buffers_an_empty_list_and_notes(three_peers):
    xs = [array.array("f", [peer, 1]) for peer in range(3)]
    average_all(three_peers, xs)
    assert list(xs[2]) == [1, 1]
    [report, *_] = map_in_threads(lambda peer: peer.average([], note=peer.id.encode()), three_peers)
    assert [member.note.decode() for member in report.members] == list(report.contributors)


@pytest.mark.parametrize("reply", ["mean", "difference"])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_a_peer_with_non_finite_values_is_left_out_and_reported(three_peers, reply, non_finite):
    given, xs = random_tensors(5000), random_tensors(5000)
    xs[1][-1] = non_finite
    for report in average_all(three_peers, xs, reply=reply, part_bytes=4000):
        assert (report.left_out, report.weight) == ((three_peers[1].id,), 2)
    for x in xs:
        np.testing.assert_allclose(x, (given[0] + given[2]) / 2, atol=1e-6)


def test_zero_weights_change_nothing_and_large_values_do_not_overflow(three_peers):
    xs = random_tensors(10)
    assert average_all(three_peers, xs, weight=0)[0].contributors == ()
    np.testing.assert_array_equal(xs, random_tensors(10))
    xs = [np.float32([size * 1e38]) for size in (2, 3, 2.5)]
    average_all(three_peers, xs)
    np.testing.assert_allclose(xs[0], 2.5e38, rtol=1e-6)


def average_with_two_codecs(first, second):
    """Averages two tensors, each under its own codec. Returns the result and the exact mean."""
    rising = [
        np.sqrt(np.linspace(start, start + 500, 1000, dtype=np.float32)) for start in (0, 300)
    ]
    given = [[rising[peer], normal(1000, peer)] for peer in range(2)]
    a, b = ([x.copy() for x in own] for own in given)
    with swarm_of({}, {"kind": "client"}) as peers:
        policy = tw.policy.per_tensor([first, second])
        average_all(peers, [b, a], codec=policy, reply="difference", group_size=2)
    return a, np.mean(given, 0, np.float64)


def test_a_per_tensor_policy_meets_hiveminds_error_bounds():
    """The bounds come from hivemind's own test of averaging under a policy."""
    codecs = {"F": "fp16", "U": "uniform8"}
    runs = {a + b: average_with_two_codecs(codecs[a], codecs[b]) for a in "FU" for b in "FU"}
    result, exact = {name: run[0] for name, run in runs.items()}, runs["FF"][1]
    for one in result:
        for other in result:
            for i in range(2):
                assert np.allclose(result[one][i], result[other][i]) == (one[i] == other[i])
    for i in range(2):
        assert 0 < np.mean(np.square(result["FF"][i] - exact[i])) <= 1e-5
        assert 1e-5 < np.mean(np.square(result["UU"][i] - exact[i])) <= 1e-2


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ({"tensors": np.ones(5, np.float32)}, ["float32[4]", "float32[5]"]),
        ({"tensors": np.ones(4)}, ["float32[4]", "float64[4]"]),
        ({"tensors": {"b": np.ones(4, np.float32)}}, ["[float32[4]", "[b float32[4]"]),
        ({"codec": "int8"}, ["as none", "as int8"]),
        ({"part_bytes": 8}, ["65536 bytes", " 8 bytes"]),
        ({"reply": "difference"}, ["mean", "difference"]),
    ],
)
def test_peers_that_disagree_get_a_mismatch_that_shows_both_sides(theirs, words):
    def attempt(peer, options):
        with pytest.raises(tw.MismatchError) as raised:
            peer.average(**{"tensors": np.ones(4, np.float32)} | options)
        assert all(word in str(raised.value) for word in words)

    with swarm_of(2) as peers:
        map_in_threads(attempt, peers, [{}, theirs])


def test_one_mismatched_peer_does_not_stop_the_others(three_peers):
    xs = random_tensors(4)
    odd = three_peers[0].average(np.ones(5), key="odd", async_op=True)
    assert len(average_all(three_peers[1:], xs[1:], key="odd")[0].members) == 2
    with pytest.raises(tw.MismatchError):
        odd.wait()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weight": -1}, ValueError, "weight"),
        ({"weight": float("nan")}, ValueError, "weight"),
        ({"reply": "diff"}, ValueError, "'difference'"),
        ({"codec": "int9"}, ValueError, "int8"),
        ({"group_size": 0}, ValueError, "group_size"),
        ({"group_size": 2, "quorum": 3}, ValueError, "quorum"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"part_bytes": -5}, ValueError, "part_bytes"),
        ({"note": bytes(5000)}, ValueError, "note"),
        ({"reply_codec": "sign+ef"}, ValueError, "no state"),
        ({"tensors": np.arange(4)}, ValueError, "floats"),
        ({"tensors": [None]}, TypeError, "None"),
        ({"tensors": [np.ones(2)] * 2}, ValueError, "twice"),
        ({"tensors": [(whole := np.ones(9))[3:], whole[:4]]}, ValueError, "overlaps"),
        ({"tensors": np.broadcast_to(np.ones(1), 4)}, ValueError, "read-only"),
        ({"out": np.ones(5)}, ValueError, "out must"),
        ({"out": []}, ValueError, "out has 0"),
    ],
)
def test_invalid_round_options_are_refused(three_peers, options, error, message):
    with pytest.raises(error, match=message):
        three_peers[0].average(**{"tensors": np.ones(4)} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run_name": ""}, "name"),
        ({"secret": None}, "needs a secret"),
        ({"peers": ["nowhere"]}, "HOST:PORT"),
        ({"listen": "127.0.0.1:70000"}, "port"),
        ({"kind": "clint"}, "'client'"),
        ({"kind": "client"}, "needs one to dial"),
        ({"kind": "client", "peers": ["127.0.0.1:1"], "listen": "127.0.0.1"}, "cannot listen"),
        ({"bytes_per_second": -1}, "bytes_per_second"),
        ({"connections": 0}, "connections"),
    ],
)
def test_invalid_swarm_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tw.Swarm(**{"run_name": "test", "secret": SECRET} | options)


def test_joining_waits_for_its_entry_point_and_then_gives_up():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(tw.TimeoutError, match=address):
        tw.Swarm("test", SECRET, [address], timeout=0.3)

    def join(late):
        time.sleep(0.5 * late)
        return tw.Swarm("test", SECRET, **{"listen": address} if late else {"peers": [address]})

    early, late = map_in_threads(join, [False, True])
    with early, late:
        assert len(late.peers()) == 2
        with pytest.raises(tw.Error, match="cannot listen"):
            tw.Swarm("test", SECRET, listen=address)


def interrupt_the_next_wait():
    main = threading.main_thread().ident
    eventually(lambda: sys._current_frames()[main].f_code is tw.swarm.PendingRound.wait.__code__)
    os.kill(os.getpid(), signal.SIGINT)


def test_a_cancelled_interrupted_or_closed_round_leaves_the_tensors_unchanged():
    with swarm_of(2) as (peer, other):
        x = normal(10, 0)
        running = peer.average(x, async_op=True)
        with pytest.raises(ValueError, match="is running"):
            peer.average(x)
        running.cancel()
        with pytest.raises(tw.Error, match="cancelled"):
            running.wait()

        threading.Thread(target=interrupt_the_next_wait).start()
        with pytest.raises(KeyboardInterrupt):
            peer.average(x)
        assert len(average_all([peer, other], random_tensors(10, 2))[0].members) == 2

        running = peer.average(x, async_op=True)
        peer.close()
        with pytest.raises(tw.Error, match="closed"):
            running.wait()
        with pytest.raises(ValueError, match="closed"):
            peer.average(x)
        np.testing.assert_array_equal(x, normal(10, 0))
        eventually(lambda: [it.id for it in other.peers()] == [other.id])
        tw.Swarm("test", SECRET, listen=peer.address).close()


def test_peers_that_close_right_after_a_round_all_complete_it():
    def last_round(peer, x):
        with peer:
            return peer.average(x).failures

    for _ in range(10):
        with swarm_of(4) as peers:
            assert map_in_threads(last_round, peers, random_tensors(200_000, 4)) == [()] * 4


def test_a_forked_child_that_uses_the_swarm_gets_an_error_and_does_not_hang(three_peers):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            three_peers[0].peers()
        except tw.Error:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert len(three_peers[0].peers()) == 3


def test_records_merge_by_subkey_expire_and_have_a_size_limit(three_peers):
    assert three_peers[0].put("board", b"\xff\0", 600, subkey="a")
    assert three_peers[2].put("board", b"other", 600, subkey="b")
    assert not three_peers[1].put("board", b"shorter", 10, subkey="a")
    assert three_peers[1].get("board") == {"a": b"\xff\0", "b": b"other"}
    assert three_peers[2].put("board", b"brief", 0.2, subkey="c")
    eventually(lambda: three_peers[2].get("board").keys() == {"a", "b"})
    assert three_peers[0].get("peers") == {}
    with pytest.raises(ValueError, match="at most"):
        three_peers[0].put("board", bytes(70_000), 1)


def test_a_download_refuses_a_key_that_is_too_long(three_peers):
    with pytest.raises(ValueError, match="a key has at most 256 bytes"):
        three_peers[0].download_state(key="k" * 257)


def test_a_download_uses_the_highest_priority_peer_that_works():
    tensors = [normal((300, 400), 0), np.arange(5), torch.ones(3, dtype=torch.bfloat16)]
    with swarm_of({}, {"kind": "client"}, {}, {"kind": "client"}) as (
        low,
        client,
        broken,
        downloader,
    ):
        assert downloader.download_state() is None
        low.offer_state(lambda: ("low", {"steps": tensors[1]}), priority=1)
        client.offer_state(lambda: ({"step": 7}, tensors), codec="fp16", priority=2)
        broken.offer_state(lambda: 1 / 0, priority=3)
        download = downloader.download_state()
        assert (download.metadata, download.donor) == ({"step": 7}, client.id)
        assert "ZeroDivisionError" in download.failures[0]
        np.testing.assert_array_equal(download.tensors[0], tensors[0].astype(np.float16))
        assert [list(x) for x in download.tensors[1:]] == [[0, 1, 2, 3, 4], [1, 1, 1]]

        client.close()
        download = downloader.download_state()
        assert (download.metadata, list(download.tensors["steps"])) == ("low", [0, 1, 2, 3, 4])
        low.withdraw()
        eventually(lambda: sum(bool(peer.progress) for peer in downloader.peers()) == 1)
        with pytest.raises(tw.Error, match=r"no donor delivered.*ZeroDivisionError"):
            downloader.download_state()


def test_low_rank_accepts_bfloat16_and_an_invalid_call_is_not_retried(three_peers):
    asked, rounds = [], three_peers[0].stats()["rounds"]

    def failing_policy(info):
        asked.append(info)
        raise TypeError("the wrong dtype")

    xs = [torch.from_numpy(of_rank(2, (40, 90), peer)).bfloat16() for peer in range(3)]
    exact = sum(x.double() for x in xs) / 3
    with pytest.raises(TypeError, match="the wrong dtype"):
        three_peers[0].average(xs[0], codec=failing_policy, key="bf16")
    with pytest.raises(ValueError, match="floats"):
        three_peers[0].average(xs[0].int(), codec="lowrank:rank=4", key="bf16")
    assert (len(asked), three_peers[0].stats()["rounds"]) == (1, rounds)

    reports = average_all(three_peers, xs, codec="lowrank:rank=4", reply_codec="none", key="bf16")
    assert [report.failures for report in reports] == [()] * 3
    assert all(x.dtype == torch.bfloat16 and x.equal(xs[0]) for x in xs)
    assert squared_error(xs[0].double(), exact) < 1e-3
