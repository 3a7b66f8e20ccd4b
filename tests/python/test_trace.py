"""Tests the timeline: recording spans, and merging the ranks' trace files."""

import json
import os
import subprocess
from collections import defaultdict

import numpy as np
import pytest

import thinwire as tw
from ranks import DEADLINE, THINWIRE, in_threads, normal
from thinwire._cli import main

JOB = """
import sys, time, numpy as np, thinwire as tw

group = tw.init()
gossip = tw.Gossip(group)
x = np.array([group.rank, 1 / 4]) / 3
window = gossip.window("mass", x)
assert np.allclose(window.collect(), [group.rank, 1 / 4])
for _ in range(10):
    group.barrier()
    window.accumulate(x, dst=dict.fromkeys(gossip.destinations, 1 / 3), require_mutex=True)
    x /= 3
    group.barrier()
    window.collect()
assert abs(x[0] / x[1] - 6) < 2e-4
assert np.allclose(group.all_reduce(x.copy()), [6, 1])

with tw.trace.span("late"):
    time.sleep(0.05 * group.rank)
group.all_reduce(np.ones(500_000, np.float32), codec="int8", key="gradient")
gossip.average(np.ones(500_000, np.float32), codec="int8", key="weights")
"""


def spans_in(path):
    """Returns a file's spans by (lane, thread), and checks that they are balanced and nested."""
    lanes, tracks, stacks = {}, defaultdict(list), defaultdict(list)
    for event in json.loads(path.read_bytes()):
        place = lanes.get(event["pid"]), event["tid"]
        if event["name"] == "process_name":
            lanes[event["pid"]] = event["args"]["name"]
        elif event["ph"] == "B":
            stacks[place].append(event)
        elif event["ph"] == "E":
            begun = stacks[place].pop()
            assert begun["name"] == event["name"]
            tracks[place].append((begun["ts"], event["ts"], event["name"]))
    assert not any(stacks.values())
    for spans in tracks.values():
        ends = []
        for begin, end, _ in sorted(spans, key=lambda span: (span[0], -span[1])):
            ends = [later for later in ends if later > begin]
            assert begin <= end <= min(ends, default=end)
            ends.append(end)
    return tracks


def names_in(tracks, lane):
    return {span[2] for (name, _), spans in tracks.items() if name == lane for span in spans}


@pytest.fixture
def path(tmp_path):
    tw.trace.start(tmp_path / "t", rank=3)
    yield tmp_path / "t3.json"
    tw.trace.stop()


def test_a_traced_job_records_every_phase_and_its_files_merge(tmp_path, capsys):
    (tmp_path / "job.py").write_text(JOB)
    command = [*THINWIRE, "run", "-n", "4", "--trace", "run-", "job.py"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=DEADLINE)
    files = [spans_in(tmp_path / f"run-{rank}.json") for rank in range(4)]
    for tracks in files:
        assert {
            "enqueue accumulate",
            "execute accumulate",
            "encode",
            "wire",
            "wait for a lock",
            "average",
        } <= names_in(tracks, "mass")
        assert {
            "enqueue all_reduce",
            "execute all_reduce",
            "check",
            "encode",
            "wire",
            "decode",
        } <= names_in(tracks, "gradient")
        assert {"execute average", "encode", "wire", "decode", "average"} <= names_in(
            tracks, "weights"
        )
        assert names_in(tracks, "user") == {"late"}
        assert {thread for _, thread in tracks} == {1, 2, 3}
    assert "wait" in names_in(files[0], "gradient")

    (tmp_path / "run-4.json").write_text("An earlier run had more ranks.")
    os.utime(tmp_path / "run-4.json", (0, 0))
    assert main(["trace", str(tmp_path / "run-"), "-o", str(tmp_path / "all.json")]) == 0
    assert "of 4 ranks" in capsys.readouterr().out
    events = json.loads((tmp_path / "all.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == sum(len(found) for tracks in files for found in tracks.values())
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == [f"rank {rank}" for rank in range(4)]
    # On one clock, no rank leaves the all-reduce before the last has come to it.
    last = {span["pid"]: span for span in spans if span["name"] == "enqueue all_reduce"}.values()
    assert max(span["ts"] for span in last) < min(span["ts"] + span["dur"] for span in last)


def test_overlapping_and_failing_operations_leave_balanced_spans(path):
    def body(group):
        xs = [normal(200_000, group.rank) for _ in range(3)]
        for work in [group.all_reduce(x, async_op=True) for x in xs]:
            work.wait()
        with pytest.raises(tw.MismatchError):
            group.broadcast(np.ones(1 + group.rank))

    in_threads(2, body)
    tw.decode(tw.encode(np.ones(5), "int8"))
    tw.trace.flush()
    tracks = spans_in(path)
    everything = [span[2] for spans in tracks.values() for span in spans]
    assert everything.count("execute all_reduce") == 6
    assert everything.count("enqueue broadcast") == 2
    assert names_in(tracks, "codecs") == {"encode", "decode"}


def test_user_spans_keep_special_characters_and_may_be_closed_twice_or_late(path):
    name = 'a "b" \\ \n\x01 é 😀'
    never_closed = tw.trace.span("open", lane="other")
    with tw.trace.span(name, lane=name):
        inner = tw.trace.span("inner", lane=name)
        inner.close()
        inner.close()
    tw.trace.flush()
    [spans] = spans_in(path).values()
    assert [span[2] for span in spans] == ["inner", name]
    assert names_in(spans_in(path), name)

    tw.trace.stop()
    assert not tw.trace.enabled()
    never_closed.close()
    with tw.trace.span("unseen"):
        pass
    assert list(spans_in(path).values()) == [spans]


def test_unwritable_paths_and_damaged_files_are_refused(tmp_path, capsys):
    with pytest.raises(ValueError, match="cannot write the trace"):
        tw.trace.start(tmp_path / "missing" / "t")
    (tmp_path / "cut0.json").write_text('[{"name":')
    for prefix, message in (("none", "there is no file"), ("cut", "not one rank's whole trace")):
        with pytest.raises(SystemExit):
            main(["trace", str(tmp_path / prefix), "-o", str(tmp_path / "all.json")])
        assert message in capsys.readouterr().err
    assert not (tmp_path / "all.json").exists()
