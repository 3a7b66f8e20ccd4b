"""Large-batch training by whoever is there."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thinwire._base.arguments import check_options
from thinwire._codec.policies import Policy
from thinwire.swarm import Swarm
from thinwire.torch import _compat
from thinwire.torch._swarm import _hyperparameters, _tensors, _versions
from thinwire.torch._swarm._copies import Copies
from thinwire.torch._swarm._lockstep import ROUND_OPTIONS, Lockstep
from thinwire.torch._swarm._policies import for_updates, is_lossy
from thinwire.torch._swarm._statistics import statistics_of
from thinwire.torch._swarm._tensors import Extras, displacement
from thinwire.torch._swarm._wrapper import Running, Wrapper
from thinwire.torch._tensors import plain, refuse_dtensors, widened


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


@_compat.supports_amp_scaling(False)  # No peer waits for a batch, so a GradScaler may skip one.
class CollaborativeOptimizer(Wrapper):
    """Steps ``optimizer`` once the swarm as a whole has seen ``target_batch_size`` samples.

    That is an *epoch*. Gradients are averaged through ``codec``, weighted by their samples, and the
    ``scheduler`` advances once, so nothing depends on the number of peers. All hold the same bits,
    and one that is new or has missed an epoch downloads them through ``state_codec``.

    With ``local_updates``, ``optimizer`` steps on every batch, and an epoch averages how far the
    parameters have moved. With ``delayed``, the round runs while training goes on.

    ``extra_tensors`` and the named ``statistics`` are averaged in each epoch, and the parameters
    themselves in one of ``average_state_every``, all through ``average_codec``. Without
    ``extra_tensors``, the model's buffers are averaged exactly. The other ``options``, such as
    ``quorum``, are those of ``Swarm.average``.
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
        extra_tensors: Extras | None = None,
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
        refuse_dtensors(self._parameters.values(), "CollaborativeOptimizer")
        if isinstance(optimizer, torch.optim.LBFGS) and not local_updates:
            raise TypeError("LBFGS cannot step on a mean gradient alone: add local_updates=True")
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
        self._target, self._batch_size = target_batch_size, batch_size
        self._max_norm = max_grad_norm
        self._local, self._delayed, self._state_every = local_updates, delayed, average_state_every
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        statistics_of(optimizer, self._statistics)

        self.samples = 0.0
        """How many this peer has seen since it last began a round."""
        # The sum of its gradients, or with local updates, the parameters as all last had them.
        self._held = {name: widened(p) for name, p in self._trained.items()}
        self._used: set[str] = set()  # The parameters that have a gradient in that sum.
        self._rebase()
        self._pace = _Pace()
        common = self._held if local_updates else self._trained
        replica = self._replica(common, for_updates(codec, average_codec), options)
        self._enter_swarm(
            swarm, key, replica, state_codec, matchmaking_time=matchmaking_time, **options
        )

    @property
    def epoch(self) -> int:
        return self._peers.version.step

    def step(
        self, closure: Callable[[], Any] | None = None, *, batch_size: float | None = None
    ) -> Any:
        """Count the gradients, which are a batch's mean, and end the epoch if it is due.

        A batch whose gradients are not finite is left out.

        Args:
            closure: Computes the loss and its gradients.
            batch_size: The samples in this batch, if not as many as the optimizer was told.

        Returns:
            With a closure, its loss. Otherwise whether the epoch has changed.

        Raises:
            ValueError: There is no batch size, or parameters have been added, frozen or thawed.
            thinwire.Error: A round failed. Its gradients are kept for the next.
        """
        if self._is_dummy_step(closure):
            return False
        samples = self._batch_size if batch_size is None else batch_size
        if samples is None or not 0 < samples < math.inf:
            raise ValueError("give a positive batch_size, to the optimizer or to step()")
        with self._updating(stepping=True) as before:
            with torch.enable_grad():
                loss = closure() if closure else None
            rate = self._pace.add(samples)
            self._absorb(samples, closure and self._resumed(closure, loss))
            if self._running and (self._running.round.done() or self.samples >= self._target):
                self._finish()
            # A loop that ends at a given epoch should leave no round running.
            if self._peers.version == before and self._is_free():
                self._peers.report(self.samples, rate)
                total = self.samples + self._peers.samples_of_others()
                if total >= self._target or self._peers.awaited():
                    self._start()
                    if not self._delayed:
                        self._finish()
        self._pace.resume()
        return loss if closure else self._peers.version != before

    def _resumed(self, closure: Callable[[], Any], loss: Any) -> Callable[[], Any]:
        """``closure`` for the inner optimizer, whose first call has been made already."""
        first = [loss]

        def again() -> Any:
            if first:
                return first.pop()
            loss = closure()
            self._clip()
            return loss

        return again

    @torch.no_grad()
    def _absorb(self, samples: float, closure: Callable[[], Any] | None) -> None:
        gradients = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        if not all(gradient.to_dense().isfinite().all() for gradient in gradients.values()):
            return
        self.samples += samples
        if self._local:
            with self._peers.lock:
                self._clip()
                self.optimizer.step(closure) if closure else self.optimizer.step()
        else:
            self._used.update(gradients)
            for name, gradient in gradients.items():
                self._held[name].add_(plain(gradient.resolve_conj()), alpha=samples)

    def _copies(self, rounds: int, *, moving: bool = False) -> Copies:
        copies = Copies(moving=moving)
        if self._local:
            updates = {name: displacement(self._held[name], p) for name, p in self._trained.items()}
            copies.follow(self._trained)
        else:
            updates = {name: x / (self.samples or 1) for name, x in self._held.items()}
        copies.add({f"{name}.grad": x for name, x in updates.items()}, "gradient")
        if self._state_every and (rounds + 1) % self._state_every == 0:
            common = self._held if self._local else self._trained
            copies.add({name: widened(x) for name, x in common.items()}, "parameter")
            copies.follow(self._trained)
        with self._peers.lock:
            copies.copy(statistics_of(self.optimizer, self._statistics), "optimizer")
        self._buffers.add_to(copies)
        if not self._local:
            copies.add_numbers("used", [name in self._used for name in self._trained])
            # A scheduler that the caller steps is at another point on each peer.
            copies.add_numbers("hyperparameters", _hyperparameters.numbers_of(self.optimizer))
        return copies

    def _start(self) -> None:
        self._begin_round(self.samples, moving=self._delayed)
        self.samples = 0.0
        if not self._local:
            self._clear()

    def _take_back(self, running: Running) -> None:
        self.samples += running.weight
        if not self._local:
            self._used.update(running.copies.names_set_in("used", self._trained))
            for name, x in self._held.items():
                x.add_(running.copies.values[f"{name}.grad"], alpha=running.weight)
        self._peers.report(self.samples)

    def _apply(self, copies: Copies, usable: bool) -> None:
        if not usable:
            return
        self._buffers.take_flags(copies)
        if self._local:
            for name, common in self._held.items():
                common.copy_(copies.values.get(name, common) - copies.values[f"{name}.grad"])
            copies.write_back(instead=self._held)
        else:
            copies.write_back()
            self._step_on_means(copies)
        if self.scheduler is not None:
            self.scheduler.step()

    def _step_on_means(self, copies: Copies) -> None:
        """A parameter that no peer had a gradient for has none here, so the optimizer skips it."""
        own = {name: p.grad for name, p in self._trained.items()}
        used = set(copies.names_set_in("used", self._trained))
        try:
            for name, parameter in self._trained.items():
                parameter.grad = torch.empty_like(parameter) if name in used else None
                if parameter.grad is not None:
                    plain(parameter.grad).copy_(copies.values[f"{name}.grad"])
            self._clip()
            with _hyperparameters.replaced(self.optimizer, copies.numbers("hyperparameters")):
                self.optimizer.step()
        finally:
            for name, parameter in self._trained.items():
                parameter.grad = own[name]

    def _clip(self) -> None:
        if self._max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._trained.values(), self._max_norm)

    def _clear(self) -> None:
        self._used.clear()
        for x in self._held.values():
            x.zero_()

    def _rebase(self) -> None:
        self.samples = 0.0
        _tensors.overwrite(self._held, self._trained) if self._local else self._clear()

    def _share(self) -> dict[str, Any]:
        return self._share_model(self._held if self._local else {}, self.optimizer)

    def _take(self, state: Mapping[str, Any]) -> None:
        parameters = self._take_model(state, self.optimizer)
        self.samples = 0.0
        _tensors.overwrite(self._held, parameters) if self._local else self._clear()

    def _load_inner(self, state: Mapping[str, Any]) -> None:
        super()._load_inner(state)
        if not self._local:  # All peers must step with the same statistics.
            self._publish_load(_versions.fingerprint(self.optimizer.state_dict()))

    def _own_state(self) -> dict[str, Any]:
        used = [name in self._used for name in self._trained]
        return {"held": self._held, "samples": self.samples, "used": used}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        _tensors.check_fit(self._held, state["held"])

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        _tensors.overwrite(self._held, state["held"])
        self.samples = state["samples"]
        used = state.get("used") or [x.any() for x in self._held.values()]
        self._used = {name for name, flag in zip(self._trained, used, strict=True) if flag}
