"""What the optimizers that wrap another have in common."""

import abc
from collections.abc import Mapping
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

import torch

from thinwire import _state
from thinwire.swarm import RoundReport
from thinwire.torch._swarm import _tensors
from thinwire.torch._swarm._fixed import FixedGroup
from thinwire.torch._swarm._lockstep import Lockstep, Outcome
from thinwire.torch._swarm._tensors import Copies, Named

_Self = TypeVar("_Self", bound="Wrapper")


class Running(NamedTuple):
    round: Any
    copies: Copies
    weight: float


class Wrapper(abc.ABC):
    _peers: Lockstep | FixedGroup

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None,
        extra_tensors: _tensors.Extras,
    ) -> None:
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError("a scheduler that goes by a metric would differ from peer to peer")
        self.optimizer, self.scheduler = optimizer, scheduler
        self.last_round: RoundReport | None = None
        """In a swarm, the report of the last round that this peer applied."""
        self._parameters = _tensors.parameters_of(optimizer)
        self._trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._extras = _tensors.extras_of(extra_tensors)
        if shared := sorted(self._parameters.keys() & self._extras.keys()):
            raise ValueError(f"a parameter is called {shared[0]!r}: give extra_tensors other names")
        self._running: Running | None = None
        self._was_final = False

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def finish(self) -> bool:
        """Wait for a round that runs in the background, and apply it. Returns whether it did."""
        if (running := self._running) is None:
            return False
        outcome = Outcome()
        try:
            outcome = self._peers.wait(running.round)
        finally:
            if running.round.done():  # Otherwise Ctrl-C has left it running.
                self._running = None
                if outcome.version is None:
                    self._take_back(running)
        if outcome.version is None:
            return outcome.behind and self._peers.catch_up()
        with self._peers.lock, torch.no_grad():
            self._apply(running.copies, usable=outcome.usable)
            self._peers.advance(outcome.version)
        self.last_round, self._was_final = outcome.report, outcome.final
        return True

    def close(self) -> None:
        """Finish, and stop taking part. The swarm or group stays open."""
        try:
            self.finish()
        finally:
            self._leave()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close() if error is None else self._leave()

    @abc.abstractmethod
    def _apply(self, copies: Copies, *, usable: bool) -> None: ...

    @abc.abstractmethod
    def _take_back(self, running: Running) -> None:
        """Keeps what went into a round that has failed, for the next."""

    def _leave(self) -> None:
        if self._running is not None:
            self._running.round.cancel()
        self._running = None
        self._peers.close()

    def _is_free(self) -> bool:
        """Whether a round could begin. A peer that is behind catches up instead."""
        return not self._running and not (self._peers.behind() and self._peers.catch_up())

    def _take_model(self, state: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> Named:
        """Loads a donor's state, and returns its trained parameters in their full width."""
        own, given = self._parameters | self._extras, state["parameters"] | state["extras"]
        _tensors.check_fit(own, given)
        optimizer.load_state_dict(state["optimizer"])
        self._load_schedule(state["scheduler"])
        _tensors.overwrite(own, given)
        return {
            name: x for name, x in zip(own, given.values(), strict=True) if name in self._trained
        }

    def _check_parameters(self) -> None:
        flags = [p.requires_grad for group in self.param_groups for p in group["params"]]
        if flags != [name in self._trained for name in self._parameters]:
            raise ValueError(
                "parameters cannot be added to, frozen or thawed in a shared optimizer"
            )

    def _schedule(self) -> Any:
        return None if self.scheduler is None else self.scheduler.state_dict()

    def _load_schedule(self, state: Any) -> None:
        if self.scheduler is not None and state is not None:
            self.scheduler.load_state_dict(state)
            for group, rate in zip(self.param_groups, self.scheduler.get_last_lr(), strict=True):
                group["lr"] = rate

    def _checkpoint(self, **entries: Any) -> dict[str, Any]:
        inner = {"optimizer": self.optimizer.state_dict(), "scheduler": self._schedule()}
        return _state.head(_state.kind_of(self)) | inner | entries
