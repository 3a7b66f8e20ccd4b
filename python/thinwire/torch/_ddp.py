"""Averages a DDP model's gradients while backward is still running.

DDP hands a communication hook whole buckets, and a small model is a single bucket that fills when
backward ends. So each gradient is also watched on its own, and sent in a batch with its neighbours
as soon as they are ready. The result goes straight to its place in DDP's bucket. What arrives only
through the hook (unused parameters, the whole first step) is sent from there.

All ranks must start the same batches in the same order, so they adopt the order in which rank 0's
gradients became ready in the first step. Batching never changes a result.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire import _core
from thinwire._arguments import export
from thinwire._group import Group
from thinwire.torch._exchange import Exchange, Parameter, is_finite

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


@dataclass
class Step:
    """One synchronised backward pass."""

    accumulated: dict[Gradient, int] = field(default_factory=dict)
    ready: dict[Gradient, torch.Tensor] = field(default_factory=dict)
    batches_started: int = 0
    outputs: dict[Gradient, torch.Tensor] = field(default_factory=dict)
    operations: list[_core.Future] = field(default_factory=list)
    buckets: list[tuple[torch.Tensor, Future[torch.Tensor]]] = field(default_factory=list)


class GradientExchange(Exchange):
    def __init__(
        self,
        ddp: DistributedDataParallel,
        parameters: Iterable[Parameter],
        group: Group,
        scaler: GradScaler | None,
    ) -> None:
        super().__init__(parameters, group, scaler)
        self.gradients = {
            id(parameter.tensor): Gradient(parameter) for parameter in self.parameters
        }
        self._tuner = self._tune(overlaps=True)
        self._process_group = ddp.process_group
        self._batches: list[list[Gradient]] | None = None
        self._step: Step | None = None

        ddp.register_comm_hook(self, _on_bucket)
        ddp.register_forward_hook(self)
        for gradient in self.gradients.values():
            if gradient.parameter.requires_grad:
                self._watch(gradient)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Absent, ()

    def _watch(self, gradient: Gradient) -> None:
        # On the node, not the tensor: this hook then runs after DDP's has copied the gradient to
        # its bucket, so that the copy cannot land on top of the result. If another Python hook was
        # there first the order is unknown, and the gradient waits for its bucket.
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(gradient.parameter).node
        handle = node.register_hook(self._on_accumulated(gradient))
        if len(handle.hooks_dict_ref() or ()) > 1:
            handle.remove()

    def __call__(self, ddp: DistributedDataParallel, inputs: object, output: object) -> None:
        """After each forward pass."""
        if not getattr(ddp, "_divide_by_initial_world_size", True):
            raise ValueError("compress always divides by all ranks: use join() with its default")
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:  # As DDP decides it.
            self._step = self._step or Step()

    def _on_accumulated(self, gradient: Gradient) -> Callable[..., None]:
        def hook(*_: object) -> None:
            step, grad = self._step, gradient.parameter.grad
            if step is None or grad is None:
                return
            count = step.accumulated[gradient] = step.accumulated.pop(gradient, 0) + 1
            if count == gradient.accumulations and gradient.home is not None:
                # Only ever read: autograd may still share this memory with other gradients.
                step.ready.setdefault(gradient, gradient.in_bucket_order(grad))
                self._start_ready_batches(step)

        return hook

    def on_bucket(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        # A rank that has run out of data under DDP's join() gets buckets with no forward pass.
        step = self._step = self._step or Step()
        buffer = bucket.buffer()
        if buffer.is_sparse:
            future = self._reduce_sparse(buffer)
        else:
            future = Future(devices=[buffer.device] if buffer.is_cuda else None)
            step.buckets.append((buffer, future))
            members = list(self._rehome(bucket.parameters(), buffer))
            step.ready.update(members)
            if self._batches is None:
                self._start(step, [gradient for gradient, _ in members])
            else:
                self._start_ready_batches(step)
        if bucket.is_last():
            self._step = None
            self._finish(step)
        return future

    def _rehome(
        self, parameters: Iterable[torch.Tensor], buffer: torch.Tensor
    ) -> Iterator[tuple[Gradient, torch.Tensor]]:
        offset = 0
        for parameter in parameters:
            gradient = self.gradients[id(parameter)]
            address = buffer.data_ptr() + offset * buffer.element_size()
            if gradient.home is None or gradient.home.data_ptr() != address:
                shape = gradient.in_bucket_order(parameter).shape
                gradient.home = buffer[offset : offset + parameter.numel()].view(shape)
            offset += parameter.numel()
            yield gradient, gradient.home

    def _reduce_sparse(self, buffer: torch.Tensor) -> Future[torch.Tensor]:
        """Exactly, as DDP would: the gradient of a sparse embedding is small already."""
        work = dist.all_reduce(
            buffer.div_(self.group.size), group=self._process_group, async_op=True
        )
        future: Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future

    def _start_ready_batches(self, step: Step) -> None:
        batches = self._batches or []
        while step.batches_started < len(batches):
            batch = batches[step.batches_started]
            if not all(gradient in step.ready for gradient in reversed(batch)):
                return
            self._start(step, batch)
            step.batches_started += 1

    def _start(self, step: Step, batch: list[Gradient]) -> None:
        work = []
        for gradient in batch:
            source, home = step.ready[gradient], gradient.home
            assert home is not None
            step.outputs[gradient] = home
            work.append((gradient.of, export(source), None if source is home else export(home)))
        step.operations.append(self._reduce(self.group._core.all_reduce, _core.ReduceOp.mean, work))

    def _finish(self, step: Step) -> None:
        """Waits here, on backward's own thread, so that errors and Ctrl-C reach the caller."""
        started = time.perf_counter()
        with self._or_abort():
            for operation in step.operations:
                self.group._core.wait(operation)
            if self._batches is None:
                self._batches = self._agree_on_batches(step)
            self._tuner.end_step(started, time.perf_counter() - started)
        self.wait_seconds += time.perf_counter() - started

        for gradient, output in step.outputs.items():
            if gradient.home is not None and output is not gradient.home:
                gradient.home.copy_(output)
        self._end_step(
            keep=not self._has_residuals() or all(is_finite(buffer) for buffer, _ in step.buckets)
        )
        self.steps += 1
        for buffer, future in step.buckets:
            self.gradient_bytes += buffer.nbytes
            future.set_result(buffer)

    def _agree_on_batches(self, step: Step) -> list[list[Gradient]]:
        dense = list(step.outputs)
        for gradient in dense:
            gradient.accumulations = step.accumulated.get(gradient, 1)
        turns = {gradient: turn for turn, gradient in enumerate(step.accumulated)}
        order = np.argsort([turns.get(gradient, len(turns)) for gradient in dense], kind="stable")
        self.group.broadcast(order)
        return list(_into_batches([dense[index] for index in order]))


class _Absent:
    """Stands in for the exchange in a copy of the model, which DDP gives no communication hook."""

    def __call__(self, *_: object) -> None:
        pass


def _into_batches(gradients: list[Gradient]) -> Iterator[list[Gradient]]:
    """Small at first, so that the link starts early, and at the end, where nothing hides them."""
    batch: list[Gradient] = []
    before, size, after = 0, 0, sum(gradient.parameter.numel() for gradient in gradients)
    for gradient in gradients:
        batch.append(gradient)
        size += gradient.parameter.numel()
        after -= gradient.parameter.numel()
        if size >= max(_SMALLEST_BATCH, min(before, after // 2, _LARGEST_BATCH)):
            yield batch
            batch, before, size = [], before + size, 0
    if batch:
        yield batch


# DDP inspects this signature, down to the parameter's name.
def _on_bucket(exchange: GradientExchange, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    return exchange.on_bucket(bucket)
