"""What the codec ``auto`` has chosen, and why."""

from collections import Counter
from dataclasses import dataclass

from thinwire._base.units import describe_rate


@dataclass(frozen=True)
class Decision:
    """All ranks have the same one. Print it for an explanation."""

    step: int
    """So many steps came before it."""
    codecs: dict[str, str]
    """By name, for each parameter that was left to ``auto``."""
    bytes_per_second: float
    """Of the link."""
    latency_seconds: float
    compute_seconds: float
    """A step without the exchange."""
    overlap_seconds: float
    """The part of that which follows the first gradient, and so can hide the exchange."""
    step_seconds: float
    """The forecast for a step with these codecs."""
    alternatives: dict[str, float]
    """The forecast with each candidate for all of those parameters."""
    over_budget: tuple[str, ...]
    """The candidates that the error budget rules out."""

    @property
    def summary(self) -> str:
        counts = Counter(self.codecs.values())
        return ", ".join(f"{counts[name]} as {name}" for name in self.alternatives if counts[name])

    def __str__(self) -> str:
        lines = [
            f"After step {self.step}, auto sends {len(self.codecs)} gradients: {self.summary}.",
            f"The link carries {describe_rate(8 * self.bytes_per_second)}, and the shortest "
            f"exchange takes {self.latency_seconds * 1e3:.2f} ms.",
            f"A step computes for {self.compute_seconds * 1e3:.0f} ms, of which "
            f"{self.overlap_seconds * 1e3:.0f} can hide the exchange. The forecast for a step:",
            f"  as chosen {self.step_seconds * 1e3:7.0f} ms",
        ]
        for name, seconds in self.alternatives.items():
            remark = ", over the error budget" if name in self.over_budget else ""
            lines.append(f"  all {name:5} {seconds * 1e3:7.0f} ms{remark}")
        return "\n".join(lines)
