"""Averages a DDP model's gradients, as DDP's communication hook.

The hook alone is always right: it averages the buckets that DDP hands it, and assumes nothing about
when they come. ``shortcuts`` says when gradients may leave sooner.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire._collective.group import Group
from thinwire.torch import _compat
from thinwire.torch._auto.tuner import Tuner
from thinwire.torch._ddp.callbacks import after_backward
from thinwire.torch._ddp.shortcuts import Shortcut, Watcher
from thinwire.torch._ddp.steps import Plan, Step
from thinwire.torch._hooks import Hook
from thinwire.torch._reducer import GradientReducer, Parameter, is_finite, unnamed_parameter

_numbers = itertools.count()


def check_compressible(ddp: DistributedDataParallel) -> None:
    if _compat.delays_all(ddp):
        raise ValueError(
            "DDP delays the all-reduce of every parameter, which leaves none to compress: "
            "leave some out of delay_all_reduce_named_params"
        )
    if hook := _compat.comm_hook_name(ddp):
        raise RuntimeError(
            f"DDP takes a communication hook only once, and this model has {hook}: call compress "
            "once, in place of other hooks, and use torch.autocast in place of mixed_precision"
        )


class DdpReducer(GradientReducer):
    def __init__(
        self,
        ddp: DistributedDataParallel,
        parameters: Iterable[Parameter],
        group: Group,
        scaler: GradScaler | None,
    ) -> None:
        super().__init__(parameters, group, scaler)
        self._ddp = weakref.ref(ddp)
        self._number = next(_numbers)
        self._process_group = ddp.process_group
        self._by_tensor = {id(parameter.tensor): parameter for parameter in self.parameters}
        self._count = _compat.reduced_count(ddp)
        self.tuner: Tuner = Tuner(group, overlaps=True)
        self._plan: Plan | None = None
        self._step: Step | None = None
        self._sparse_operations: list[dist.Work] = []
        self._used: set[Parameter] = set()
        """Those that have had a gradient on this rank since the last step."""

        # DDP inspects its hook's name and signature, down to the name of the parameter "bucket".
        ddp.register_comm_hook(None, update_wrapper(Hook(self._comm_hook), self._comm_hook))
        self._watcher = Watcher(ddp, self.parameters, self._on_accumulated)
        _compat.wrap_post_forward(ddp, self._after_forward)

    @property
    def ddp(self) -> DistributedDataParallel:
        ddp = self._ddp()
        assert ddp is not None
        return ddp

    def _after_forward(self, ddp: DistributedDataParallel, prepare: Callable[[], Any]) -> Any:
        """Begins a step just where DDP would ``prepare`` its reducer for one.

        The user's ``forward`` has ended by then. So code that reads or sets
        ``require_backward_grad_sync``, as Lightning's does, never sees that flag changed.
        """
        synchronizes = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if not synchronizes or self._begin_step(ddp) is not Shortcut.DIRECT:
            return prepare()
        with ddp.no_sync():
            output = prepare()
        ddp.require_forward_param_sync = True  # As after any synchronised step.
        return output

    def _begin_step(self, ddp: DistributedDataParallel) -> Shortcut:
        if self._step is not None:
            self._step.check_not_begun()
        if ddp.process_group is not self._process_group:
            raise RuntimeError("DDP has a new process group: wrap and compress the module again")
        shortcut = Shortcut.NONE
        if self._plan is not None:
            all_dense = len(self._plan.members) == self._count
            shortcut = self._watcher.shortcut(ddp, self._plan.members if all_dense else ())
        self._step = Step(self._plan, shortcut, self._reduce)
        return shortcut

    def _on_accumulated(self, parameter: Parameter, arrived: torch.Tensor | None) -> None:
        if parameter.tensor.grad is not None:
            self._used.add(parameter)
        if (step := self._step) is None or step.shortcut is Shortcut.NONE:
            return
        step.on_accumulated(parameter, arrived)
        if step.shortcut is Shortcut.DIRECT and step.all_sent:
            self._finish_after_backward(step)

    def _comm_hook(self, state: None, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        if isinstance(bucket, tuple):
            return self.on_gradient(*bucket)
        # Under join(), and under Lightning's manual optimization, no forward pass has begun a step.
        step = self._step = self._step or Step(self._plan, Shortcut.NONE, self._reduce)
        members, buffer = list(map(self._parameter_of, bucket.parameters())), bucket.buffer()
        if buffer.is_sparse:  # Exactly, as DDP would: a sparse gradient is small already.
            buffer.div_(self.group.size)
            work = dist.all_reduce(buffer, group=self._process_group, async_op=True)
            self._sparse_operations.append(work)
        future = step.on_bucket(members, buffer)

        # Not is_last(), which a static graph's first step never reports if it has several buckets.
        if step.in_buckets == self._count:
            may_wait = self._watcher.knows(self.ddp)  # Or DDP may want its futures any moment now.
        elif _compat.may_skip_buckets(self.ddp) and _compat.in_backward():
            # This bucket may be the last. Under join(), a rank without data gets all of them.
            may_wait = not _compat.finalizes_manually(self.ddp)
        else:
            return future
        if may_wait:
            self._finish_after_backward(step)
        else:
            self._finish(step)
        return future

    def on_gradient(self, grad: torch.Tensor, tensor: torch.Tensor) -> None:
        """DDP's Python reducer, for compiled autograd, has no buckets."""
        step = self._step = self._step or Step(None, Shortcut.NONE, self._reduce)
        step.add(self._parameter_of(tensor), grad)
        self._finish_after_backward(step)

    def _parameter_of(self, tensor: torch.Tensor) -> Parameter:
        if id(tensor) not in self._by_tensor:  # The module has replaced it since DDP was made.
            self._by_tensor[id(tensor)] = unnamed_parameter(tensor)
        return self._by_tensor[id(tensor)]

    def _finish_after_backward(self, step: Step) -> None:
        after_backward(partial(self._finish, step), self._number)

    def _finish(self, step: Step) -> None:
        """Waits on backward's own thread, so that errors and Ctrl-C reach the caller."""
        if step is not self._step:
            return
        self._step = None
        sparse_operations, self._sparse_operations = self._sparse_operations, []
        started = time.perf_counter()
        with self._waiting():
            self._finish_reductions()
            for work in sparse_operations:
                work.wait()
            factor = self._join_factor()
            if self._has_residuals() and self.ddp.find_unused_parameters:
                self._restore_residuals(self._unused_on_all_ranks())
            self.tuner.end_step(started, time.perf_counter() - started)

        self._end_step(keep=not self._has_residuals() or all(map(is_finite, step.results())))
        self._used.clear()
        self.steps += 1
        self.gradient_bytes += sum(result.nbytes for result in step.results())
        step.deliver(factor)
        self._adopt_plan(step)
        if _compat.delays_some(self.ddp):
            # DDP never waits for their all-reduce, and counts on its buckets queueing behind it.
            after_backward(partial(dist.barrier, self._process_group), self._number)

    def _unused_on_all_ranks(self) -> Iterable[Parameter]:
        """A collective. DDP discards their means, unless ``grad`` is a view of the bucket."""
        watched, as_views = self._watcher.watched, self.ddp.gradient_as_bucket_view
        used = [p in self._used or (as_views and p.tensor.grad is not None) for p in watched]
        return itertools.compress(watched, ~self.group.all_reduce(np.array(used, bool), "max"))

    def _join_factor(self) -> float:
        """Turns a mean over all ranks into one over those that have data, if ``join`` asks so."""
        if not _compat.divides_by_active_ranks(self.ddp):
            return 1
        return self.group.size / int(self.group.all_reduce(np.array(int(_compat.in_backward()))))

    def _adopt_plan(self, step: Step) -> None:
        """Once DDP has put its buckets in the order in which gradients become ready."""
        ddp = self.ddp
        by_bucket = _compat.may_skip_buckets(ddp) or not step.buckets
        if self._plan is None and not by_bucket and self.steps >= (3 if ddp.static_graph else 2):
            # Buckets that are never rebuilt list their parameters in the order of forward.
            rebuilt = ddp.static_graph or not ddp.find_unused_parameters
            self._plan = Plan([bucket if rebuilt else bucket[::-1] for bucket in step.buckets])
