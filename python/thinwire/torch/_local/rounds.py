"""The rounds of local steps, which ``DiLoCo`` and ``compress`` share."""

import abc
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from thinwire._errors import TimeoutError
from thinwire.torch._report import Totals, ring_bytes
from thinwire.torch._swarm import named_tensors
from thinwire.torch._swarm.named_tensors import ExtraTensors, NamedTensors
from thinwire.torch._swarm.replica import RoundOutcome
from thinwire.torch._swarm.round_optimizer import RoundInFlight, RoundOptimizer
from thinwire.torch._tensors import local_view


class LocalSteps(RoundOptimizer):
    """Starts a round every ``_interval`` steps, and merges its result ``_overlap`` steps later.

    One round is in flight at a time. A subclass sets those two and ``_shared``, and defines what a
    round sends.
    """

    _interval: int
    _overlap: int
    _shared: NamedTensors
    """The parameters after the last round, in at least fp32. They are equal on all peers."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        totals: Totals,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        extra_tensors: ExtraTensors | None = None,
        *,
        parameters: NamedTensors | None = None,
        models: Sequence[nn.Module] | None = None,
    ) -> None:
        super().__init__(optimizer, scheduler, extra_tensors, parameters=parameters, models=models)
        self._totals = totals
        self._gradient_bytes = sum(local_view(p).nbytes for p in self._trained.values())
        self._steps_since_round = 0

    @abc.abstractmethod
    def _peer_count(self) -> int:
        """How many peers train together."""

    @abc.abstractmethod
    def _take_weight(self) -> float:
        """This peer's weight in the round that is about to start. It is 0 with nothing to send."""

    @abc.abstractmethod
    def _rounds_to_finish(self) -> int:
        """How many rounds in a row ``_final_rounds`` takes, once all peers are in it."""

    def _is_straggling(self) -> bool:
        """Whether to start the next round early, for the sake of peers that are waiting."""
        return False

    def _end_step(self) -> None:
        """Counts an inner step, even a skipped one, and finishes and starts rounds that are due."""
        self._totals.steps += 1
        self._totals.gradient_bytes += self._gradient_bytes
        self._totals.bytes_without_thinwire += ring_bytes(self._gradient_bytes, self._peer_count())
        if self._steps_since_round >= self._overlap:
            self._finish_round()
        if not self._ready_for_round():
            return
        if self._steps_since_round >= self._interval or self._is_straggling():
            self._start_round(overlapped=self._overlap > 0)
            if self._overlap == 0:
                self._finish_round()
        else:
            self._peers.keep_alive(self._steps_since_round)

    def _start_round(self, *, overlapped: bool, final: bool = False) -> None:
        self._submit_round(self._take_weight(), overlapped=overlapped, final=final)
        self._steps_since_round = 0

    def _wait_for(self, pending: RoundInFlight) -> RoundOutcome:
        started = time.perf_counter()
        try:
            return super()._wait_for(pending)
        finally:
            self._totals.wait_seconds += time.perf_counter() - started

    def _restore_contribution(self, pending: RoundInFlight) -> None:
        self._steps_since_round = self._interval

    def _final_rounds(self) -> None:
        """Takes part in the rounds of peers that still train, and then in the last ones."""
        self._finish_round()
        done = 0
        while done < self._rounds_to_finish():
            self._peers.wait_for_others()
            if not self._ready_for_round():
                done = 0
                continue
            self._start_round(overlapped=False, final=True)
            outcome = self._finish_round()
            if outcome.version is None and not outcome.behind:
                raise TimeoutError("found no group for the outer step")
            done = done + 1 if outcome.final and not outcome.behind else 0

    def _join_round(self, in_round: bool) -> None:
        """Keeps up with ranks that still train, while this rank waits for another optimizer.

        ``FixedGroup`` calls this from the other optimizer's ``_final_rounds``. Without
        ``in_round``, the ranks only compare their versions.
        """
        with self._writing_parameters():
            self._finish_round()
            if self._ready_for_round() and in_round:
                self._start_round(overlapped=False, final=True)
                self._finish_round()

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if (shard := state.get("shard", "")) != self._shard:
            raise ValueError(
                f"the state is for shard {shard or 'none'}, and this rank has "
                f"{self._shard or 'none'}: load each rank's own state"
            )
        named_tensors.check_shapes(self._shared, state["common"])
