"""1-bit Adam (Tang et al., 2021)."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from thinwire import _core
from thinwire._base import state_dicts
from thinwire._base.arguments import as_codec, export
from thinwire._collective import join
from thinwire._collective.group import Group
from thinwire._core import Codec
from thinwire._errors import DecodeError, MismatchError
from thinwire.torch import _compat, _state_tree
from thinwire.torch._reducer import is_finite, is_small
from thinwire.torch._swarm import _state_dicts, _versions
from thinwire.torch._swarm._buffers import Buffers
from thinwire.torch._swarm._loads import LoadDetector
from thinwire.torch._swarm._tensors import checksums, plain, refuse_dtensors, widened

_NO_GRADIENT = -1


class _Entry(NamedTuple):
    """A parameter in one step."""

    key: str
    parameter: torch.Tensor
    options: dict[str, Any]
    gradient: torch.Tensor
    """This rank's: a dense, unscaled copy in at least fp32."""


# GradScaler must not skip step() on the one rank that has overflowed, as the others are in it.
@_compat.supports_amp_scaling(True)
class OneBitAdam(torch.optim.Optimizer):
    """Adam that averages over the ranks itself, so the model is not wrapped in DDP.

    For ``warmup_steps`` it is ``torch.optim.AdamW`` on the exact mean of the gradients. Then the
    second moment is frozen, which leaves the update linear in the gradients, and each rank's own
    momentum is averaged through ``codec``. Small parameters stay exact. Making it is a collective,
    which gives every rank the parameters and the model's buffers of rank 0.

    A value whose first gradient comes after the warm-up, such as a rare token's embedding, has a
    warm-up of its own from then on.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        warmup_steps: int,
        group: Group | None = None,
        codec: Codec | str = "sign+ef",
    ) -> None:
        if warmup_steps < 1:
            raise ValueError("the second moment needs at least one step of warm-up")
        if not all(0 <= beta < 1 for beta in betas) or min(lr, eps, weight_decay) < 0:
            raise ValueError("betas are from 0 to below 1, and lr, eps and weight_decay from 0 up")
        if not isinstance(group, Group | None):
            raise TypeError(
                f"group must come from thinwire.init(), not be a {type(group).__name__}"
            )
        self._codec = as_codec(codec)
        self.group = group or join.init()
        self._streams = _core.Streams(self.group._seed, self.group.rank, self.group.size)
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"warmup_steps": warmup_steps})
        self._broadcast_buffers(0)
        self._loads, self._loaded = LoadDetector(self._parameters()), False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A collective, which gives every rank the new parameters of rank 0.

        Args:
            param_group: As for any PyTorch optimizer.

        Raises:
            TypeError: A parameter is a DTensor.
        """
        super().add_param_group(param_group)
        refuse_dtensors(self.param_groups[-1]["params"], "OneBitAdam")
        for parameter in self.param_groups[-1]["params"]:
            self.group.broadcast(plain(parameter))
        if hasattr(self, "_loads"):  # The constructor calls this too.
            self._loaded |= self._loads.check()
            self._loads = LoadDetector(self._parameters())

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A collective. If any rank's gradients are not finite, all skip the step.

        They also skip it if weights were loaded on some ranks only, and take those weights instead.

        Args:
            closure: Computes the loss and its gradients.

        Returns:
            The closure's loss, or ``None``.

        Raises:
            MismatchError: The ranks have different parameters, or states of different steps.
        """
        self._loaded |= self._loads.check()
        self._loads.count_step()
        try:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step()
        finally:
            self._loads.mark()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, with its residuals.

        Returns:
            ``state`` and ``param_groups``, which load with ``weights_only=True``.
        """
        own = state_dicts.as_tensors(state_dicts.pack("OneBitAdam", *self._streams.mark().save()))
        standard = super().state_dict()
        entries = {key: dict(entry) for key, entry in standard["state"].items()}
        # A new optimizer has no such entry, so torch.distributed.checkpoint would not load it.
        own["warm_until"] = {
            position: entry.pop("warm_until")
            for position, entry in entries.items()
            if "warm_until" in entry
        }
        own["stepped"] = list(entries)
        return standard | _state_dicts.attach(own, standard | {"state": entries}, self)

    def load_state_dict(self, state_dict: dict[str, Any], *, residuals: bool = True) -> None:
        """Resume from a checkpoint. Every rank must load one.

        Args:
            state_dict: What ``state_dict`` returned on this rank.
            residuals: With ``False`` the residuals start from zero, so any rank's state will do.

        Raises:
            DecodeError: The state is not that of a ``OneBitAdam``, or lacks its moments.
            ValueError: The state is for another rank or other parameters.
        """
        own, standard = _state_dicts.detach(state_dict)
        own = own or standard.get("thinwire", {})  # Earlier releases kept it there.
        streams = state_dicts.unpack(own, "OneBitAdam")
        keys = [key for options in standard["param_groups"] for key in options["params"]]
        entries = standard["state"]
        if any(keys[position] not in entries for position in own.get("stepped", ())):
            raise DecodeError(
                "the state lacks its moments. torch.distributed.checkpoint loads only those that "
                "exist already, so give it the result of get_optimizer_state_dict()"
            )
        for position, until in own.get("warm_until", {}).items():
            entries[keys[position]]["warm_until"] = until
        before = self._streams.mark()
        self._streams.load(*streams, residuals)
        try:
            with warnings.catch_warnings():  # Of the rounding that is undone below.
                warnings.filterwarnings("ignore", "Optimizer.load_state_dict .*casts")
                super().load_state_dict(dict(standard))
        except BaseException:
            self._streams.rewind(before)
            raise
        # The state is fp32 or integer, and PyTorch has just rounded it to each parameter's dtype.
        for key, parameter in zip(keys, self._parameters().values(), strict=True):
            for name in {"exp_avg", "exp_avg_sq", "warm_until"} & entries.get(key, {}).keys():
                self.state[parameter][name] = entries[key][name].to(parameter.device, copy=True)

    def _parameters(self) -> dict[str, torch.Tensor]:
        everyone = (p for options in self.param_groups for p in options["params"])
        return {str(position): parameter for position, parameter in enumerate(everyone)}

    def _step(self) -> None:
        everyone = [(p, options) for options in self.param_groups for p in options["params"]]
        entries = [
            _Entry(str(position), parameter, options, self._gradient(parameter))
            for position, (parameter, options) in enumerate(everyone)
            if parameter.requires_grad
        ]
        late = [self._first_gradients(entry) for entry in entries]
        if (counts := self._agree(entries, late)) is None:
            return
        late = self._gather(late, counts.clip(0))
        used = (counts != _NO_GRADIENT).any(0)
        chosen = [
            (entry, self._warm_until(entry, positions))
            for entry, positions, wanted in zip(entries, late, used, strict=True)
            if wanted
        ]
        messages = [self._messages(*each) for each in chosen]
        if messages and self._average([message for pair in messages for message in pair]):
            for each, pair in zip(chosen, messages, strict=True):
                self._update(*each, *(mean for mean, _, _ in pair))

    def _gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        gradient = widened(
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        )
        scale = getattr(self, "grad_scale", None)
        return gradient if scale is None else gradient.div_(scale.to(gradient.device))

    def _first_gradients(self, entry: _Entry) -> torch.Tensor:
        """The flat positions that have a gradient on this rank, but no second moment to use."""
        if not self._is_frozen(entry):
            return torch.empty(0, dtype=torch.int64, device="cpu")
        state = self.state[entry.parameter]
        first = (entry.gradient != 0) & (state["exp_avg_sq"] == 0)
        if "warm_until" in state:
            first &= state["warm_until"] <= state["step"]
        positions: torch.Tensor = first.flatten().nonzero().flatten().cpu()
        return positions

    def _agree(self, entries: list[_Entry], late: list[torch.Tensor]) -> np.ndarray | None:
        """Each rank's count of ``late`` positions for each entry, or ``None`` to skip the step."""
        finite = all(is_finite(entry.gradient) for entry in entries)
        steps = sum(state.get("step", 0) for state in self.state.values())
        counts = [
            _NO_GRADIENT if entry.parameter.grad is None else len(positions)
            for entry, positions in zip(entries, late, strict=True)
        ]
        table = self.group.all_gather(np.array([finite, self._loaded, steps, *counts], np.int64))
        all_finite, loaded, all_steps = table[:, :3].T
        if len(set(all_steps)) > 1:
            raise MismatchError(
                "the ranks' optimizers have taken different numbers of steps: call load_state_dict "
                "on every rank, with residuals=False if the state is another rank's"
            )
        self._loaded = False
        if loaded.any() and self._take_weights_of(int(loaded.argmax())):
            return None
        return table[:, 3:] if all_finite.all() else None

    def _take_weights_of(self, source: int) -> bool:
        """Returns whether any rank had other weights, whose gradients are then of no use."""
        parameters = self._parameters()
        digests = self.group.all_gather(np.array(_versions.digest(checksums(parameters))))
        if len(set(digests)) == 1:
            return False
        for parameter in parameters.values():
            self.group.broadcast(plain(parameter), source)
        self._broadcast_buffers(source)
        return True

    def _broadcast_buffers(self, source: int) -> None:
        if self.group.size > 1:
            buffers = Buffers(self._parameters(), None)
            given = _state_tree.broadcast(buffers.tensors(), source, self.group)
            if given.keys() == buffers.tensors().keys():  # Otherwise the models differ.
                buffers.overwrite(given)

    def _gather(self, late: list[torch.Tensor], counts: np.ndarray) -> list[torch.Tensor]:
        """For each entry, the positions of all ranks."""
        if not counts.any():
            return late
        joined = self.group.all_gather(torch.cat(late), sizes=counts.sum(1).tolist())
        pieces = joined.split(counts.ravel().tolist())
        return [torch.cat(pieces[number :: len(late)]) for number in range(len(late))]

    def _warm_until(self, entry: _Entry, late: torch.Tensor) -> torch.Tensor | None:
        """The step at which each late value's own warm-up ends, if any is in one."""
        state = self.state.get(entry.parameter, {})
        until: torch.Tensor | None = state.get("warm_until")
        if len(late) == 0:
            return until
        if until is None:
            until = torch.zeros_like(entry.gradient, dtype=torch.int32)
        # A copy, since the step may yet be skipped.
        return until.put(
            late.to(until.device),
            until.new_full(late.shape, state["step"] + entry.options["warmup_steps"]),
        )

    def _is_frozen(self, entry: _Entry) -> bool:
        steps: int = self.state.get(entry.parameter, {}).get("step", 0)
        return steps >= entry.options["warmup_steps"] and not is_small("", entry.parameter)

    def _messages(
        self, entry: _Entry, warm_until: torch.Tensor | None
    ) -> list[tuple[torch.Tensor, Codec, str]]:
        """What to average: the gradient or the momentum, and then the late values' gradients."""
        if not self._is_frozen(entry):
            return [(entry.gradient, as_codec("none"), entry.key)]
        state, options = self.state[entry.parameter], entry.options
        late, frozen = [], state["exp_avg_sq"] > 0
        if warm_until is not None:
            warming = warm_until > state["step"]
            late = [(entry.gradient[warming], as_codec("none"), f"{entry.key} late")]
            frozen &= ~warming
        # In units of the update. One magnitude serves a whole block, and in the momentum's own
        # units it would be a giant step wherever the second moment is small.
        momentum = torch.lerp(
            state["exp_avg"], entry.gradient, 1 - options["betas"][0], out=entry.gradient
        )
        momentum /= _denominator(state["exp_avg_sq"], options, options["warmup_steps"])
        return [(momentum.mul_(frozen), self._codec, entry.key), *late]

    def _average(self, messages: list[tuple[torch.Tensor, Codec, str]]) -> bool:
        """In place. Returns whether the means are finite, and if not, keeps the old residuals."""
        parts = [(export(x), codec, key, None) for x, codec, key in messages]
        before = self._streams.mark()
        future = self.group._core.all_reduce(parts, _core.ReduceOp.mean, streams=self._streams)
        self.group._conclude(future, lambda: None, async_op=False)
        if not (finite := all(is_finite(x) for x, _, _ in messages)):
            self._streams.rewind(before)
        return finite

    def _update(
        self,
        entry: _Entry,
        warm_until: torch.Tensor | None,
        mean: torch.Tensor,
        late_mean: torch.Tensor | None = None,
    ) -> None:
        frozen, state, options = self._is_frozen(entry), self.state[entry.parameter], entry.options
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(mean), exp_avg_sq=torch.zeros_like(mean))
        state["step"] += 1
        first, second, step = state["exp_avg"], state["exp_avg_sq"], state["step"]
        if not frozen:
            direction = _adam(first, second, mean, options, step)
        else:
            direction = mean.mul_(second > 0)  # A sign cannot say zero.
            state["exp_avg"] = direction * _denominator(second, options, options["warmup_steps"])
        if warm_until is not None and late_mean is not None:
            warming = warm_until >= step
            moments = first[warming], second[warming]
            direction[warming] = _adam(*moments, late_mean, options, step)
            state["exp_avg"][warming], second[warming] = moments
            state["warm_until"] = warm_until
            if warm_until.max() <= step:
                del state["warm_until"]
        values = plain(entry.parameter)
        values.mul_(1 - options["lr"] * options["weight_decay"])
        values.sub_(direction, alpha=options["lr"] / (1 - options["betas"][0] ** step))


def _adam(
    first: torch.Tensor,
    second: torch.Tensor,
    gradient: torch.Tensor,
    options: dict[str, Any],
    step: int,
) -> torch.Tensor:
    """Updates the moments. Returns the step's direction, but for the first's bias correction."""
    beta1, beta2 = options["betas"]
    first.lerp_(gradient, 1 - beta1)
    second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    return first / _denominator(second, options, step)


def _denominator(second: torch.Tensor, options: dict[str, Any], steps: int) -> torch.Tensor:
    corrected: torch.Tensor = second / (1 - options["betas"][1] ** steps)
    return corrected.sqrt_().add_(options["eps"])
