"""1-bit Adam (Tang et al., 2021).

A value of a parameter is called late if its first non-zero gradient comes after the warm-up. Its
frozen second moment is zero and so unusable, and the value gets a warm-up of its own.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from thinwire import _core
from thinwire._base import dcp, state_dicts
from thinwire._base.arguments import as_codec, export
from thinwire._collective import join
from thinwire._collective.group import Group, check_group
from thinwire._core import Codec
from thinwire._errors import DecodeError, MismatchError
from thinwire.torch import _compat
from thinwire.torch._delegating import is_called_from_grad_scaler
from thinwire.torch._model_search import find_models
from thinwire.torch._reducer import is_small
from thinwire.torch._replicas import Replicas
from thinwire.torch._tensors import is_finite, local_view, refuse_dtensors, upcast_copy

_NO_GRADIENT = -1
"""Sent in place of a parameter's count of late values if this rank has no gradient for it."""


class _Entry(NamedTuple):
    """A parameter and its gradient during one step."""

    key: str
    parameter: torch.Tensor
    options: dict[str, Any]
    """The parameter's entry in ``param_groups``."""
    gradient: torch.Tensor
    """This rank's gradient, as a dense, unscaled copy in at least fp32."""


# GradScaler must not skip step() on a rank that has overflowed, because step() is a collective.
@_compat.supports_amp_scaling(property(is_called_from_grad_scaler))
class OneBitAdam(torch.optim.Optimizer):
    """1-bit Adam: an optimizer that averages over the ranks itself, for a model without DDP.

    For ``warmup_steps`` steps it is ``torch.optim.AdamW`` on the exact mean of the gradients. Then
    the second moment is frozen, which makes the update linear in the gradients, and the ranks'
    momenta are averaged through ``codec``. Small parameters (see ``is_small``) stay on exact AdamW.
    A value whose first gradient comes after the warm-up, such as a rare token's embedding, starts
    its own warm-up at that step.

    The constructor is a collective. It gives every rank the buffers and the parameters of rank 0,
    including frozen parameters.

    Args:
        params: The parameters or parameter groups, as for any PyTorch optimizer.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the denominator of the update.
        weight_decay: The decoupled weight decay, as in AdamW.
        warmup_steps: The number of exact steps before the second moment is frozen. At least 1.
        group: The ranks to average over. By default ``thinwire.init()`` makes a new group.
        codec: The codec for the momentum after the warm-up.

    Attributes:
        group: The group that the optimizer averages over.

    Raises:
        ValueError: A hyperparameter is out of range, or the codec is unknown.
        TypeError: ``group`` is not a ``Group``, or a parameter is a DTensor.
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
        if group is not None:
            check_group(group)
        self._codec = as_codec(codec)
        self.group = group or join.init()
        self._streams = _core.Streams(self.group._seed, self.group.rank, self.group.size)
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"warmup_steps": warmup_steps})
        self._replicas: Replicas = self._make_replicas(0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group, and give every rank the new parameters of rank 0.

        This method is a collective.

        Args:
            param_group: The parameters and their options, as for any PyTorch optimizer.

        Raises:
            TypeError: A parameter is a DTensor.
        """
        super().add_param_group(param_group)
        refuse_dtensors(self.param_groups[-1]["params"], "OneBitAdam")
        if hasattr(self, "_replicas"):  # False while the constructor adds the first groups.
            loaded = self._replicas.gather_flags(self._replicas.is_loaded)
            self._replicas = self._make_replicas(int(loaded.argmax()))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Average over the ranks and update the parameters. This method is a collective.

        All ranks skip the update if any rank has a non-finite gradient. If weights were loaded on
        only some ranks, all ranks skip the update and take those weights.

        Args:
            closure: Computes the loss and its gradients.

        Returns:
            The closure's loss, or ``None`` without a closure.

        Raises:
            MismatchError: The ranks have different parameters, or their optimizers have taken
                different numbers of steps.
        """
        with self._replicas.stepping() as loaded:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step(loaded)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, including its residuals. Each rank must save its own.

        Returns:
            A dictionary with ``state`` and ``param_groups``, which loads with
            ``torch.load(weights_only=True)``.
        """
        rank_state = state_dicts.as_tensors(
            state_dicts.pack("OneBitAdam", *self._streams.mark().save())
        )
        standard = super().state_dict()
        entries = {key: dict(entry) for key, entry in standard["state"].items()}
        # A new optimizer's state has no "warm_until", so torch.distributed.checkpoint would not
        # load that key from the standard state.
        rank_state["warm_until"] = {
            position: entry.pop("warm_until")
            for position, entry in entries.items()
            if "warm_until" in entry
        }
        rank_state["stepped"] = list(entries)
        return standard | dcp.attach(rank_state, standard | {"state": entries}, self)

    def load_state_dict(self, state_dict: dict[str, Any], *, residuals: bool = True) -> None:
        """Resume from a checkpoint. Every rank must call this method.

        Args:
            state_dict: What ``state_dict`` returned on this rank.
            residuals: With ``False`` the residuals start from zero, and any rank's state is
                accepted.

        Raises:
            DecodeError: The state does not come from a ``OneBitAdam``, or lacks its moments.
            ValueError: The state is for another rank or other parameters.
        """
        rank_state, standard = dcp.detach(state_dict)
        # Earlier releases saved this rank's state under a top-level key.
        rank_state = rank_state or standard.get("thinwire", {})
        streams = state_dicts.unpack(rank_state, "OneBitAdam")
        keys = [key for options in standard["param_groups"] for key in options["params"]]
        entries = standard["state"]
        if any(keys[position] not in entries for position in rank_state.get("stepped", ())):
            raise DecodeError(
                "the state lacks its moments. torch.distributed.checkpoint loads only those that "
                "exist already, so give it the result of get_optimizer_state_dict()"
            )
        for position, until in rank_state.get("warm_until", {}).items():
            entries[keys[position]]["warm_until"] = until
        before = self._streams.mark()
        self._streams.load(*streams, residuals)
        try:
            with warnings.catch_warnings():  # PyTorch warns of the cast that is undone below.
                warnings.filterwarnings("ignore", "Optimizer.load_state_dict .*casts")
                super().load_state_dict(dict(standard))
        except BaseException:
            self._streams.rewind(before)
            raise
        # PyTorch has cast the state to each parameter's dtype. Restore the saved fp32 and integer
        # tensors.
        for key, parameter in zip(keys, self._parameters(), strict=True):
            for name in {"exp_avg", "exp_avg_sq", "warm_until"} & entries.get(key, {}).keys():
                self.state[parameter][name] = entries[key][name].to(parameter.device, copy=True)

    def _parameters(self) -> list[torch.Tensor]:
        return [p for options in self.param_groups for p in options["params"]]

    def _step(self, loaded: bool) -> None:
        all_parameters = [(p, options) for options in self.param_groups for p in options["params"]]
        entries = [
            _Entry(str(position), parameter, options, self._unscaled_gradient(parameter))
            for position, (parameter, options) in enumerate(all_parameters)
            if parameter.requires_grad
        ]
        late = [self._late_positions(entry) for entry in entries]
        if (counts := self._exchange_status(entries, late, loaded)) is None:
            return
        late = self._gather_late_positions(late, counts.clip(0))
        used = (counts != _NO_GRADIENT).any(0)
        to_update = [
            (entry, self._warm_until(entry, positions))
            for entry, positions, is_used in zip(entries, late, used, strict=True)
            if is_used
        ]
        messages = [self._messages_for(*item) for item in to_update]
        if messages and self._average([message for pair in messages for message in pair]):
            for item, pair in zip(to_update, messages, strict=True):
                self._update(*item, *(mean for mean, _, _ in pair))

    def _unscaled_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        gradient = upcast_copy(
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        )
        scale = getattr(self, "grad_scale", None)
        return gradient if scale is None else gradient.div_(scale.to(gradient.device))

    def _late_positions(self, entry: _Entry) -> torch.Tensor:
        """The flat positions of the values that become late in this step, on this rank.

        Such a value has a non-zero gradient, a frozen second moment of zero, and no warm-up in
        progress.
        """
        if not self._is_frozen(entry):
            return torch.empty(0, dtype=torch.int64, device="cpu")
        state = self.state[entry.parameter]
        is_late = (entry.gradient != 0) & (state["exp_avg_sq"] == 0)
        if "warm_until" in state:
            is_late &= state["warm_until"] <= state["step"]
        positions: torch.Tensor = is_late.flatten().nonzero().flatten().cpu()
        return positions

    def _exchange_status(
        self, entries: list[_Entry], late: list[torch.Tensor], loaded: bool
    ) -> np.ndarray | None:
        """A collective in which the ranks agree on whether to take the step.

        Returns ``None`` to skip the step. Otherwise returns the number of late positions, or
        ``_NO_GRADIENT``, with a row for each rank and a column for each entry. If any rank has
        loaded weights, the first such rank broadcasts them.
        """
        finite = all(is_finite(entry.gradient) for entry in entries)
        steps = sum(state.get("step", 0) for state in self.state.values())
        counts = [
            _NO_GRADIENT if entry.parameter.grad is None else len(positions)
            for entry, positions in zip(entries, late, strict=True)
        ]
        table = self.group.all_gather(np.array([finite, loaded, steps, *counts], np.int64))
        all_finite, has_loaded, all_steps = table[:, :3].T
        if len(set(all_steps)) > 1:
            raise MismatchError(
                "the ranks' optimizers have taken different numbers of steps: call load_state_dict "
                "on every rank, with residuals=False if the state is another rank's"
            )
        if has_loaded.any():
            replaced = self._replicas.broadcast(int(has_loaded.argmax()))
            self._replicas.mark()
            # Some rank's gradients were computed with the weights that were just replaced.
            if self._replicas.gather_flags(replaced).any():
                return None
        return table[:, 3:] if all_finite.all() else None

    def _make_replicas(self, source: int) -> Replicas:
        """A collective that gives every rank the weights and buffers of rank ``source``."""
        models = find_models(self._parameters()) if self.group.size > 1 else []
        all_models = torch.nn.ModuleList(models)
        counts = np.array([len([*all_models.parameters()]), len([*all_models.buffers()])])
        models_match = (self.group.all_gather(counts) == counts).all()
        replicas = Replicas(models if models_match else [], self, self.group, sync_buffers=False)
        replicas.broadcast(source)
        return replicas

    def _gather_late_positions(
        self, late: list[torch.Tensor], counts: np.ndarray
    ) -> list[torch.Tensor]:
        """For each entry, the late positions of all ranks together."""
        if not counts.any():
            return late
        joined = self.group.all_gather(torch.cat(late), sizes=counts.sum(1).tolist())
        pieces = joined.split(counts.ravel().tolist())
        return [torch.cat(pieces[index :: len(late)]) for index in range(len(late))]

    def _warm_until(self, entry: _Entry, late: torch.Tensor) -> torch.Tensor | None:
        """The step at which each value's own warm-up ends, or None if no value is warming up."""
        state = self.state.get(entry.parameter, {})
        until: torch.Tensor | None = state.get("warm_until")
        if len(late) == 0:
            return until
        if until is None:
            until = torch.zeros_like(entry.gradient, dtype=torch.int32)
        # Return a copy, because the step may still be skipped.
        return until.put(
            late.to(until.device),
            until.new_full(late.shape, state["step"] + entry.options["warmup_steps"]),
        )

    def _is_frozen(self, entry: _Entry) -> bool:
        """Whether the second moment is frozen. A small parameter's never is."""
        steps: int = self.state.get(entry.parameter, {}).get("step", 0)
        return steps >= entry.options["warmup_steps"] and not is_small("", entry.parameter)

    def _messages_for(
        self, entry: _Entry, warm_until: torch.Tensor | None
    ) -> list[tuple[torch.Tensor, Codec, str]]:
        """The tensors to average for one parameter, each with its codec and key.

        The first is the gradient or, once the second moment is frozen, the momentum. If late values
        are warming up, their exact gradients follow.
        """
        if not self._is_frozen(entry):
            return [(entry.gradient, as_codec("none"), entry.key)]
        state, options = self.state[entry.parameter], entry.options
        late_messages, frozen = [], state["exp_avg_sq"] > 0
        if warm_until is not None:
            warming = warm_until > state["step"]
            late_messages = [(entry.gradient[warming], as_codec("none"), f"{entry.key} late")]
            frozen &= ~warming
        # Send the momentum divided by Adam's denominator. The codec uses one magnitude for a whole
        # block, and without the division that magnitude would cause a huge update wherever the
        # second moment is small.
        momentum = torch.lerp(
            state["exp_avg"], entry.gradient, 1 - options["betas"][0], out=entry.gradient
        )
        momentum /= _denominator(state["exp_avg_sq"], options, options["warmup_steps"])
        return [(momentum.mul_(frozen), self._codec, entry.key), *late_messages]

    def _average(self, messages: list[tuple[torch.Tensor, Codec, str]]) -> bool:
        """Averages the messages in place, and returns whether all means are finite.

        If a mean is non-finite, the residuals are rolled back.
        """
        parts = [(export(x), codec, key, None) for x, codec, key in messages]
        before = self._streams.mark()
        future = self.group._core.all_reduce(parts, _core.ReduceOp.mean, streams=self._streams)
        self.group._wait(future)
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
        """Updates a parameter and its moments from the means of what ``_messages_for`` listed."""
        frozen, state, options = self._is_frozen(entry), self.state[entry.parameter], entry.options
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(mean), exp_avg_sq=torch.zeros_like(mean))
        state["step"] += 1
        exp_avg, exp_avg_sq, step = state["exp_avg"], state["exp_avg_sq"], state["step"]
        if not frozen:
            direction = _adam_direction(exp_avg, exp_avg_sq, mean, options, step)
        else:
            direction = mean.mul_(exp_avg_sq > 0)  # The sign codec cannot represent zero.
            state["exp_avg"] = direction * _denominator(
                exp_avg_sq, options, options["warmup_steps"]
            )
        if warm_until is not None and late_mean is not None:
            warming = warm_until >= step
            moments = exp_avg[warming], exp_avg_sq[warming]
            direction[warming] = _adam_direction(*moments, late_mean, options, step)
            state["exp_avg"][warming], exp_avg_sq[warming] = moments
            state["warm_until"] = warm_until
            if warm_until.max() <= step:
                del state["warm_until"]
        values = local_view(entry.parameter)
        values.mul_(1 - options["lr"] * options["weight_decay"])
        values.sub_(direction, alpha=options["lr"] / (1 - options["betas"][0] ** step))


def _adam_direction(
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    gradient: torch.Tensor,
    options: dict[str, Any],
    step: int,
) -> torch.Tensor:
    """Updates both moments in place, and returns the update's direction.

    The direction does not include the first moment's bias correction.
    """
    beta1, beta2 = options["betas"]
    exp_avg.lerp_(gradient, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    return exp_avg / _denominator(exp_avg_sq, options, step)


def _denominator(exp_avg_sq: torch.Tensor, options: dict[str, Any], steps: int) -> torch.Tensor:
    """Adam's denominator: the root of the bias-corrected second moment, plus ``eps``."""
    corrected: torch.Tensor = exp_avg_sq / (1 - options["betas"][1] ** steps)
    return corrected.sqrt_().add_(options["eps"])
