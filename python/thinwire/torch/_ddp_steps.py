"""One synchronised backward pass of DDP, which sends its gradients in batches as they become ready.

There are two kinds, which send the same batches and give the same bits.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch.futures import Future

from thinwire import _core
from thinwire._arguments import export
from thinwire.torch._exchange import Parameter

# In values. Each batch wakes a thread here and on every peer, which is what more of them cost.
_SMALLEST_BATCH = 1 << 17
_LARGEST_BATCH = 1 << 21


@dataclass(eq=False)
class Gradient:
    of: Parameter
    home: torch.Tensor | None = None
    """Its place in a bucket, as last seen. DDP moves it once, early on."""
    accumulations: int = 1
    """How often backward adds to it. A static graph allows more than once."""
    batch: int = 0
    axes: list[int] | None = field(init=False, default=None)
    """The order in which its axes lie in a bucket, unless that is the usual one."""

    @property
    def parameter(self) -> torch.Tensor:
        return self.of.tensor

    def __post_init__(self) -> None:
        if self.parameter.layout == torch.strided and not self.parameter.is_contiguous():
            strides = self.parameter.stride()
            axes = sorted(range(len(strides)), key=lambda axis: -strides[axis])
            if self.parameter.permute(axes).is_contiguous():
                self.axes = axes

    def in_bucket_order(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.axes is None else tensor.permute(self.axes)


Batches: TypeAlias = Sequence[Sequence[Gradient]]
Reduce: TypeAlias = Callable[[list[tuple[Parameter, object, object]]], _core.Future]


def into_batches(gradients: Sequence[Gradient]) -> Batches:
    """Small at first, so that the link starts early, and at the end, where nothing hides them."""
    batches: list[list[Gradient]] = [[]]
    before, size, after = 0, 0, sum(gradient.parameter.numel() for gradient in gradients)
    for gradient in gradients:
        gradient.batch = len(batches) - 1
        batches[-1].append(gradient)
        size += gradient.parameter.numel()
        after -= gradient.parameter.numel()
        if size >= max(_SMALLEST_BATCH, min(before, after // 2, _LARGEST_BATCH)):
            batches.append([])
            before, size = before + size, 0
    return [batch for batch in batches if batch]


class _Step:
    def __init__(self, batches: Batches, reduce: Reduce) -> None:
        self.operations: list[_core.Future] = []
        self.outputs: dict[Gradient, torch.Tensor] = {}
        self._batches, self._reduce = batches, reduce
        self._batches_started = 0

    def _start(self, members: Iterable[tuple[Gradient, torch.Tensor, torch.Tensor]]) -> None:
        work: list[tuple[Parameter, object, object]] = []
        for gradient, source, output in members:
            self.outputs[gradient] = output
            work.append((gradient.of, export(source), None if source is output else export(output)))
        self.operations.append(self._reduce(work))


class BucketStep(_Step):
    """Each result goes straight to its place in DDP's bucket.

    What arrives only with its bucket (unused parameters, the whole first step) is sent from there.
    """

    def __init__(self, batches: Batches, reduce: Reduce) -> None:
        super().__init__(batches, reduce)
        self.accumulated: dict[Gradient, int] = {}
        """How often each was, in the order of their last times."""
        self._ready: dict[Gradient, torch.Tensor] = {}
        self._buckets: list[tuple[torch.Tensor, Future[torch.Tensor]]] = []

    def on_accumulated(self, gradient: Gradient, arrived: torch.Tensor | None) -> bool:
        if (grad := gradient.parameter.grad) is not None:
            count = self.accumulated[gradient] = self.accumulated.pop(gradient, 0) + 1
            if count == gradient.accumulations and gradient.home is not None:
                # Only ever read: autograd may still share this memory with other gradients.
                self._ready.setdefault(gradient, gradient.in_bucket_order(grad))
                self._start_ready_batches()
        return False  # It ends with the last bucket.

    def on_bucket(self, members: Sequence[Gradient], buffer: torch.Tensor) -> Future[torch.Tensor]:
        future: Future[torch.Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        self._buckets.append((buffer, future))
        self._ready.update(_rehome(members, buffer))
        self._start_ready_batches() if self._batches else self._start_batch(members)
        return future

    def _start_ready_batches(self) -> None:
        for batch in self._batches[self._batches_started :]:
            if not all(gradient in self._ready for gradient in reversed(batch)):
                return
            self._start_batch(batch)
            self._batches_started += 1

    def _start_batch(self, batch: Sequence[Gradient]) -> None:
        self._start((g, self._ready[g], g.home) for g in batch if g.home is not None)

    def deliver(self) -> list[torch.Tensor]:
        for gradient, output in self.outputs.items():
            if gradient.home is not None and output is not gradient.home:
                gradient.home.copy_(output)
        for buffer, future in self._buckets:
            future.set_result(buffer)
        return [buffer for buffer, _ in self._buckets]


def _rehome(
    members: Iterable[Gradient], buffer: torch.Tensor
) -> Iterator[tuple[Gradient, torch.Tensor]]:
    offset = 0
    for gradient in members:
        count = gradient.parameter.numel()
        address = buffer.data_ptr() + offset * buffer.element_size()
        if gradient.home is None or gradient.home.data_ptr() != address:
            shape = gradient.in_bucket_order(gradient.parameter).shape
            gradient.home = buffer[offset : offset + count].view(shape)
        offset += count
        yield gradient, gradient.home


class DirectStep(_Step):
    """DDP takes no part, which spares it copying every gradient into a bucket and out again.

    Each result is written over its gradient, or takes its place. This makes DDP's checks instead.
    """

    def __init__(self, batches: Batches, reduce: Reduce) -> None:
        super().__init__(batches, reduce)
        self._missing = list(map(len, batches))
        self._arrived_at: dict[Gradient, int | None] = {}
        self._replacements: dict[Gradient, torch.Tensor] = {}

    def check_not_begun(self) -> None:
        if self._arrived_at:
            missing = [g.of.name for b in self._batches for g in b if g not in self._arrived_at]
            raise RuntimeError(
                f"the last backward pass ended with no gradient for {', '.join(missing[:5])}"
                f"{' and others' if missing[5:] else ''}. If parameters may go unused, pass "
                "find_unused_parameters=True to DistributedDataParallel"
            )

    def on_accumulated(self, gradient: Gradient, arrived: torch.Tensor | None) -> bool:
        """Whether it was the last. Between two layers the cache is cold, so most work waits."""
        if gradient in self._arrived_at:
            raise RuntimeError(
                f"backward has added to the gradient of {gradient.of.name} twice in one step. If "
                "it does so in every step, pass static_graph=True to DistributedDataParallel"
            )
        self._arrived_at[gradient] = None if arrived is None else arrived.data_ptr()
        self._missing[gradient.batch] -= 1
        while self._missing[self._batches_started] == 0:
            self._start(map(self._place, self._batches[self._batches_started]))
            self._batches_started += 1
            if self._batches_started == len(self._batches):
                return True
        return False

    def _place(self, gradient: Gradient) -> tuple[Gradient, torch.Tensor, torch.Tensor]:
        if (grad := gradient.parameter.grad) is None:
            grad = gradient.parameter.grad = torch.zeros_like(gradient.parameter)
        source = gradient.in_bucket_order(grad)
        if grad.data_ptr() != self._arrived_at[gradient]:
            return gradient, source, source
        # Autograd has adopted memory that it may still share with other gradients.
        replacement = self._replacements[gradient] = torch.empty_like(grad)
        return gradient, source, gradient.in_bucket_order(replacement)

    def deliver(self) -> list[torch.Tensor]:
        for gradient, replacement in self._replacements.items():
            gradient.parameter.grad = replacement
        return list(self.outputs.values())
