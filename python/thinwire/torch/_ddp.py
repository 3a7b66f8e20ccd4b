"""Averages a DDP model's gradients while backward is still running.

DDP hands a communication hook whole buckets, and a small model is a single bucket that fills when
backward ends. So each gradient is also watched on its own, and sent in a batch with its neighbours
as soon as they are ready.

All ranks must start the same batches in the same order, so they adopt the order in which rank 0's
gradients became ready in the first step. Batching never changes a result.
"""

import time
from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire import _core
from thinwire._group import Group
from thinwire.torch._ddp_steps import Batches, BucketStep, DirectStep, Gradient, into_batches
from thinwire.torch._exchange import Exchange, Parameter, is_finite

# The options of DDP that work through its buckets, or through its own account of a step.
_BUCKETED = (
    "find_unused_parameters",
    "static_graph",
    "gradient_as_bucket_view",
    "mixed_precision",
    "_delay_all_reduce_params",
    "_use_python_reducer",
)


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
        self._batches: Batches = ()
        self._step: BucketStep | DirectStep | None = None
        self._watched: set[Gradient] = set()
        self._needs_buckets = False
        self._bypassing = False
        """Whether DDP has been told not to synchronise, for the length of a forward pass."""

        ddp.register_comm_hook(self, _on_bucket)
        ddp.register_forward_pre_hook(_ForwardHook(self._before_forward))
        ddp.register_forward_hook(_ForwardHook(self._expect_backward))
        ddp.register_forward_hook(_ForwardHook(self._end_bypass), always_call=True)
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
        else:
            self._watched.add(gradient)

    def _before_forward(self, ddp: DistributedDataParallel) -> None:
        if not getattr(ddp, "_divide_by_initial_world_size", True):
            raise ValueError("compress always divides by all ranks: use join() with its default")
        if not torch.is_grad_enabled():
            return
        if isinstance(self._step, DirectStep):
            self._step.check_not_begun()
        # Once a forward pass has prepared DDP's buckets, the next backward pass fills them.
        if ddp.require_backward_grad_sync and not isinstance(self._step, BucketStep):
            bucketed = ddp._join_config.enable or any(getattr(ddp, n, None) for n in _BUCKETED)
            self._bypassing = bool(self._batches) and not (bucketed or self._needs_buckets)
            ddp.require_backward_grad_sync = not self._bypassing

    def _expect_backward(self, ddp: DistributedDataParallel) -> None:
        """Only after a forward pass that has succeeded, as DDP does."""
        synchronizes = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if self._bypassing:
            self._step = DirectStep(self._batches, self._mean)
            ddp.require_forward_param_sync = True
        elif synchronizes and not isinstance(self._step, BucketStep):
            self._step = BucketStep(self._batches, self._mean)

    def _end_bypass(self, ddp: DistributedDataParallel) -> None:
        if self._bypassing:
            self._bypassing, ddp.require_backward_grad_sync = False, True

    def _on_accumulated(self, gradient: Gradient) -> Callable[..., None]:
        def hook(_: object, arrived: tuple[torch.Tensor | None]) -> None:
            if (step := self._step) is not None and step.on_accumulated(gradient, arrived[0]):
                self._finish(step)

        return hook

    def on_bucket(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        # A rank that has run out of data under DDP's join() gets buckets with no forward pass.
        if not isinstance(step := self._step, BucketStep):
            if step is not None and step.operations:
                raise RuntimeError("call a compressed model as model(...), not model.forward(...)")
            step = self._step = BucketStep(self._batches, self._mean)
        buffer = bucket.buffer()
        if buffer.is_sparse:
            future = self._reduce_sparse(buffer)
        else:
            future = step.on_bucket([self.gradients[id(p)] for p in bucket.parameters()], buffer)
        if bucket.is_last():
            self._finish(step)
        return future

    def _mean(self, work: Iterable[tuple[Parameter, object, object]]) -> _core.Future:
        return self._reduce(self.group._core.all_reduce, _core.ReduceOp.mean, work)

    def _reduce_sparse(self, buffer: torch.Tensor) -> Future[torch.Tensor]:
        """Exactly, as DDP would: the gradient of a sparse embedding is small already."""
        self._needs_buckets = True
        work = dist.all_reduce(
            buffer.div_(self.group.size), group=self._process_group, async_op=True
        )
        future: Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future

    def _finish(self, step: BucketStep | DirectStep) -> None:
        """Waits here, on backward's own thread, so that errors and Ctrl-C reach the caller."""
        self._step, started = None, time.perf_counter()
        with self._or_abort():
            for operation in step.operations:
                self.group._core.wait(operation)
            if isinstance(step, BucketStep) and not self._batches:
                self._agree_on_batches(step)
            self._tuner.end_step(started, time.perf_counter() - started)
        self.wait_seconds += time.perf_counter() - started

        results = step.deliver()
        self._end_step(keep=not self._has_residuals() or all(map(is_finite, results)))
        self.steps += 1
        self.gradient_bytes += sum(result.nbytes for result in results)

    def _agree_on_batches(self, step: BucketStep) -> None:
        dense = list(step.outputs)
        for gradient in dense:
            gradient.accumulations = step.accumulated.get(gradient, 1)
        turns = {gradient: turn for turn, gradient in enumerate(step.accumulated)}
        order = np.argsort([turns.get(gradient, len(turns)) for gradient in dense], kind="stable")
        self.group.broadcast(order)
        self._batches = into_batches([dense[index] for index in order])
        # On a GPU, DDP's copies cost little, and the memory for a direct step is dear.
        self._needs_buckets |= self._watched != {*dense} or any(g.parameter.is_cuda for g in dense)


class _ForwardHook:
    def __init__(self, action: Callable[[DistributedDataParallel], None]) -> None:
        self._action = action

    def __call__(self, ddp: DistributedDataParallel, *_: object) -> None:
        self._action(ddp)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Absent, ()


class _Absent:
    """Stands in for the exchange in a copy of the model, which DDP gives no communication hook."""

    def __call__(self, *_: object) -> None:
        pass


# DDP inspects this signature, down to the parameter's name.
def _on_bucket(exchange: GradientExchange, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    return exchange.on_bucket(bucket)
