"""Synchronous large-batch training among peers that may come and go."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thinwire._base.arguments import check_options
from thinwire._codec.policies import Policy
from thinwire.swarm import Swarm
from thinwire.torch import _compat
from thinwire.torch._swarm import hyperparameters, named_tensors, versioning
from thinwire.torch._swarm.named_tensors import ExtraTensors, pseudo_gradient
from thinwire.torch._swarm.optimizer_statistics import get_statistics
from thinwire.torch._swarm.policies import for_updates, is_lossy
from thinwire.torch._swarm.replicated_state import ROUND_OPTIONS, ReplicatedState
from thinwire.torch._swarm.round_optimizer import RoundInFlight, RoundOptimizer
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._tensors import local_view, refuse_dtensors, restoring_gradients, upcast_copy


class _ThroughputMeter:
    """A bias-corrected moving average of samples per second, leaving out the time in rounds."""

    def __init__(self) -> None:
        self._seconds = self._samples = 0.0
        self._resumed_at: float | None = None

    def resume(self) -> None:
        self._resumed_at = time.monotonic()

    def add(self, samples: float) -> float:
        """Counts the samples processed since ``resume``, and returns the new samples per second."""
        if self._resumed_at is not None:
            self._seconds = 0.9 * self._seconds + time.monotonic() - self._resumed_at
            self._samples = 0.9 * self._samples + samples
        return self._samples / self._seconds if self._seconds > 0 else 0.0


# No other peer waits for this peer's batch, so a GradScaler may skip the step.
@_compat.supports_amp_scaling(False)
class CollaborativeOptimizer(RoundOptimizer):
    """Steps ``optimizer`` once the swarm as a whole has seen ``target_batch_size`` samples.

    One such global batch is an *epoch*. At its end the peers average their gradients, weighted by
    their numbers of samples, and all take the same step. So the training does not depend on the
    number of peers, and all peers hold the same bits. A peer that is new or has missed an epoch
    downloads the state.

    Args:
        optimizer: The optimizer to wrap. Its parameters must not be added to, frozen or unfrozen
            afterwards.
        swarm: The swarm to train in.
        target_batch_size: The number of samples in an epoch, over all peers.
        batch_size: The number of samples behind each call of ``step``. If it varies, pass it to
            ``step`` instead.
        scheduler: A scheduler of ``optimizer``. It advances once per epoch, and is part of the
            shared state.
        local_updates: Whether ``optimizer`` steps on every batch. An epoch then averages how far
            the parameters have moved, instead of the gradients.
        delayed: Whether the round runs in the background while training goes on. A later ``step``
            applies its result.
        max_grad_norm: The norm to which the mean gradient is clipped, or with ``local_updates``
            each batch's gradient.
        extra_tensors: Other tensors to average in each epoch, as a list or a map by name. By
            default the model's buffers are averaged, exactly.
        statistics: The entries of the optimizer's state to average in each epoch, such as
            ``"exp_avg_sq"``.
        average_state_every: If given, the parameters themselves are averaged once in this many
            epochs. A lossy ``state_codec`` requires it.
        codec: The codec for the gradients, or with ``local_updates`` for the parameters' changes.
        average_codec: The codec for ``extra_tensors``, ``statistics`` and averaged parameters.
        state_codec: The codec for the parameters that other peers download.
        key: Peers with the same key train together. A key that is already in use on this peer gets
            a number, as in ``"optimizer 2"``.
        matchmaking_time: The seconds for which a round waits for missing peers. It should be longer
            than the slowest peer's batch.
        **options: ``min_group_size`` (here 1 by default), ``quorum``, ``timeout``, ``reply_codec``
            and ``part_bytes``, as in ``Swarm.average``.

    Attributes:
        optimizer: The wrapped optimizer.
        scheduler: The scheduler that was passed in, or ``None``.
        samples: The number of samples that this peer has seen since it last began a round.
        last_round: The report of the last round that this peer applied, or ``None``.

    Raises:
        TypeError: An argument has the wrong type, an option is unknown, a parameter is a DTensor,
            ``scheduler`` is a ``ReduceLROnPlateau``, or ``optimizer`` is L-BFGS without
            ``local_updates``.
        ValueError: A number is not positive, the optimizer keeps no such statistic, or
            ``state_codec`` is lossy without ``average_state_every``.
        MismatchError: The swarm's state is for another model, or this peer began the swarm and
            others have long been training from other weights.
        thinwire.Error: Downloading the swarm's state failed.
    """

    _peers: ReplicatedState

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
        extra_tensors: ExtraTensors | None = None,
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
                "a lossy state_codec gives a new peer other weights: add average_state_every"
            )
        self._target_batch_size, self._batch_size = target_batch_size, batch_size
        self._max_norm = max_grad_norm
        self._local_updates, self._delayed, self._state_every = (
            local_updates,
            delayed,
            average_state_every,
        )
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        get_statistics(optimizer, self._statistics)

        self.samples = 0.0
        """The number of samples that this peer has seen since it last began a round."""
        # This peer's gradients, summed with their batch sizes as weights. With local updates, the
        # parameters as all peers had them after the last round.
        self._epoch_tensors = {name: upcast_copy(p) for name, p in self._trained.items()}
        self._used: set[str] = set()  # The parameters that have a gradient in that sum.
        self._reset_to_model()
        self._throughput = _ThroughputMeter()
        shared = self._epoch_tensors if local_updates else self._trained
        replica = self._make_replica(shared, for_updates(codec, average_codec), options)
        self._join_swarm(
            swarm, key, replica, state_codec, matchmaking_time=matchmaking_time, **options
        )

    @property
    def epoch(self) -> int:
        """The number of epochs that the shared state has been through."""
        return self._peers.version.step

    def step(
        self, closure: Callable[[], Any] | None = None, *, batch_size: float | None = None
    ) -> Any:
        """Add one batch's gradients to the epoch, and end the epoch if it is due.

        The gradients must be the mean over the batch. A batch with non-finite gradients is left
        out.

        Args:
            closure: Computes the loss and its gradients.
            batch_size: The number of samples in this batch. It defaults to the constructor's
                ``batch_size``.

        Returns:
            With a closure, its loss. Otherwise whether the epoch has changed.

        Raises:
            ValueError: There is no positive batch size, or parameters have been added, frozen or
                unfrozen.
            thinwire.Error: A round failed. Its gradients are kept for the next round.
        """
        if self._is_dummy_step(closure):
            return False
        samples = self._batch_size if batch_size is None else batch_size
        if samples is None or not 0 < samples < math.inf:
            raise ValueError("give a positive batch_size, to the optimizer or to step()")
        with self._writing_parameters(stepping=True) as before:
            with torch.enable_grad():
                loss = closure() if closure else None
            rate = self._throughput.add(samples)
            self._add_batch(samples, closure and self._replaying_first_call(closure, loss))
            if self._in_flight and (
                self._in_flight.round.done() or self.samples >= self._target_batch_size
            ):
                self._finish_round()
            # A step that has ended an epoch begins no round, so that a loop which stops at that
            # epoch leaves no round in flight.
            if self._peers.version == before and self._ready_for_round():
                self._peers.report(self.samples, rate)
                total = self.samples + self._peers.samples_of_others()
                if total >= self._target_batch_size or self._peers.is_awaited():
                    self._start_round()
                    if not self._delayed:
                        self._finish_round()
        self._throughput.resume()
        return loss if closure else self._peers.version != before

    def _replaying_first_call(self, closure: Callable[[], Any], loss: Any) -> Callable[[], Any]:
        """Wraps ``closure`` for the inner optimizer, so that its first call returns ``loss``.

        ``step`` has made that call already. Later calls run ``closure`` and clip the gradients.
        """
        first_loss = [loss]

        def inner_closure() -> Any:
            if first_loss:
                return first_loss.pop()
            loss = closure()
            self._clip()
            return loss

        return inner_closure

    @torch.no_grad()
    def _add_batch(self, samples: float, closure: Callable[[], Any] | None) -> None:
        """Adds the gradients to the epoch's sum, or with local updates steps on them."""
        gradients = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        if not all(gradient.to_dense().isfinite().all() for gradient in gradients.values()):
            return
        self.samples += samples
        if self._local_updates:
            with self._peers.lock:
                self._clip()
                self.optimizer.step(closure) if closure else self.optimizer.step()
        else:
            self._used.update(gradients)
            for name, gradient in gradients.items():
                self._epoch_tensors[name].add_(local_view(gradient.resolve_conj()), alpha=samples)

    def _collect_tensors(self, rounds: int, *, overlapped: bool = False) -> RoundTensors:
        tensors = RoundTensors(overlapped=overlapped)
        if self._local_updates:
            updates = {
                name: pseudo_gradient(self._epoch_tensors[name], p)
                for name, p in self._trained.items()
            }
            tensors.add_targets(self._trained)
        else:
            updates = {name: x / (self.samples or 1) for name, x in self._epoch_tensors.items()}
        tensors.add({f"{name}.grad": x for name, x in updates.items()}, "gradient")
        if self._state_every and (rounds + 1) % self._state_every == 0:
            shared = self._epoch_tensors if self._local_updates else self._trained
            tensors.add({name: upcast_copy(x) for name, x in shared.items()}, "parameter")
            tensors.add_targets(self._trained)
        with self._peers.lock:
            tensors.add_copies(get_statistics(self.optimizer, self._statistics), "optimizer")
        self._buffers.add_to(tensors)
        if not self._local_updates:
            tensors.add_numbers("used", [name in self._used for name in self._trained])
            # A scheduler that the caller steps is at a different point on each peer, so the peers
            # step with the mean of their hyperparameters.
            tensors.add_numbers("hyperparameters", hyperparameters.to_numbers(self.optimizer))
        return tensors

    def _start_round(self) -> None:
        self._submit_round(self.samples, overlapped=self._delayed)
        self.samples = 0.0
        if not self._local_updates:
            self._clear_gradient_sum()

    def _restore_contribution(self, pending: RoundInFlight) -> None:
        self.samples += pending.weight
        if not self._local_updates:
            self._used.update(pending.tensors.flagged_names("used", self._trained))
            for name, x in self._epoch_tensors.items():
                x.add_(pending.tensors.values[f"{name}.grad"], alpha=pending.weight)
        self._peers.report(self.samples)

    def _apply(self, tensors: RoundTensors, usable: bool) -> None:
        if not usable:
            return
        self._buffers.apply_change_flags(tensors)
        if self._local_updates:
            for name, shared in self._epoch_tensors.items():
                shared.copy_(tensors.values.get(name, shared) - tensors.values[f"{name}.grad"])
            tensors.write_back(overrides=self._epoch_tensors)
        else:
            tensors.write_back()
            self._step_on_means(tensors)
        if self.scheduler is not None:
            self.scheduler.step()

    def _step_on_means(self, tensors: RoundTensors) -> None:
        """Steps the inner optimizer on the mean gradients, and then restores the caller's ``grad``.

        A parameter that no peer had a gradient for gets none, so the optimizer skips it.
        """
        with restoring_gradients(self._trained.values()):
            for parameter in self._trained.values():
                parameter.grad = None
            tensors.write_gradients(self._trained)
            self._clip()
            with hyperparameters.replaced(self.optimizer, tensors.numbers("hyperparameters")):
                self.optimizer.step()

    def _clip(self) -> None:
        if self._max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._trained.values(), self._max_norm)

    def _clear_gradient_sum(self) -> None:
        self._used.clear()
        for x in self._epoch_tensors.values():
            x.zero_()

    def _restart_epoch(self, parameters: named_tensors.NamedTensors) -> None:
        self.samples = 0.0
        if self._local_updates:
            named_tensors.overwrite(self._epoch_tensors, parameters)
        else:
            self._clear_gradient_sum()

    def _reset_to_model(self) -> None:
        self._restart_epoch(self._trained)

    def _shared_state(self) -> dict[str, Any]:
        return self._shared_model_state(
            self._epoch_tensors if self._local_updates else {}, self.optimizer
        )

    def _load_shared_state(self, state: Mapping[str, Any]) -> None:
        self._restart_epoch(self._load_shared_model(state, self.optimizer))

    def _load_inner(self, state: Mapping[str, Any]) -> None:
        super()._load_inner(state)
        if not self._local_updates:  # All peers must step with the same statistics.
            self._publish_load(versioning.fingerprint(self.optimizer.state_dict()))

    def _local_state(self) -> dict[str, Any]:
        used = [name in self._used for name in self._trained]
        return {"held": self._epoch_tensors, "samples": self.samples, "used": used}

    def _check_state(self, state: Mapping[str, Any]) -> None:
        named_tensors.check_shapes(self._epoch_tensors, state["held"])

    def _load_local_state(self, state: Mapping[str, Any]) -> None:
        named_tensors.overwrite(self._epoch_tensors, state["held"])
        self.samples = state["samples"]
        used = state.get("used") or [x.any() for x in self._epoch_tensors.values()]
        self._used = {name for name, flag in zip(self._trained, used, strict=True) if flag}
