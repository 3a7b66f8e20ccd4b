"""The code that each rank runs for ``thinwire demo``."""

import time
from collections.abc import Callable

from thinwire._bench.runner import emit
from thinwire._collective.group import Group
from thinwire._launch.hosts import interface_bytes_sent
from thinwire.demo import text

_VALIDATION_POINTS = 10


class _Recorder:
    """Emits each step's time and traffic, and periodic validation losses, which are not timed."""

    def __init__(
        self, group: Group, run: int, steps: int, validate: Callable[[bool], float]
    ) -> None:
        self._group, self._run, self._steps, self._validate = group, run, steps, validate
        self._step = 0
        emit({"run": run, "loss": validate(False)})
        self._restart()

    def end_step(self) -> None:
        seconds = time.perf_counter() - self._started
        # The ranks of one host share its network interface.
        sent = (interface_bytes_sent() - self._sent) / self._group.local_size
        emit({"run": self._run, "seconds": seconds, "sent": sent})
        self._step += 1
        is_last = self._step == self._steps
        if is_last or self._step % max(2, self._steps // _VALIDATION_POINTS) == 0:
            emit({"run": self._run, "loss": self._validate(is_last)})
        self._restart()

    def _restart(self) -> None:
        self._sent, self._started = interface_bytes_sent(), time.perf_counter()


def measure(group: Group, corpus: bytes | None, codec: str, steps: int) -> None:
    """Trains the small transformer twice. Run 0 is plain DDP, and run 1 uses ``codec``."""
    from thinwire.demo._training import Trainer  # Only the ranks need PyTorch.

    def train(run: int, trainer: Trainer) -> None:
        recorder = _Recorder(
            group, run, steps, lambda is_last: trainer.validation_loss(256 if is_last else 64)
        )
        for _ in range(steps):
            trainer.step()
            recorder.end_step()

    for run, choice in enumerate((None, codec)):
        train(run, Trainer(choice, corpus=corpus))


def measure_fine_tune(
    group: Group, corpus: bytes | None, codec: str, steps: int, folder: str
) -> None:
    """Likewise for the pretrained model in ``folder``. A run's first step includes its start."""
    from thinwire.demo._pretrained import FineTune

    def train(run: int, fine_tune: FineTune) -> None:
        recorder = _Recorder(group, run, steps, lambda _: fine_tune.validation_loss())
        fine_tune.train(steps, recorder.end_step)

    for run, choice in enumerate((None, codec)):
        train(run, FineTune(folder, choice, text.decode(corpus or text.load())))
