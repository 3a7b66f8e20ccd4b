"""Decentralised SGD, in its two orders."""

from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from thinwire._gossip.gossip import Gossip
from thinwire.torch._compat import version_counter
from thinwire.torch._reducer import Parameter
from thinwire.torch.decentralized._buckets import BucketQueue
from thinwire.torch.decentralized._mixing import MixingOptimizer, MixOptions
from thinwire.torch.decentralized._parameters import Models, Tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AdaptWithCombine(MixingOptimizer):
    """``x = Mix(x) - lr * g(x)``. The mixing runs beside the backward pass."""

    _sent: Tensors
    _mixed: Tensors

    def _start_communication(self) -> None:
        self._sent = {p: p.tensor.clone() for p in self._parameters}
        self._mixed = {p: torch.empty_like(x) for p, x in self._sent.items()}
        self._start_mixing(self._sent, outs=self._mixed)

    def _apply_mixed(self) -> None:
        for parameter, mixed in self._mixed.items():
            current = parameter.tensor  # What the user has written to it since the pass is kept.
            current.copy_(torch.where(current == self._sent[parameter], mixed, current))
        self._sent = self._mixed = {}

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._apply_mixed()
        if finite:
            self.optimizer.step()


class AdaptThenCombine(MixingOptimizer):
    """``x = Mix(x - lr * g(x))``.

    With ``overlap``, each bucket of parameters is stepped and mixed as soon as backward has its
    gradients. Nothing may then change those, so it rules out clipping and loss scaling.
    """

    _counts_forward = False

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        gossip: Gossip,
        *,
        overlap: bool = False,
        **options: "Unpack[MixOptions]",
    ) -> None:
        super().__init__(optimizer, model, gossip, **options)
        self._overlap = overlap
        self._buckets: BucketQueue | None = None
        self._gradient_versions: list[tuple[torch.Tensor, int]] = []

    def _on_backward(self) -> None:
        if self._buckets is not None:
            raise RuntimeError(
                "backward has already taken this step: raise local_steps to accumulate"
            )
        super()._on_backward()
        if self._overlap and self._communication_due:
            self._start_once()
            self._buckets = BucketQueue(self._parameters)

    def _on_gradient(self, parameter: Parameter) -> None:
        for bucket in self._buckets.mark_ready(parameter) if self._buckets else ():
            self._adapt_and_combine(bucket)

    def _on_backward_end(self) -> None:
        for bucket in self._buckets.flush() if self._buckets else ():
            self._adapt_and_combine(bucket)

    @torch.no_grad()
    def _adapt_and_combine(self, bucket: list[Parameter]) -> None:
        tensors = [parameter.tensor for parameter in bucket]
        chosen, groups = set(tensors), self.optimizer.param_groups
        all_params = [group["params"] for group in groups]
        try:
            for group in groups:
                group["params"] = [tensor for tensor in group["params"] if tensor in chosen]
            self.optimizer.step()
        finally:
            for group, members in zip(groups, all_params, strict=True):
                group["params"] = members
        self._gradient_versions += [
            (t.grad, version_counter(t.grad)) for t in tensors if t.grad is not None
        ]
        self._mix_bucket(bucket, tensors, "", tensors)

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        if self._buckets is None:
            if finite:
                self.optimizer.step()
            if communicates:
                self._start_mixing({p: p.tensor for p in self._parameters})
                self._wait()
            return
        versions, self._gradient_versions, self._buckets = self._gradient_versions, [], None
        if "found_inf" in vars(self) or any(
            version_counter(x) != version for x, version in versions
        ):
            raise RuntimeError(
                "the gradients were clipped or unscaled after backward had used them: "
                "pass overlap=False"
            )
