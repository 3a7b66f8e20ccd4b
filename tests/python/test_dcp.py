"""Codec state through ``torch.distributed.checkpoint``. test_ddp_state.py has whole runs."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import thinwire as tw
import thinwire.torch
from ddp_models import plain_loss, start
from ranks import in_processes, normal


def encoder(rank):
    """Returns an object with codec state, and a function that runs one step on it."""
    made = tw.Encoder("eden2+ef", seed=rank)
    return made, lambda x: tw.decode(made.encode(x))


def group(rank):
    made = tw.init()
    return made, lambda x: made.all_reduce(x, "mean", "eden2+ef", key="x")


def group_of_one(rank):
    """Puts every rank in a group of its own, in which it is rank 0."""
    made = tw.init().split(rank)
    return made, lambda x: made.all_gather(x, "eden2+ef", key=f"x{rank}")


def model_in_a_subgroup(rank):
    """Gives the ranks handles whose states differ, although their codec keeps no residual."""
    model = start(process_group=[dist.new_group([r]) for r in range(2)][rank])
    handle = thinwire.torch.compress(model, "eden2")

    def step(_):
        for _ in range(1 + rank):
            plain_loss(model, 0, rank).backward()
        return handle.state_dict()["streams"]["first.weight"].numpy()

    return handle, step


def save_and_resume(rank, folder):
    dist.init_process_group("gloo")
    for make in (encoder, group, group_of_one, model_in_a_subgroup):
        (saved, step), (loaded, resumed_step) = make(rank), make(rank)
        step(normal(3000, rank))
        dcp.save({"state": saved}, checkpoint_id=folder / make.__name__)
        dcp.load({"state": loaded}, checkpoint_id=folder / make.__name__)
        expected = step(normal(3000, 2 + rank))
        assert np.array_equal(resumed_step(normal(3000, 2 + rank)), expected), make.__name__


def load_with_more_ranks(rank, folder):
    dist.init_process_group("gloo")
    made, _ = group(rank)
    state, planner = made.state_dict(), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"state": state}, checkpoint_id=folder / "group", planner=planner)
    made.load_state_dict(state, residuals=False)
    return int.from_bytes(made.state_dict()["streams"]["x"][16:24], "little")


def test_each_rank_gets_its_own_state_back_and_a_new_rank_gets_the_call_counts(tmp_path):
    in_processes(2, save_and_resume, tmp_path)
    assert in_processes(3, load_with_more_ranks, tmp_path) == [1] * 3


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_outside_dcp_the_dcp_entry_is_small_and_does_not_override_edits():
    made, step = encoder(0)
    step(normal(3000, 0))
    state = made.state_dict()
    assert len(pickle.dumps(state)) < len(state["streams"][""]) + 300
    for round_trip in (copy.deepcopy, through_torch_save):
        made.load_state_dict(round_trip(state))
        assert made.residual().size == 3000
        made.load_state_dict(round_trip(state) | {"streams": {}})
        assert made.residual().size == 0
    with pytest.raises(tw.DecodeError, match="damaged"):
        made.load_state_dict(state | {"dcp": {"rank 0": 1}})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_without_the_dcp_entry_loads_partially(tmp_path):
    state = tw.Encoder("eden2", seed=5).state_dict()
    del state["dcp"]
    dcp.save({"state": state}, checkpoint_id=tmp_path)
    made, planner = tw.Encoder("eden2"), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"state": made}, checkpoint_id=tmp_path, planner=planner)
    assert made.state_dict()["seed"] == 5
