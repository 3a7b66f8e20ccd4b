"""What the tests of stores, windows and gossip share."""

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
    """``body(store)`` for each rank of an in-process group."""

    def run(group):
        with tw.ParameterStore(group, mode, **options) as store:
            return body(store)

    return in_threads(workers, run)


def run_example(rank, name, *arguments):
    """Returns what it prints. A forked rank has imported PyTorch already, which saves seconds."""
    torch.set_num_threads(1)
    sys.argv = [str(Path(__file__).parents[2] / "examples" / name), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


def silence_for(how):
    """Only a stopped rank has to be found by its silence. Otherwise a starved one might be too."""
    return 4 if how == signal.SIGSTOP else DEADLINE


def init_to_notice(how):
    return tw.init(heartbeat_timeout=silence_for(how))
