"""What the codec ``auto`` has chosen, and why."""

from collections import Counter
from dataclasses import dataclass

from thinwire._base.units import describe_duration, describe_rate


@dataclass(frozen=True)
class Decision:
    """The codecs that ``auto`` has chosen, with the measurements and forecasts behind them.

    All ranks have the same decision. Print it for an explanation.

    Attributes:
        step: The number of steps taken before the decision.
        codecs: The chosen codec's name for each parameter that was left to ``auto``, by parameter
            name.
        bytes_per_second: The link's measured rate.
        latency_seconds: The time of the smallest all-reduce.
        compute_seconds: The time of a step without its communication.
        overlap_seconds: The part of ``compute_seconds`` after the first gradient is ready, which
            can overlap with communication.
        step_seconds: The forecast time of a step with the chosen codecs.
        alternatives: For each candidate codec, the forecast time of a step if all the parameters
            that were left to ``auto`` used that candidate.
        over_budget: The candidates that are too lossy for all those parameters to use them.
        error_budget: The mean error that the run is judged to bear, or the largest that was asked
            for with ``auto:error=E``.
        loss_slope: By what fraction the loss is taken to fall when the steps grow by a fraction.
        saving: How many times fewer bytes the gradients take than uncompressed.
        uncompressed_seconds: The forecast time of a step that sends every gradient whole.
        local_steps: The number of optimizer steps between two exchanges.
    """

    step: int
    codecs: dict[str, str]
    bytes_per_second: float
    latency_seconds: float
    compute_seconds: float
    overlap_seconds: float
    step_seconds: float
    alternatives: dict[str, float]
    over_budget: tuple[str, ...]
    error_budget: float
    loss_slope: float
    saving: float
    uncompressed_seconds: float
    local_steps: int = 1

    @property
    def summary(self) -> str:
        """How many gradients use each codec, such as ``"16 as int8, 3 as eden4"``."""
        counts = Counter(self.codecs.values())
        return ", ".join(f"{counts[name]} as {name}" for name in self.alternatives if counts[name])

    def _headline(self) -> str:
        """The link, the codecs, the saving and the forecast, in one line."""
        return (
            f"link {describe_rate(8 * self.bytes_per_second)}; gradients {self.summary}, "
            f"{self.saving:.1f} times smaller; a step should take "
            f"{describe_duration(self.step_seconds)}, against "
            f"{describe_duration(self.uncompressed_seconds)} uncompressed."
        )

    def __str__(self) -> str:
        lines = [
            f"After step {self.step}, auto sends {len(self.codecs)} gradients: {self.summary}.",
            f"The link carries {describe_rate(8 * self.bytes_per_second)}, and the shortest "
            f"exchange takes {self.latency_seconds * 1e3:.2f} ms.",
            f"The error budget is {self.error_budget:.2g}, at a loss slope of "
            f"{self.loss_slope:.2g}.",
            f"A step computes for {self.compute_seconds * 1e3:.0f} ms, of which "
            f"{self.overlap_seconds * 1e3:.0f} can hide the exchange. The forecast for a step:",
            f"  as chosen {self.step_seconds * 1e3:7.0f} ms",
        ]
        for name, seconds in self.alternatives.items():
            remark = ", over the error budget" if name in self.over_budget else ""
            lines.append(f"  all {name:5} {seconds * 1e3:7.0f} ms{remark}")
        return "\n".join(lines)
