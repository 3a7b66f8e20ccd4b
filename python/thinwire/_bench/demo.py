"""A rank's side of ``thinwire demo``. Its events are each step's cost, and validation losses."""

import time

from thinwire._bench.runner import emit
from thinwire._collective.group import Group
from thinwire._launch.hosts import interface_bytes_sent

_POINTS_ON_THE_CURVE = 10


def measure(group: Group, corpus: bytes | None, codec: str, steps: int) -> None:
    """Run 0 is plain DDP, and run 1 uses ``codec``."""
    from thinwire.demo._training import Trainer  # Only the ranks need PyTorch.

    for run, choice in enumerate((None, codec)):
        trainer = Trainer(choice, corpus=corpus)
        emit({"run": run, "loss": trainer.validation_loss(64)})
        for step in range(1, steps + 1):
            before, started = interface_bytes_sent(), time.perf_counter()
            trainer.step()
            seconds = time.perf_counter() - started
            sent = (interface_bytes_sent() - before) / group.local_size  # They share the interface.
            emit({"run": run, "seconds": seconds, "sent": sent})
            if step == steps or step % max(1, steps // _POINTS_ON_THE_CURVE) == 0:
                emit({"run": run, "loss": trainer.validation_loss(256 if step == steps else 64)})
