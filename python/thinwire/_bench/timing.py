"""Interleaved timing of several variants, reported as a median and a spread."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass
class Sample:
    """The time and the bytes sent of one variant, for each round."""

    seconds: list[float] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the interquartile range."""
        if len(self.seconds) < 2:
            return 0
        low, _, high = statistics.quantiles(self.seconds)
        return (high - low) / 2

    @property
    def megabytes(self) -> float:
        return statistics.mean(self.sent) / 1e6

    def format(self, unit: str = "ms") -> str:
        scale = {"ms": 1e3, "us": 1e6}[unit]
        return f"{self.median * scale:7.1f} ± {self.spread * scale:4.1f} {unit}"


def time_interleaved(
    variants: Mapping[str, Callable[[], object]],
    rounds: int,
    *,
    before: Callable[[], object] = lambda: None,
    finish: Callable[[], object] = lambda: None,
    warm_up: int = 2,
    bytes_sent: Callable[[], int] = lambda: 0,
    after_round: Callable[[], object] = lambda: None,
) -> dict[str, Sample]:
    """Times each variant once per round, so that changes in machine load affect all equally.

    ``finish`` runs after each call and is included in its time, which suits a barrier or a GPU
    synchronisation. ``before`` is not timed, and runs both before and after each call.
    """
    samples = {name: Sample() for name in variants}
    for round_number in range(warm_up + rounds):
        for name, variant in variants.items():
            before()
            sent, started = bytes_sent(), time.perf_counter()
            variant()
            finish()
            seconds = time.perf_counter() - started
            before()  # Lets the kernel's send buffers drain before the bytes are counted.
            if round_number >= warm_up:
                samples[name].seconds.append(seconds)
                samples[name].sent.append(bytes_sent() - sent)
        after_round()
    return samples
