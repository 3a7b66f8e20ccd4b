"""The code that each rank runs for ``thinwire demo``."""

import time

from thinwire._bench.runner import emit
from thinwire._collective.group import Group
from thinwire._launch.hosts import interface_bytes_sent

_VALIDATION_POINTS = 10


def measure(group: Group, corpus: bytes | None, codec: str, steps: int) -> None:
    """Trains twice, emitting each step's time and traffic, and periodic validation losses.

    Run 0 is plain DDP, and run 1 uses ``codec``.
    """
    from thinwire.demo._training import Trainer  # Only the ranks need PyTorch.

    for run, choice in enumerate((None, codec)):
        trainer = Trainer(choice, corpus=corpus)
        emit({"run": run, "loss": trainer.validation_loss(64)})
        for step in range(1, steps + 1):
            before, started = interface_bytes_sent(), time.perf_counter()
            trainer.step()
            seconds = time.perf_counter() - started
            # The ranks of one host share its network interface.
            sent = (interface_bytes_sent() - before) / group.local_size
            emit({"run": run, "seconds": seconds, "sent": sent})
            if step == steps or step % max(1, steps // _VALIDATION_POINTS) == 0:
                emit({"run": run, "loss": trainer.validation_loss(256 if step == steps else 64)})
