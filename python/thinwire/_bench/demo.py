"""The code that each rank runs for ``thinwire demo``."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import thinwire as tw
from thinwire._bench.runner import emit
from thinwire._bench.sockets import SentBytes
from thinwire._collective.group import Group
from thinwire.demo import text

_VALIDATION_POINTS = 10
_LOCAL_SGD_STEPS, _STEPS_BETWEEN_SYNCS = 100, 60
SLOW_LINK_RUNS = ("plain DDP", "eden2", "local SGD", "Thinwire auto")


class _Recorder:
    """Emits each step's time and traffic, and periodic validation losses, which are not timed."""

    def __init__(self, run: int, steps: int, validate: Callable[[bool], float]) -> None:
        self._run, self._steps, self._validate, self._bytes = run, steps, validate, SentBytes()
        self._step, self.seconds = 0, 0.0
        self.validate()

    def record_step(self) -> None:
        self.seconds += (seconds := time.perf_counter() - self._started)
        emit({"run": self._run, "seconds": seconds, "sent": self._bytes.total() - self._sent})
        self._step += 1
        self._restart()

    def end_step(self) -> None:
        self.record_step()
        is_last = self._step == self._steps
        if is_last or self._step % max(2, self._steps // _VALIDATION_POINTS) == 0:
            self.validate(is_last=is_last)

    def validate(self, *, is_last: bool = False) -> None:
        emit({"run": self._run, "loss": self._validate(is_last)})
        self._restart()

    def _restart(self) -> None:
        self._sent, self._started = self._bytes.total(), time.perf_counter()


def _over_tcp(group: Group) -> Group | None:
    """Returns the group for ``compress``. On one host, its own would bypass TCP, unlike DDP."""
    return tw.init(engine="tcp") if group.host_count == 1 else None


def measure(group: Group, corpus: bytes | None, codec: str, steps: int) -> None:
    """Trains the small transformer twice. Run 0 is plain DDP, and run 1 uses ``codec``."""
    from thinwire.demo._training import Trainer  # Only the ranks need PyTorch.

    def train(run: int, trainer: Trainer) -> None:
        recorder = _Recorder(
            run, steps, lambda is_last: trainer.validation_loss(256 if is_last else 64)
        )
        for _ in range(steps):
            trainer.step()
            recorder.end_step()

    over_tcp = _over_tcp(group)
    for run, choice in enumerate((None, codec)):
        train(run, Trainer(choice, corpus=corpus, group=over_tcp))


def measure_slow_link(group: Group, corpus: bytes | None, seconds: int) -> None:
    """Gives each of ``SLOW_LINK_RUNS`` about ``seconds`` to train the small transformer."""
    from torch.distributed.algorithms.model_averaging.utils import average_parameters

    from thinwire.demo._training import Trainer

    def race(run: int, trainer: Trainer, step: Callable[[int], None], between_checks: int) -> None:
        """The ranks compare their clocks only every ``between_checks`` steps."""
        recorder = _Recorder(run, between_checks, lambda _: trainer.validation_loss(64))
        while not group.broadcast(np.array(recorder.seconds >= seconds)):
            for number in range(1, between_checks + 1):
                step(number)
                recorder.record_step()
            recorder.validate()

    def local_sgd(number: int) -> None:
        averaged.step(communicate=False)
        if number == _LOCAL_SGD_STEPS:
            average_parameters(averaged.model.parameters(), averaged.model.process_group)

    def local_steps(number: int) -> None:
        ours.step()
        if number == _STEPS_BETWEEN_SYNCS:
            ours.compression.sync()

    # The seed makes the weights equal, and DDP's broadcast would take as long as a whole run.
    make = partial(Trainer, corpus=corpus, init_sync=False, group=_over_tcp(group))
    race(0, plain := make(None), lambda _: plain.step(), 1)
    race(1, coded := make("eden2"), lambda _: coded.step(), 3)
    race(2, averaged := make(None), local_sgd, _LOCAL_SGD_STEPS)
    race(3, ours := make("auto", local_steps="auto"), local_steps, _STEPS_BETWEEN_SYNCS)


def measure_fine_tune(
    group: Group, corpus: bytes | None, codec: str, steps: int, folder: str
) -> None:
    """Likewise for the pretrained model in ``folder``. A run's first step includes its start."""
    from thinwire.demo._pretrained import FineTune

    def train(run: int, fine_tune: FineTune) -> None:
        recorder = _Recorder(run, steps, lambda _: fine_tune.validation_loss())
        fine_tune.train(steps, recorder.end_step)

    over_tcp = _over_tcp(group)
    for run, choice in enumerate((None, codec)):
        train(run, FineTune(folder, choice, text.decode(corpus or text.load()), over_tcp))
