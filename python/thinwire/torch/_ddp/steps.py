"""One synchronised backward pass of DDP, which sends its gradients in batches.

A gradient comes from DDP's bucket, or under a shortcut straight from autograd. Either way a rank
sends the same batches with the same bits, so ranks need not agree on whether to take a shortcut.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch
from torch.futures import Future

from thinwire.torch._ddp.shortcuts import Shortcut
from thinwire.torch._reducer import Parameter, Reduction, as_real

# In values. Each batch wakes a thread here and on every peer, which is what more of them cost.
_SMALLEST_BATCH = 1 << 17
_LARGEST_BATCH = 1 << 21
_EARLY_VALUES = 1 << 24
"""The most that leave ahead of their buckets, since their means need memory of their own."""

Batch: TypeAlias = Sequence[Parameter]


class Plan:
    """The order in which gradients leave. It follows DDP's buckets, which all ranks share."""

    def __init__(self, buckets: Sequence[Batch]) -> None:
        self.batches: list[Batch] = []
        """Small at first, so that the link starts early, and last, where nothing hides them."""
        self.early: set[Parameter] = set()
        """Those that may leave ahead of their buckets: the last, which gain the most by it."""
        self.members = {parameter for bucket in buckets for parameter in bucket}
        before, after = 0, sum(parameter.tensor.numel() for parameter in self.members)
        for bucket in buckets:
            batch, size = [], 0
            for parameter in bucket:
                if after <= _EARLY_VALUES:
                    self.early.add(parameter)
                batch.append(parameter)
                size += parameter.tensor.numel()
                after -= parameter.tensor.numel()
                enough = max(_SMALLEST_BATCH, min(before, after // 2, _LARGEST_BATCH))
                if size >= enough or parameter is bucket[-1]:
                    self.batches.append(batch)
                    batch, before, size = [], before + size, 0


class Step:
    """Without a plan, each bucket is a batch."""

    def __init__(
        self, plan: Plan | None, shortcut: Shortcut, send: Callable[[list[Reduction]], None]
    ) -> None:
        self.shortcut = shortcut
        self.buckets: list[Batch] = []
        """The dense ones that have come."""
        self.in_buckets = 0
        """How many gradients have come in buckets, dense or sparse."""
        self._plan, self._send = plan, send
        self._batches_sent = 0
        self._slots: dict[Parameter, torch.Tensor] = {}
        """Each gradient's place in its bucket."""
        self._grads: dict[Parameter, torch.Tensor] = {}
        """What autograd has left in ``grad``. Only ever read: others may share that memory."""
        self._adopted: set[Parameter] = set()
        """Those whose ``grad`` is the very memory that this backward pass computed."""
        self._means: dict[Parameter, torch.Tensor] = {}
        """Of the gradients that left from ``_grads``. The others are averaged in their slots."""
        self._futures: list[tuple[Future[torch.Tensor], torch.Tensor]] = []

    def on_bucket(self, members: Batch, buffer: torch.Tensor) -> Future[torch.Tensor]:
        future: Future[torch.Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        self._futures.append((future, buffer))
        self.in_buckets += len(members)
        if not buffer.is_sparse:
            self.buckets.append(members)
            shapes = [_in_bucket_order(p.tensor.detach(), p).shape for p in members]
            slots = as_real(buffer.detach()).view(-1).split([shape.numel() for shape in shapes])
            self._slots.update(zip(members, map(torch.Tensor.view, slots, shapes), strict=True))
            self._send_ready(members)
        return future

    def on_accumulated(self, parameter: Parameter, arrived: torch.Tensor | None) -> None:
        """Called once backward has added ``arrived`` to the parameter's ``grad``."""
        assert self._plan is not None
        grad = parameter.tensor.grad
        if self.shortcut is Shortcut.DIRECT and parameter in self._plan.members:
            if parameter in self._grads:
                raise RuntimeError(
                    f"backward has added to the gradient of {parameter.name} twice in one step. If "
                    "it does so in every step, pass static_graph=True to DistributedDataParallel"
                )
            if grad is not None and arrived is not None and grad.data_ptr() == arrived.data_ptr():
                self._adopted.add(parameter)
            self.add(parameter, torch.zeros_like(parameter.tensor) if grad is None else grad)
        elif grad is not None and parameter in self._plan.early and parameter not in self._grads:
            # As a view of its bucket, grad keeps the layout that the parameter had when DDP built
            # the bucket. If that has changed since, only the bucket has the values in DDP's order.
            same_layout = grad.stride() == parameter.tensor.stride()
            if same_layout:
                self.add(parameter, grad)

    def add(self, parameter: Parameter, grad: torch.Tensor) -> None:
        self._grads[parameter] = grad
        self._send_ready([parameter])

    @property
    def all_sent(self) -> bool:
        return self._plan is not None and self._batches_sent == len(self._plan.batches)

    def check_not_begun(self) -> None:
        """The check that DDP makes before a forward pass, for a step that DDP takes no part in."""
        if self._plan is not None and self._grads:
            missing = sorted(parameter.name for parameter in self._plan.members - {*self._grads})
            raise RuntimeError(
                f"the last backward pass ended with no gradient for {', '.join(missing[:5])}"
                f"{' and others' if missing[5:] else ''}. If parameters may go unused, pass "
                "find_unused_parameters=True to DistributedDataParallel"
                if missing
                else "the last backward pass failed before its gradients were averaged"
            )

    def _send_ready(self, latest: Batch) -> None:
        if self._plan is None:
            self._send(list(map(self._reduction, latest)))
            return
        for batch in self._plan.batches[self._batches_sent :]:
            if not all(p in self._grads or p in self._slots for p in reversed(batch)):
                return
            self._send(list(map(self._reduction, batch)))
            self._batches_sent += 1

    def _reduction(self, parameter: Parameter) -> Reduction:
        if parameter in self._slots:
            return parameter, self._slots[parameter], None
        grad = self._grads[parameter].detach()
        mean = self._means[parameter] = torch.empty_like(grad)
        return parameter, _in_bucket_order(grad, parameter), _in_bucket_order(mean, parameter)

    def results(self) -> Iterable[torch.Tensor]:
        """Every dense mean, once the exchange has ended."""
        return (self._slots | self._means).values()

    @torch.no_grad()
    def deliver(self, factor: float) -> None:
        """Hands the means to DDP, or where no bucket has come, puts them in ``grad``."""
        for parameter, mean in self._means.items():
            grad = parameter.tensor.grad
            if parameter in self._slots:
                self._slots[parameter].copy_(_in_bucket_order(mean, parameter))
            elif grad is None:
                parameter.tensor.grad = mean
            elif parameter in self._adopted and grad is self._grads[parameter]:
                grad.data = mean
            else:
                grad.copy_(mean)  # The caller may hold views of it.
        for future, buffer in self._futures:
            future.set_result(buffer if factor == 1 else buffer.mul_(factor))


def _in_bucket_order(tensor: torch.Tensor, parameter: Parameter) -> torch.Tensor:
    """DDP lays a gradient out as its parameter is now laid out, if that leaves no gaps."""
    if not (weight := parameter.tensor).is_contiguous():
        axes = sorted(range(weight.dim()), key=weight.stride, reverse=True)
        if weight.permute(axes).is_contiguous():
            tensor = tensor.permute(axes)
    return as_real(tensor)
