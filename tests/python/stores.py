"""Helpers that the tests of stores, windows and gossip share."""

import contextlib
import io
import runpy
import signal
import sys
from pathlib import Path

import torch

import thinwire as tw
from ranks import DEADLINE, in_threads


def with_store(workers, body, mode="sync", **options):
    """Runs ``body(store)`` on each rank of an in-process group, and returns the results."""

    def run(group):
        with tw.ParameterStore(group, mode, **options) as store:
            return body(store)

    return in_threads(workers, run)


def run_example(rank, name, *arguments):
    """Runs an example script in this rank, and returns its output.

    A forked rank has already imported PyTorch, which saves seconds.
    """
    torch.set_num_threads(1)
    sys.argv = [str(Path(__file__).parents[2] / "examples" / name), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


def heartbeat_timeout_for(signum):
    """Returns the heartbeat timeout for a test that sends ``signum`` to a rank.

    Only a stopped rank must be detected by missing heartbeats. In other tests, a short timeout
    could mistake a rank that is short of CPU time for a lost one.
    """
    return 4 if signum == signal.SIGSTOP else DEADLINE


def init_with_heartbeat_for(signum):
    """Joins the job with a heartbeat timeout that detects a rank that receives ``signum``."""
    return tw.init(heartbeat_timeout=heartbeat_timeout_for(signum))
