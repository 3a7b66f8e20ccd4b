"""Fair timing: contenders take turns, and each figure comes with its spread."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass
class Sample:
    seconds: list[float] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles."""
        if len(self.seconds) < 2:
            return 0
        low, _, high = statistics.quantiles(self.seconds)
        return (high - low) / 2

    @property
    def megabytes(self) -> float:
        return statistics.mean(self.sent) / 1e6

    def show(self, unit: str = "ms") -> str:
        scale = {"ms": 1e3, "us": 1e6}[unit]
        return f"{self.median * scale:7.1f} ± {self.spread * scale:4.1f} {unit}"


def take_turns(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    before: Callable[[], object] = lambda: None,
    finish: Callable[[], object] = lambda: None,
    warm_up: int = 2,
    bytes_sent: Callable[[], int] = lambda: 0,
    after_round: Callable[[], object] = lambda: None,
) -> dict[str, Sample]:
    """Times each contender once per round, so that all see the same state of the machine.

    ``finish`` follows each call and is timed with it, as a barrier or a wait for a GPU must be.
    """
    samples = {name: Sample() for name in contenders}
    for round_number in range(warm_up + rounds):
        for name, contender in contenders.items():
            before()
            sent, started = bytes_sent(), time.perf_counter()
            contender()
            finish()
            seconds = time.perf_counter() - started
            before()  # What was handed to the kernel has now left it.
            if round_number >= warm_up:
                samples[name].seconds.append(seconds)
                samples[name].sent.append(bytes_sent() - sent)
        after_round()
    return samples
