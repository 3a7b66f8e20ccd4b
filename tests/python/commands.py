"""Runs the ``thinwire`` command as a rank of a `Job`, where PyTorch is already imported."""

import contextlib
import io
import os
from unittest import mock

from swarms import enter
from thinwire._bench import training
from thinwire._cli import main


def run_command(rank, line, place=None, interface="lo"):
    """Runs a command line, and returns its standard output and standard error.

    ``place``, if given, is the host of an `Internet` on which the command runs.
    """
    if place:
        enter(place)
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        mock.patch.object(training, "_STEPS_PER_SAMPLE", 1),  # More steps only reduce noise.
    ):
        assert main(line.split()) == 0
    return output.getvalue(), errors.getvalue()
