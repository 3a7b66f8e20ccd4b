"""The ``thinwire`` command as a rank of a `Job`, whose processes have PyTorch imported already."""

import contextlib
import io
import os
from unittest import mock

from swarms import enter
from thinwire._bench import training
from thinwire._cli import main


def run_command(rank, line, place=None, interface="lo"):
    """Standard output and standard error. ``place`` is a host of an `Internet`."""
    if place:
        enter(place)
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        mock.patch.object(training, "_STEPS_IN_A_TURN", 1),  # More would only steady the times.
    ):
        assert main(line.split()) == 0
    return output.getvalue(), errors.getvalue()
