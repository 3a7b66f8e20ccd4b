"""Averages an optimizer's tensors on request."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from thinwire._arguments import check_options
from thinwire._policy import Policy
from thinwire.swarm import PendingRound, Progress, RoundReport, Swarm, Version
from thinwire.torch._swarm import _tensors, _trees
from thinwire.torch._swarm._options import ROUND_OPTIONS
from thinwire.torch._swarm._policies import only_for
from thinwire.torch._swarm._tensors import Copies, Extras

_ROUND_OPTIONS = (*ROUND_OPTIONS, "reply", "group_size", "alpha", "note")


class TrainingAverager:
    """Averages parameters, gradients, named optimizer ``statistics`` and ``extra_tensors``.

    Peers train on their own, and call ``step`` when they like. ``codec`` is for parameters and
    gradients, and ``state_codec`` for the parameters that others download. A policy in their place
    sees every tensor. The other ``options`` are those of ``Swarm.average``.

    Snapshots for others are taken on another thread, with ``lock`` held. Hold it around the
    optimizer's step, or a snapshot may have some tensors from before a step and some from after.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        swarm: Swarm,
        *,
        parameters: bool = True,
        gradients: bool = False,
        statistics: Sequence[str] = (),
        extra_tensors: Extras = (),
        codec: Policy = "none",
        state_codec: Policy = "none",
        key: str = "averager",
        **options: Any,
    ) -> None:
        check_options(options, _ROUND_OPTIONS, type(self))
        self.optimizer = optimizer
        self.lock = threading.RLock()
        self.steps = 0
        """How many rounds are in this peer's state."""
        self._swarm, self._key, self._options = swarm, key, options
        self._codec = only_for(codec, "parameter", "gradient")
        self._parameters = _tensors.parameters_of(optimizer)
        self._extras = _tensors.extras_of(extra_tensors)
        self._averages_parameters, self._averages_gradients = parameters, gradients
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        self._running: tuple[PendingRound, Copies] | None = None
        _tensors.statistics_of(optimizer, self._statistics)
        self._report()
        swarm.offer_state(
            self._state, key=key, codec=only_for(state_codec, "parameter"), lock=self.lock
        )

    def step(self, weight: float = 1.0) -> RoundReport:
        """One round. After an error, every tensor is as it was."""
        self._start(weight, moving=False)
        return self.finish()

    def start(self, weight: float = 1.0) -> None:
        """Begin a round in the background. ``finish`` keeps what training does meanwhile."""
        self._start(weight, moving=True)

    def done(self) -> bool:
        """Whether ``finish`` would not have to wait."""
        return self._running is None or self._running[0].done()

    def finish(self) -> RoundReport:
        if self._running is None:
            raise ValueError("no round is running: call start() first")
        (running, copies), self._running = self._running, None
        try:
            report = running.wait()
        finally:
            running.cancel()
        with self.lock:
            if report.weight > 0:
                copies.write_back()
            self.steps += 1
            self._report()
        return report

    def download_state(self) -> bool:
        """Take over the state of the peer with the most steps. Returns whether there was one."""
        if self._running is not None:
            raise ValueError("a round is running: call finish() first")
        if (download := self._swarm.download_state(key=self._key)) is None:
            return False
        state = _trees.unflatten(download)
        own, given = self._parameters | self._extras, state["parameters"] | state["extras"]
        _tensors.check_fit(own, given)
        with self.lock:
            self.optimizer.load_state_dict(state["optimizer"])
            _tensors.overwrite(own, given)
            self.steps = max(self.steps, download.version.step)
            self._report()
        return True

    def close(self) -> None:
        """Cancel a running round, and stop offering state. The swarm stays open."""
        if self._running is not None:
            self._running[0].cancel()
        self._running = None
        self._swarm.withdraw(self._key)

    def __enter__(self) -> "TrainingAverager":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, weight: float, *, moving: bool) -> None:
        if self._running is not None:
            raise ValueError("a round is running: call finish() first")
        copies = Copies(moving=moving)
        with self.lock:
            if self._averages_parameters:
                copies.copy(self._parameters, "parameter")
            if self._averages_gradients:
                copies.copy(self._gradients(), "gradient")
            copies.copy(_tensors.statistics_of(self.optimizer, self._statistics), "optimizer")
            copies.copy(self._extras, "unspecified")
        running = self._swarm.average(
            copies.values,
            weight,
            self._codec,
            key=self._key,
            role=copies.roles,
            async_op=True,
            **self._options,
        )
        self._running = running, copies

    def _gradients(self) -> _tensors.Named:
        gradients = {}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                gradients[f"{name}.grad"] = parameter.grad = gradient.to_dense()
        return gradients

    def _state(self) -> tuple[Any, ...]:
        optimizer = self.optimizer.state_dict()
        return _trees.flatten(
            {"parameters": self._parameters, "extras": self._extras, "optimizer": optimizer}
        )

    def _report(self) -> None:
        self._swarm.report_progress(self._key, Progress(Version(self.steps, self.steps)))
