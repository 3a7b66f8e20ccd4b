"""1-bit Adam (Tang et al., 2021)."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from thinwire import _core, _join, _state
from thinwire._arguments import as_codec, export
from thinwire._core import Codec
from thinwire._group import Group
from thinwire.torch._exchange import is_finite, is_small


class OneBitAdam(torch.optim.Optimizer):
    """Adam that averages over the ranks itself, so the model is not wrapped in DDP.

    For ``warmup_steps`` it is ``torch.optim.AdamW`` on the exact mean of the gradients. Then the
    second moment is frozen, which leaves the update linear in the gradients, and each rank's own
    momentum is averaged through ``codec``. Small parameters stay exact. Making it is a collective,
    which gives every rank the parameters of rank 0.
    """

    # GradScaler must not skip step() on the one rank that has overflowed, as the others are in it.
    _step_supports_amp_scaling = True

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
        self.group = group or _join.init()
        self._streams = _core.Streams(self.group._seed, self.group.rank, self.group.size)
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"warmup_steps": warmup_steps})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            self.group.broadcast(parameter)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A collective. If any rank's gradients are not finite, all skip the step."""
        with torch.enable_grad():
            loss = closure() if closure else None
        everyone = [(p, options) for options in self.param_groups for p in options["params"]]
        trained = {str(key): entry for key, entry in enumerate(everyone) if entry[0].requires_grad}
        messages = {key: self._message(*entry) for key, entry in trained.items()}
        parts = [
            (export(messages[key]), self._codec_of(*entry), key, None)
            for key, entry in trained.items()
        ]
        before = self._streams.mark()
        future = self.group._core.all_reduce(parts, _core.ReduceOp.mean, streams=self._streams)
        self.group._conclude(future, lambda: None, async_op=False)
        if not all(map(is_finite, messages.values())):
            self._streams.rewind(before)
            return loss
        for key, entry in trained.items():
            self._update(*entry, messages[key])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """With this rank's residuals, so each rank saves its own."""
        residuals = _state.as_tensors(_state.pack("OneBitAdam", *self._streams.mark().save()))
        return super().state_dict() | {"thinwire": residuals}

    def load_state_dict(self, state_dict: dict[str, Any], *, residuals: bool = True) -> None:
        before = self._streams.mark()
        self._streams.load(*_state.unpack(state_dict.get("thinwire", {}), "OneBitAdam"), residuals)
        try:
            with warnings.catch_warnings():  # Of the rounding that is undone below.
                warnings.filterwarnings("ignore", "Optimizer.load_state_dict .*casts")
                super().load_state_dict(state_dict)
        except BaseException:
            self._streams.rewind(before)
            raise
        # The moments are fp32, and PyTorch has just rounded them to each parameter's dtype.
        saved = (key for options in state_dict["param_groups"] for key in options["params"])
        own = (p for options in self.param_groups for p in options["params"])
        for key, parameter in zip(saved, own, strict=True):
            for name in {"exp_avg", "exp_avg_sq"} & state_dict["state"].get(key, {}).keys():
                self.state[parameter][name] = state_dict["state"][key][name].to(
                    parameter.device, copy=True
                )

    def _state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        state: dict[str, Any] = self.state[parameter]
        if not state:
            zeros = torch.zeros_like(
                parameter, dtype=torch.promote_types(parameter.dtype, torch.float32)
            )
            state.update(step=0, exp_avg=zeros, exp_avg_sq=zeros.clone())
        return state

    def _is_frozen(self, parameter: torch.Tensor, options: dict[str, Any]) -> bool:
        warm = self._state_of(parameter)["step"] >= options["warmup_steps"]
        return warm and not is_small("", parameter)

    def _codec_of(self, parameter: torch.Tensor, options: dict[str, Any]) -> Codec:
        return self._codec if self._is_frozen(parameter, options) else as_codec("none")

    def _denominator(
        self, state: dict[str, Any], options: dict[str, Any], steps: int
    ) -> torch.Tensor:
        corrected: torch.Tensor = state["exp_avg_sq"] / (1 - options["betas"][1] ** steps)
        return corrected.sqrt_().add_(options["eps"])

    def _message(self, parameter: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
        state = self._state_of(parameter)
        gradient = torch.zeros_like(state["exp_avg"])
        if parameter.grad is not None:
            scale = getattr(self, "grad_scale", None)
            gradient.copy_(parameter.grad.to_dense()).div_(1 if scale is None else scale)
        if not self._is_frozen(parameter, options):
            return gradient
        # In units of the update. One magnitude serves a whole block, and in the momentum's own
        # units it would be a giant step wherever the second moment is small.
        momentum: torch.Tensor = state["exp_avg"].lerp(gradient, 1 - options["betas"][0])
        momentum /= self._denominator(state, options, options["warmup_steps"])
        return momentum.mul_(state["exp_avg_sq"] > 0)

    def _update(self, parameter: torch.Tensor, options: dict[str, Any], mean: torch.Tensor) -> None:
        state, (beta1, beta2) = self._state_of(parameter), options["betas"]
        frozen = self._is_frozen(parameter, options)
        state["step"] += 1
        if frozen:
            # A sign cannot say zero, so what had no gradient in the warm-up is masked.
            direction = mean.mul_(state["exp_avg_sq"] > 0)
            state["exp_avg"] = direction * self._denominator(
                state, options, options["warmup_steps"]
            )
        else:
            state["exp_avg"].lerp_(mean, 1 - beta1)
            state["exp_avg_sq"].mul_(beta2).addcmul_(mean, mean, value=1 - beta2)
            direction = state["exp_avg"] / self._denominator(state, options, state["step"])
        parameter.mul_(1 - options["lr"] * options["weight_decay"])
        parameter.sub_(direction, alpha=options["lr"] / (1 - beta1 ** state["step"]))
