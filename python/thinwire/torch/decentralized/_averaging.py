"""Decentralized SGD, which mixes either alongside the gradient step or after it."""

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
    """Decentralized SGD: ``x = Mix(x) - lr * g(x)``.

    The mixing overlaps with the backward pass.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        mix: ``"gossip"``, ``"hierarchical"``, ``"global"`` (the mean of all ranks) or ``"none"``.
        schedule: A function from ``rounds`` to that round's ``self_weight``, ``src`` and ``dst``.
            It overrides the attributes of those names.
        rate: The consensus step size under a lossy codec, as in ``Gossip.average``.
        **options: ``codec``, ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and
            ``sync_buffers``, as described in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: This rank's own weight. It, ``src``, ``dst``, ``check`` and ``rate`` are passed
            to ``Gossip.average``, and may be set between steps.
        src: The weights of the ranks to receive from.
        dst: The ranks to send to, with or without weights.
        check: Whether each round checks that the ranks' ``src`` and ``dst`` agree. It is off by
            default.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, ``local_steps`` is below 1, or ``mix`` is
            unknown.
    """

    # The parameters as they were when the mixing began, and the tensors that receive its results.
    _sent: Tensors
    _mixed: Tensors

    def _start_communication(self) -> None:
        self._sent = {p: p.tensor.clone() for p in self._parameters}
        self._mixed = {p: torch.empty_like(x) for p, x in self._sent.items()}
        self._start_mixing(self._sent, outs=self._mixed)

    def _apply_mixed(self) -> None:
        for parameter, mixed in self._mixed.items():
            # Values that the user has written since the forward pass are kept.
            current = parameter.tensor
            current.copy_(torch.where(current == self._sent[parameter], mixed, current))
        self._sent = self._mixed = {}


class AdaptThenCombine(MixingOptimizer):
    """Decentralized SGD that steps first and then mixes: ``x = Mix(x - lr * g(x))``.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        overlap: Whether each bucket of parameters is stepped and mixed as soon as the backward pass
            has its gradients. The gradients must not change after that, which rules out clipping
            and loss scaling: ``step`` raises ``RuntimeError`` if it detects either.
        **options: ``mix``, ``schedule`` and ``rate``, as in ``AdaptWithCombine``. Also ``codec``,
            ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and ``sync_buffers``, as described
            in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: This rank's own weight. It, ``src``, ``dst``, ``check`` and ``rate`` are passed
            to ``Gossip.average``, and may be set between steps.
        src: The weights of the ranks to receive from.
        dst: The ranks to send to, with or without weights.
        check: Whether each round checks that the ranks' ``src`` and ``dst`` agree. It is off by
            default.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, ``local_steps`` is below 1, or ``mix`` is
            unknown.
    """

    _counts_forward_passes = False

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
        # Each gradient that has been stepped on, with its version counter at that time.
        self._gradient_versions: list[tuple[torch.Tensor, int]] = []

    def _on_backward(self) -> None:
        if self._buckets is not None:
            raise RuntimeError(
                "backward has already taken this step: raise local_steps to accumulate"
            )
        super()._on_backward()
        if self._overlap and self._communication_due:
            self._ensure_started()
            self._buckets = BucketQueue(self._parameters)

    def _on_gradient(self, parameter: Parameter) -> None:
        for bucket in self._buckets.mark_ready(parameter) if self._buckets else ():
            self._adapt_and_combine(bucket)

    def _on_backward_end(self) -> None:
        for bucket in self._buckets.flush() if self._buckets else ():
            self._adapt_and_combine(bucket)

    @torch.no_grad()
    def _adapt_and_combine(self, bucket: list[Parameter]) -> None:
        """Steps the wrapped optimizer on this bucket's parameters only, and starts mixing them."""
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
