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
    ordered_samples: int = 0
    """How many positions in the stream of samples the host has asked for, in all."""
    signs: tuple[int, bytes] = (-1, b"")
    """A turn, and the sample of the gradients for it."""
    _stepped_at: float = field(default_factory=time.monotonic)
    _step_times: deque[float] = field(default_factory=lambda: deque(maxlen=9))

    # Written by the rounds' thread.
    step_offset: int = 0
    """From ``steps`` to the run's step."""
    run_samples: int = 0
    reported_steps: int = 0
    """The steps whose samples are in ``run_samples``."""
    earlier_samples: int = 0
    """Samples from before a checkpoint that are not."""
    granted_samples: int = 0
    stream_end: int = 0
    """How far the host has taken positions from that stream by itself."""
    solo_steps: int = 0
    """The unsent steps that it took while it had nobody to average with."""
    earlier_id: str = ""
    """The peer that saved the checkpoint, and may have been in some rounds after that."""

    @property
    def step(self) -> int:
        return self.steps + self.step_offset

    @property
    def samples(self) -> int:
        return self.run_samples + self.unreported_samples(self.steps)

    @property
    def step_seconds(self) -> float:
        """It is 0 until a step has been timed."""
        return statistics.median(self._step_times.copy() or [0])

    @property
    def samples_per_second(self) -> float:
        return self.samples_per_step / seconds if (seconds := self.step_seconds) else 0

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._stepped_at > max(_IDLE_SECONDS, 10 * self.step_seconds)

    def unreported_samples(self, steps: int) -> int:
        return self.earlier_samples + (steps - self.reported_steps) * self.samples_per_step

    def count_as_reported(self, steps: int) -> None:
        self.reported_steps, self.earlier_samples = steps, 0

    def discount(self, samples: int) -> None:
        """Allows for samples that the run has counted without this host's knowledge."""
        self.earlier_samples -= min(samples, self.unreported_samples(self.steps))

    def count_step(self) -> None:
        now = time.monotonic()
        if self.steps:  # The first step's time includes the start.
            self._step_times.append(now - self._stepped_at)
        self.steps, self._stepped_at = self.steps + 1, now

    def follow(self, step: int, samples: int, *, exactly: bool = False) -> None:
        """Moves up to the run's counts. ``exactly`` also forgets this host's unreported steps."""
        if exactly:
            self.count_as_reported(self.steps)
            self.step_offset, self.solo_steps = step - self.steps, 0
        else:
            # Equally fast hosts are up to a step apart, which must not add up over the rounds.
            self.step_offset = max(self.step_offset, step - 1 - self.steps)
        self.run_samples = samples
