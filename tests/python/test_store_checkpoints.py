"""Tests saving a store and loading it, also on other servers."""

import os
import stat
import struct
import threading

import numpy as np
import pytest

import thinwire as tw
from ranks import DEADLINE, normal
from stores import with_store

SHAPE = (700, 300)


def train(store, steps, codec):
    for step in steps:
        store.push("w", normal(SHAPE, (step, store.rank)), codec)
        store.push_rows(7, [step, 600 + store.rank], normal((2, 300), step, np.float16), codec)
        seen = store.pull("w", codec=codec)
    return np.concatenate([seen, store.pull("w"), store.pull(7)])


def init_keys(store):
    store.init(["w", 7, "count"], [normal(SHAPE, 0), normal(SHAPE, 1, np.float16), np.array(5)])
    store.set_optimizer("adam", lr=0.1, amsgrad=True)
    store.set_optimizer("sgd", lr=1e-4, momentum=0.9, dampening=0.5, keys=7)


@pytest.mark.parametrize("codec", ["none", "eden2", "int4+ef"])
def test_with_other_servers_a_resumed_run_equals_an_unbroken_one(codec, tmp_path):
    def unbroken(store):
        init_keys(store)
        train(store, range(3), codec)
        if store.rank == 2:
            store.save(tmp_path / "store")
        return store.state_dict(), train(store, range(3, 6), codec)

    def resumed(store):
        store.load(tmp_path / "store")
        assert (store.keys(), store.pull("count")) == (["count", "w", 7], 5)
        with pytest.raises(ValueError, match="load each rank's own"):
            store.load_state_dict(states[store.rank - 1])
        store.load_state_dict(states[store.rank])
        return train(store, range(3, 6), codec)

    states, expected = zip(*with_store(3, unbroken, shard_above=0), strict=True)
    assert np.array_equal(with_store(3, resumed, servers=[0, 2], shard_above=0), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_loading_rolls_a_running_store_back(tmp_path):
    def body(store):
        init_keys(store)
        store.save(tmp_path / "store")
        first = train(store, range(2), "none")
        store.init("other", np.ones(1))
        store.set_optimizer("add")
        store.push("count", np.array(1), step=5)
        store.load(tmp_path / "store")
        store.push("count", np.array(2), step=5)
        assert (store.pull("count"), store.pushpull("other", np.ones(1))) == (9, 3)
        return np.array_equal(train(store, range(2), "none"), first)

    assert all(with_store(2, body))


def test_periodic_checkpoints_fall_between_steps(tmp_path):
    def body(store):
        store.init(["a", "b"], [np.zeros(1), np.zeros(1)])
        store.set_optimizer("add")
        store.save_every(tmp_path / "store", 3)
        for _ in range(8):
            store.push(["a", "b"], [np.ones(1), np.ones(1)])
        store.load(tmp_path / "store")
        return np.ravel(store.pull(["a", "b"])).tolist()

    assert with_store(2, body) == [[12, 12]] * 2


def test_a_checkpoint_during_async_pushes_has_consistent_values_and_optimizer_state(tmp_path):
    pushing, saved = threading.Event(), threading.Event()
    ones = np.ones((2000, 300), np.float32)

    def body(store):
        store.init("w", 0 * ones)
        store.set_optimizer("sgd", lr=1, momentum=1)
        while store.rank and not saved.is_set():
            store.push("w", ones)
            pushing.set()
        assert pushing.wait(DEADLINE)
        for number in range(4 * (store.rank == 0)):
            store.save(tmp_path / str(number))
        saved.set()

    def resume(store):
        for number in range(4):
            store.load(tmp_path / str(number))
            [value] = np.unique(before := store.pull("w"))
            [momentum] = np.unique(before - store.pushpull("w", 0 * ones))
            assert -value == momentum * (momentum + 1) / 2

    with_store(3, body, "async", shard_above=0)
    with_store(1, resume)


def test_save_treats_its_path_as_a_plain_write_does(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk/hop")
    (tmp_path / "disk" / "hop").symlink_to("not yet there")
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "plain").touch()
    modes = {"private": 0o600, "shared": 0o666, "n" * 255: 0o640}
    for name, mode in modes.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)

    def body(store):
        store.init("w", normal(50, 0))
        for name in ("new", "link", "link", *modes):
            store.save(tmp_path / name)
        for name in ("loop", "disk"):
            with pytest.raises(tw.Error, match="cannot write"):
                store.save(tmp_path / name)
        reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
        with os.fdopen(reader, "rb") as pipe:
            store.save(tmp_path / "pipe")
            return pipe.read()

    [piped] = with_store(1, body)
    for name in ("new", "disk/not yet there", *modes):
        assert (tmp_path / name).read_bytes() == piped != b""
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "pipe").is_fifo()
    modes["new"] = stat.S_IMODE((tmp_path / "plain").stat().st_mode)
    assert {name: stat.S_IMODE((tmp_path / name).stat().st_mode) for name in modes} == modes
    assert not list(tmp_path.rglob("*.partial"))


def test_save_keeps_a_files_owner_and_access_list(tmp_path):
    (path := tmp_path / "shared").touch()
    # A POSIX ACL in Linux's encoding: owner, user 1234, group, mask and others.
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no access lists")
    owner = (1235, 1236) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)

    with_store(1, lambda store: (init_keys(store), store.save(path)))
    assert path.stat().st_size > 0
    assert (path.stat().st_uid, path.stat().st_gid) == owner
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_loading_a_bad_file_changes_nothing(tmp_path):
    with_store(1, lambda store: (init_keys(store), store.save(tmp_path / "good")))
    good = (tmp_path / "good").read_bytes()
    damaged = [b"", good[:20], good[:-1], good + b"\0", good[:3] + b"\2" + good[4:]]
    for place in (5, 9, 40, 300, len(good) // 2, len(good) - 1):
        damaged.append(good[:place] + bytes([good[place] ^ 0x40]) + good[place + 1 :])
    for number, data in enumerate(damaged):
        (tmp_path / str(number)).write_bytes(data)

    def body(store):
        store.init("w", np.ones(3))
        for number in range(len(damaged)):
            with pytest.raises(tw.DecodeError, match="invalid checkpoint"):
                store.load(tmp_path / str(number))
        with pytest.raises(ValueError, match=r"float64\[3\] in the store, and float32\[700, 300\]"):
            store.load(tmp_path / "good")
        with pytest.raises(tw.Error, match=r"cannot read .*missing"):
            store.load(tmp_path / "missing")
        with pytest.raises(tw.Error, match="cannot write"):
            store.save(tmp_path / "no" / "folder")
        return store.keys(), store.pull("w").tolist()

    assert with_store(2, body) == [(["w"], [1, 1, 1])] * 2
