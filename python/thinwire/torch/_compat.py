"""The only module that uses PyTorch's private or undocumented names.

None is read with a default, so a name that PyTorch drops raises an ``AttributeError`` that names
it. Where the supported releases differ, the version decides.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# torch.compile

disable_dynamo = torch._disable_dynamo
"""Unlike ``torch.compiler.disable``, it puts off importing Dynamo, which takes seconds."""


def uncompiled(model: object) -> object:
    """The module inside ``torch.compile``'s wrapper, or else the argument itself."""
    from torch._dynamo import OptimizedModule

    return model._orig_mod if isinstance(model, OptimizedModule) else model


def uncompiled_name(name: str) -> str:
    """The name that a parameter or buffer has without ``torch.compile``'s wrappers."""
    return name.replace("_orig_mod.", "")


# Autograd


def backward_id() -> int:
    """Identifies the backward pass that this thread is running."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def in_compiled_autograd() -> bool:
    from torch._dynamo import compiled_autograd

    return compiled_autograd.in_compiled_autograd_region


def queue_callback(callback: Callable[[], None]) -> None:
    """Has autograd call it when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def are_only_hooks(handles: Iterable[RemovableHandle]) -> bool:
    """Whether each of these hooks is the only one on its autograd node."""
    return all(len(handle.hooks_dict_ref() or ()) <= 1 for handle in handles)


# Tensors and modules


def version_counter(tensor: torch.Tensor) -> int:
    return tensor._version


def sparse_indices(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike ``indices()``, it does not need the tensor coalesced."""
    return tensor._indices()


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values()


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def is_module_dict(candidate: object) -> bool:
    """Whether it may be the ``__dict__`` of a module."""
    return type(candidate) is dict and "_modules" in candidate


# Optimizers

_OptimizerType = TypeVar("_OptimizerType", bound=type[Optimizer])


def supports_amp_scaling(supports: bool | property) -> Callable[[_OptimizerType], _OptimizerType]:
    """A class decorator. With True, ``GradScaler`` leaves unscaling and skipping to ``step``."""

    def decorate(optimizer_type: Any) -> Any:
        optimizer_type._step_supports_amp_scaling = supports
        return optimizer_type

    return decorate


def mark_stepped(optimizer: Any) -> None:
    """Tells a scheduler that the optimizer has taken a step, though elsewhere."""
    optimizer._opt_called = True


def reset_step_hooks(optimizer: Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks = OrderedDict()
    optimizer._optimizer_step_post_hooks = OrderedDict()


class StateDictHooks(NamedTuple):
    before_save: Iterable[Callable[..., Any]]
    after_save: Iterable[Callable[..., Any]]
    before_load: Iterable[Callable[..., Any]]
    after_load: Iterable[Callable[..., Any]]


def state_dict_hooks(optimizer: Optimizer) -> StateDictHooks:
    return StateDictHooks(
        optimizer._optimizer_state_dict_pre_hooks.values(),
        optimizer._optimizer_state_dict_post_hooks.values(),
        optimizer._optimizer_load_state_dict_pre_hooks.values(),
        optimizer._optimizer_load_state_dict_post_hooks.values(),
    )


# Process groups


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def backend_timeouts(process_group: Any) -> list[float]:
    """In seconds, for each of the process group's backends that has options."""
    timeouts = []
    for device in process_group._device_types:
        backend = process_group._get_backend(device)
        if isinstance(backend, torch._C._distributed_c10d._ProcessGroupWrapper):
            backend = backend.wrapped_pg  # With TORCH_DISTRIBUTED_DEBUG=DETAIL.
        try:
            options = backend.options
        except (AttributeError, RuntimeError):  # MPI's backend, for one, has none.
            continue
        timeouts.append(options._timeout.total_seconds())
    return timeouts


def premul_sum_factor(op: Any) -> float:
    return float(op.__getstate__()[1])


# DistributedDataParallel


def comm_hook_name(ddp: DistributedDataParallel) -> str | None:
    # Not _comm_hooks, which lacks the built-in hooks, and in a copy lists those of the original.
    name: str | None = ddp._get_ddp_logging_data().get("comm_hook")
    return name


def reduced_count(ddp: DistributedDataParallel) -> int:
    """How many parameters DDP averages: those that required a gradient when it was made."""
    return len(ddp.reducer.get_backward_stats())


def delays_some(ddp: DistributedDataParallel) -> bool:
    """Whether DDP was given ``delay_all_reduce_named_params``."""
    return bool(ddp._delay_all_reduce_params)


def delays_all(ddp: DistributedDataParallel) -> bool:
    return ddp._delay_all_reduce_all_params


def may_skip_buckets(ddp: DistributedDataParallel) -> bool:
    return VERSION >= (2, 8) and ddp.skip_all_reduce_unused_params


def finalizes_manually(ddp: DistributedDataParallel) -> bool:
    return VERSION >= (2, 15) and ddp.require_manual_backward_finalization


def is_in_join(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._join_config.enable)


def divides_by_active_ranks(ddp: DistributedDataParallel) -> bool:
    """DDP heeds ``divide_by_initial_world_size=False`` only as the first joinable."""
    join = ddp._join_config
    return join.enable and join.is_first_joinable and not ddp._divide_by_initial_world_size


def has_private_settings(ddp: DistributedDataParallel) -> bool:
    """Whether something that no public attribute shows has changed DDP's backward pass."""
    return (
        type(ddp)._post_forward is not DistributedDataParallel._post_forward
        or ddp._use_python_reducer
        or delays_some(ddp)
        or "buffer_hook" in vars(ddp)  # It exists only once one is registered.
    )


PostForwardWrapper: TypeAlias = Callable[[DistributedDataParallel, Callable[[], Any]], Any]


def wrap_post_forward(ddp: DistributedDataParallel, wrapper: PostForwardWrapper) -> None:
    """Has ``wrapper(ddp, original)`` run where DDP prepares its reducer, after ``forward``.

    It does nothing if someone else has replaced that method.
    """
    if ddp._post_forward == MethodType(type(ddp)._post_forward, ddp):
        vars(ddp)["_post_forward"] = _PostForward(ddp, wrapper)


class _PostForward:
    def __init__(self, ddp: DistributedDataParallel, wrapper: PostForwardWrapper) -> None:
        self._ddp, self._wrapper = weakref.ref(ddp), wrapper

    @disable_dynamo
    def __call__(self, output: Any) -> Any:
        ddp = self._ddp()
        assert ddp is not None
        return self._wrapper(ddp, partial(type(ddp)._post_forward, ddp, output))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is plain DDP, and gets its own method."""
        return getattr, (self._ddp(), "_post_forward")


# FSDP2


class FsdpGroup:
    """The parameters that FSDP2 gathers and reduces together, and a module that owns them."""

    def __init__(self, module: Any, group: Any) -> None:
        self.module, self._group = module, group
        self._has_gradient: list[bool] = []

    @property
    def mesh(self) -> dist.DeviceMesh:
        mesh: dist.DeviceMesh = self._group.mesh_info.mesh
        return mesh

    @property
    def is_sharded(self) -> bool:
        """False under ``replicate``, which shares FSDP2's classes."""
        return self._group.mesh_info.shard_mesh_dim is not None

    @property
    def post_forward_process_group(self) -> dist.ProcessGroup | None:
        """The ranks among which the weights are sharded between forward and backward, if any."""
        mesh_info = self._group.post_forward_mesh_info
        return None if mesh_info is None else mesh_info.shard_process_group

    @property
    def reduce_scatter(self) -> object:
        return self._group._reduce_scatter_comm

    def registered_parameters(self) -> list[torch.Tensor]:
        """From their modules, as FSDP2 notices a replaced one only in its first forward pass."""
        places = [held._module_info for held in self._group.fsdp_params]
        return [getattr(place.module, place.param_name) for place in places]

    def shards(self) -> list[tuple[torch.Tensor, int]]:
        """Each sharded parameter and the size of its padded shard, in the all-gather's order."""
        return [
            (held.sharded_param, held.padded_sharded_param_size.numel())
            for held in self._group.fsdp_params
        ]

    def track_gradients(self) -> None:
        """FSDP2 does not tell a reduce-scatter whose gradients it packed, so look just before."""
        post_backward = self._group.post_backward

        @disable_dynamo
        def look_first(*arguments: Any) -> Any:
            self._has_gradient = list(map(self._will_reduce, self._group.fsdp_params))
            return post_backward(*arguments)

        self._group.post_backward = look_first

    def reduced_indices(self) -> list[int]:
        """For each gradient in the running reduce-scatter's buffer, its index in ``shards``."""
        order = range(len(self._has_gradient))
        if VERSION >= (2, 15):  # It packs them by dtype.
            order = self._group._reduce_scatter_param_indices
        return [index for index in order if self._has_gradient[index]]

    def _will_reduce(self, held: Any) -> bool:
        if not held.all_gather_outputs:  # No forward pass has gathered it yet.
            return False
        whole = held._unsharded_param
        return (
            whole.grad is not None
            or (VERSION < (2, 15) and held.unsharded_accumulated_grad is not None)
            or (
                VERSION >= (2, 13)
                and whole.requires_grad
                and self._group.reduce_scatter_unused_params
            )
        )


def fsdp_groups(model: nn.Module) -> list[FsdpGroup]:
    """Each group once, even if several modules own it."""
    from torch.distributed.fsdp import FSDPModule  # It is slow to import.

    found: dict[int, FsdpGroup] = {}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            groups = state._fsdp_param_groups if VERSION >= (2, 12) else [state._fsdp_param_group]
            found |= {id(group): FsdpGroup(module, group) for group in groups if group is not None}
    return list(found.values())


# Pipelines

ListOperations: TypeAlias = Callable[[int], list[dist.P2POp]]
"""Gives a stage's sends or receives for a micro-batch."""


def is_pipeline_stage(candidate: object) -> bool:
    from torch.distributed.pipelining.stage import _PipelineStageBase  # It is slow to import.

    return isinstance(candidate, _PipelineStageBase)


def wrap_stage_operations(
    stage: Any,
    sends: Callable[[bool, ListOperations], ListOperations],
    receives: Callable[[bool, ListOperations], ListOperations],
) -> None:
    """Replaces each of the stage's lists by ``wrapper(is_backward, original)``."""
    stage.get_fwd_send_ops = sends(False, stage.get_fwd_send_ops)
    stage.get_bwd_send_ops = sends(True, stage.get_bwd_send_ops)
    stage.get_fwd_recv_ops = receives(False, stage.get_fwd_recv_ops)
    stage.get_bwd_recv_ops = receives(True, stage.get_bwd_recv_ops)


def has_wrapped_operations(stage: Any) -> bool:
    return "get_bwd_send_ops" in vars(stage)
