"""A host's own counts, which its training thread and its rounds' thread share."""

import statistics
import time
from collections import deque
from dataclasses import dataclass, field

_IDLE_SECONDS = 600


@dataclass
class Tally:
    """Each field is written by one thread only, so a step can be counted without a lock."""

    # Written by the training thread.
    steps: int = 0
    """Taken by this process."""
    samples_per_step: int = 1
    signs: tuple[int, bytes] = (-1, b"")
    """A turn, and the sample of the gradients for it."""
    _active_at: float = field(default_factory=time.monotonic)
    _step_times: deque[float] = field(default_factory=lambda: deque(maxlen=9))

    # Written by the rounds' thread.
    step_offset: int = 0
    """From ``steps`` to the run's step."""
    run_samples: int = 0
    reported_steps: int = 0
    """The steps whose samples are in ``run_samples``."""
    resumed_samples: int = 0
    solo_steps: int = 0
    """The unsent steps that the host took while it had nobody to average with."""
    earlier_id: str = ""
    """The peer that saved the checkpoint, and may have been in some rounds after that."""

    @property
    def step(self) -> int:
        return self.steps + self.step_offset

    @property
    def samples(self) -> int:
        return max(self.run_samples, self.resumed_samples) + self.unreported_samples(self.steps)

    @property
    def step_seconds(self) -> float:
        """It is 0 until a step has been timed."""
        return statistics.median(self._step_times.copy() or [0])

    @property
    def samples_per_second(self) -> float:
        return self.samples_per_step / seconds if (seconds := self.step_seconds) else 0

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._active_at > max(_IDLE_SECONDS, 10 * self.step_seconds)

    def unreported_samples(self, steps: int) -> int:
        return max(steps - self.reported_steps, 0) * self.samples_per_step

    def mark_active(self) -> None:
        self._active_at = time.monotonic()

    def count_step(self) -> None:
        if self.steps:  # The first step's time includes the start.
            self._step_times.append(time.monotonic() - self._active_at)
        self.steps += 1
        self.mark_active()

    def follow(self, step: int, samples: int, *, exactly: bool = False) -> None:
        """Moves up to the run's counts. ``exactly`` also forgets this host's unreported steps."""
        if exactly:
            self.reported_steps, self.resumed_samples = self.steps, 0
            self.step_offset, self.solo_steps = step - self.steps, 0
        else:
            # Equally fast hosts are up to a step apart, which must not add up over the rounds.
            self.step_offset = max(self.step_offset, step - 1 - self.steps)
        self.run_samples = samples
