"""What the codec ``auto`` has chosen, and why."""

from collections import Counter
from dataclasses import dataclass

from thinwire._base.units import describe_duration, describe_rate
from thinwire._codec.options import rank_of
from thinwire._core import Codec


@dataclass(frozen=True)
class Decision:
    """The codecs and the local steps that ``auto`` has chosen, with the reasons.

    All ranks have the same decision. Print it for an explanation.

    Attributes:
        step: The number of steps taken before the decision.
        codecs: The chosen codec's name for each parameter that was left to ``auto``, by parameter
            name. Under local steps, the codec of every parameter's updates.
        bytes_per_second: The link's measured rate.
        latency_seconds: The time of the smallest all-reduce.
        compute_seconds: The time of a step without its communication.
        overlap_seconds: The part of ``compute_seconds`` after the first gradient is ready, which
            can overlap with communication. Under local steps, the time that a round may take.
        step_seconds: The forecast time of a step with the chosen codecs.
        alternatives: For each candidate codec, the forecast time of a step if all the parameters
            that were left to ``auto`` used that candidate. Under local steps there is one
            entry, ``"gradients"``, for averaging them under the strongest codecs.
        over_budget: The candidates that are too lossy for all those parameters to use them.
        error_budget: The mean error that the run is judged to bear, or the largest that was asked
            for with ``auto:error=E``.
        loss_slope: By what fraction the loss is taken to fall when the steps grow by a fraction.
        saving: How many times fewer bytes the gradients take than uncompressed.
        uncompressed_seconds: The forecast time of a step that sends every gradient whole.
        local_steps: The number of optimizer steps between two exchanges of a parameter. If it is
            above 1, ``error_budget`` and ``loss_slope`` are 0, and so are the times until the link
            has been measured.
        fragments: The number of rounds among which those steps' updates are divided.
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
    fragments: int = 1

    @property
    def summary(self) -> str:
        """How many gradients use each codec, such as ``"16 as int8, 3 as eden4"``."""
        if self.local_steps > 1:
            return self._summarize_updates()
        counts = Counter(self.codecs.values())
        return ", ".join(f"{counts[name]} as {name}" for name in self.alternatives if counts[name])

    def _summarize_updates(self) -> str:
        names = Counter(name.partition(":")[0] for name in self.codecs.values())
        ranks = [rank_of(Codec(name)) or 0 for name in self.codecs.values()]
        details = {"lowrank": f" of rank up to {max(ranks)}"}
        return ", ".join(f"{n} as {name}{details.get(name, '')}" for name, n in names.most_common())

    def _headline(self) -> str:
        """The link, the codecs, the saving and the forecast, in one line."""
        what = f"gradients {self.summary}, {self.saving:.1f} times smaller"
        if self.local_steps > 1:
            what = (
                f"{self.local_steps} local steps; updates {self.summary}; "
                f"{self.saving:.1f} times fewer bytes than DDP"
            )
        return (
            f"link {describe_rate(8 * self.bytes_per_second)}; {what}; a step should take "
            f"{describe_duration(self.step_seconds)}, against "
            f"{describe_duration(self.uncompressed_seconds)} uncompressed."
        )

    def _explain_local_steps(self) -> str:
        text = (
            f"After step {self.step}, auto takes {self.local_steps} local steps, and sends "
            f"{len(self.codecs)} updates in {self.fragments} rounds: {self.summary}."
        )
        if not self.alternatives:
            return text
        return (
            f"{text}\nThe link carries {describe_rate(8 * self.bytes_per_second)}, and the "
            f"shortest exchange takes {self.latency_seconds * 1e3:.2f} ms.\n"
            f"A step computes for {self.compute_seconds * 1e3:.0f} ms. The forecast for a step:\n"
            f"  as chosen        {self.step_seconds * 1e3:7.0f} ms\n"
            f"  DDP with a codec {self.alternatives['gradients'] * 1e3:7.0f} ms\n"
            f"  plain DDP        {self.uncompressed_seconds * 1e3:7.0f} ms"
        )

    def __str__(self) -> str:
        if self.local_steps > 1:
            return self._explain_local_steps()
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
