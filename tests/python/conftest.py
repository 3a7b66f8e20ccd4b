"""Process-wide settings and fixtures for all the Python tests."""

import compileall
import os
import signal
from pathlib import Path

import pytest

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Ranks outnumber the cores, where idle OpenMP threads would spin. PyTorch and NumPy read this as
# they are imported. Thinwire's own threads do not depend on it.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    # Where Python writes no bytecode, each rank and command would compile its modules again.
    for folder in (Path(__file__).parent, config.rootpath / "python"):
        compileall.compile_dir(folder, quiet=2)


@pytest.fixture
def temporary_cwd(tmp_path, monkeypatch):
    """Runs the test in an empty temporary working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def namespaces():
    """Skips the test if this machine cannot create network namespaces with capped links."""
    from swarms import Internet  # It imports NumPy, which must come after OMP_NUM_THREADS.

    with Internet(1, 10**6):
        pass
