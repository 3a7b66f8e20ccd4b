"""Large-batch training by whoever is there."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from thinwire import _state
from thinwire._arguments import check_options
from thinwire._policy import Policy
from thinwire.swarm import Swarm
from thinwire.torch._swarm import _tensors
from thinwire.torch._swarm._lockstep import Lockstep
from thinwire.torch._swarm._options import ROUND_OPTIONS
from thinwire.torch._swarm._policies import for_updates, is_lossy
from thinwire.torch._swarm._tensors import Copies, Extras, widened
from thinwire.torch._swarm._wrapper import Running, Wrapper


class _Pace:
    """Samples per second of work, without the time in rounds: a bias-corrected moving average."""

    def __init__(self) -> None:
        self._seconds = self._samples = 0.0
        self._resumed: float | None = None

    def resume(self) -> None:
        self._resumed = time.monotonic()

    def add(self, samples: float) -> float:
        if self._resumed is not None:
            self._seconds = 0.9 * self._seconds + time.monotonic() - self._resumed
            self._samples = 0.9 * self._samples + samples
        return self._samples / self._seconds if self._seconds > 0 else 0.0


class CollaborativeOptimizer(Wrapper):
    """Steps ``optimizer`` once the swarm as a whole has seen ``target_batch_size`` samples.

    That is an *epoch*. Gradients are averaged through ``codec``, weighted by their samples, and the
    ``scheduler`` advances once, so nothing depends on the number of peers. All hold the same bits,
    and one that is new or has missed an epoch downloads them through ``state_codec``.

    With ``local_updates``, ``optimizer`` steps on every batch, and an epoch averages how far the
    parameters have moved. With ``delayed``, the round runs while training goes on.

    ``extra_tensors``, such as ``model.buffers()``, and the named ``statistics`` are averaged in
    each epoch, and the parameters themselves in one of ``average_state_every``, all through
    ``average_codec``. The other ``options``, such as ``quorum``, are those of ``Swarm.average``.
    """

    _peers: Lockstep

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        swarm: Swarm,
        *,
        target_batch_size: float,
        batch_size: float | None = None,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        local_updates: bool = False,
        delayed: bool = False,
        max_grad_norm: float | None = None,
        extra_tensors: Extras = (),
        statistics: Sequence[str] = (),
        average_state_every: int | None = None,
        codec: Policy = "none",
        average_codec: Policy = "none",
        state_codec: Policy = "none",
        key: str = "optimizer",
        matchmaking_time: float = 15.0,
        **options: Any,
    ) -> None:
        check_options(options, ROUND_OPTIONS, type(self))
        super().__init__(optimizer, scheduler, extra_tensors)
        for name, value in (
            ("target_batch_size", target_batch_size),
            ("batch_size", batch_size),
            ("max_grad_norm", max_grad_norm),
            ("average_state_every", average_state_every),
        ):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {value!r}")
        if is_lossy(state_codec) and average_state_every is None:
            raise ValueError(
                "a lossy state_codec leaves a newcomer astray: add average_state_every"
            )
        self._target, self._batch_size, self._max_norm = (
            target_batch_size,
            batch_size,
            max_grad_norm,
        )
        self._local, self._delayed, self._state_every = local_updates, delayed, average_state_every
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        self._codec = for_updates(codec, average_codec)
        _tensors.statistics_of(optimizer, self._statistics)

        self.samples = 0.0
        """How many this peer has seen since it last began a round."""
        # The sum of its gradients, or with local updates, the parameters as all last had them.
        self._held = {name: widened(p) for name, p in self._trained.items()}
        if not local_updates:
            self._clear()
        self._pace = _Pace()
        options = {**options, "matchmaking_time": matchmaking_time}
        self._peers = Lockstep(
            swarm,
            key,
            self._held if local_updates else self._trained,
            self._share,
            self._take,
            options,
        )
        self._peers.enter(state_codec)

    @property
    def epoch(self) -> int:
        return self._peers.version.step

    def step(self, *, batch_size: float | None = None) -> bool:
        """Count the gradients, which are a batch's mean. Returns whether the epoch has changed.

        A batch whose gradients are not finite is left out.
        """
        samples = self._batch_size if batch_size is None else batch_size
        if samples is None or not 0 < samples < math.inf:
            raise ValueError("give a positive batch_size, to the optimizer or to step()")
        self._check_parameters()
        before, rate = self._peers.version, self._pace.add(samples)
        self._absorb(samples)
        if self._running and (self._running.round.done() or self.samples >= self._target):
            self.finish()
        # A loop that ends at a given epoch should leave no round running.
        if self._peers.version == before and self._is_free():
            self._peers.report(self.samples, rate)
            total = self.samples + self._peers.samples_of_others()
            if total >= self._target or self._peers.awaited():
                self._start()
                if not self._delayed:
                    self.finish()
        self._pace.resume()
        return self._peers.version != before

    def state_dict(self) -> dict[str, Any]:
        """It first finishes a running round, so take the model's own state after this."""
        self.finish()
        return self._checkpoint(
            held=self._held, samples=self.samples, peers=self._peers.state_dict()
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the model's own state first. If the run has moved on, the next step catches up."""
        _state.check_head(state, _state.kind_of(self))
        _tensors.check_fit(self._held, state["held"])
        self.finish()
        with self._peers.lock:
            self.optimizer.load_state_dict(state["optimizer"])
            self._load_schedule(state["scheduler"])
            _tensors.overwrite(self._held, state["held"])
            self.samples = state["samples"]
            self._peers.load_state_dict(state["peers"])

    @torch.no_grad()
    def _absorb(self, samples: float) -> None:
        gradients = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        if not all(gradient.to_dense().isfinite().all() for gradient in gradients.values()):
            return
        self.samples += samples
        if self._local:
            with self._peers.lock:
                self._step_inner()
        else:
            for name, gradient in gradients.items():
                self._held[name].add_(gradient, alpha=samples)

    @torch.no_grad()
    def _start(self) -> None:
        copies = Copies(moving=self._delayed)
        if self._local:
            updates = {f"{name}.grad": self._held[name] - p for name, p in self._trained.items()}
            copies.follow(self._trained)
        else:
            updates = {f"{name}.grad": x / (self.samples or 1) for name, x in self._held.items()}
        copies.add(updates, "gradient")
        if self._state_every and (self.epoch + 1) % self._state_every == 0:
            common = self._held if self._local else self._trained
            copies.add({name: widened(x) for name, x in common.items()}, "parameter")
            copies.follow(self._trained)
        with self._peers.lock:
            copies.copy(_tensors.statistics_of(self.optimizer, self._statistics), "optimizer")
        copies.copy(self._extras, "unspecified")
        running = self._peers.start(copies, self.samples, self._codec)
        self._running, self.samples = Running(running, copies, self.samples), 0.0
        if not self._local:
            self._clear()

    @torch.no_grad()
    def _take_back(self, running: Running) -> None:
        self.samples += running.weight
        for name, x in () if self._local else self._held.items():
            x.add_(running.copies.values[f"{name}.grad"], alpha=running.weight)
        self._peers.report(self.samples)

    def _apply(self, copies: Copies, *, usable: bool) -> None:
        if not usable:
            return
        means = {name: copies.values[f"{name}.grad"] for name in self._trained}
        if self._local:
            for name, common in self._held.items():
                common.copy_(copies.values.get(name, common) - means[name])
            copies.write_back(instead=self._held)
        else:
            copies.write_back()
            own = {name: p.grad for name, p in self._trained.items()}
            try:
                for name, parameter in self._trained.items():
                    parameter.grad = torch.empty_like(parameter).copy_(means[name])
                self._step_inner()
            finally:
                for name, parameter in self._trained.items():
                    parameter.grad = own[name]
        if self.scheduler is not None:
            self.scheduler.step()

    def _step_inner(self) -> None:
        if self._max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._trained.values(), self._max_norm)
        self.optimizer.step()

    def _clear(self) -> None:
        for x in self._held.values():
            x.zero_()

    def _share(self) -> dict[str, Any]:
        return {
            "parameters": self._parameters | (self._held if self._local else {}),
            "extras": self._extras,
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._schedule(),
        }

    def _take(self, state: Mapping[str, Any]) -> None:
        parameters = self._take_model(state, self.optimizer)
        self.samples = 0.0
        _tensors.overwrite(self._held, parameters) if self._local else self._clear()
