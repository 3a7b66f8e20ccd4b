"""Decides, for each step, whether gradients may leave before DDP's communication hook gets them.

DDP hands its hook whole buckets, and a small model is one bucket that fills when backward ends. The
shortcuts hide more of the exchange. Each is taken only if all of its conditions hold when a forward
pass ends, so an option, a subclass or a PyTorch that is not known here gets the hook alone.
"""

import enum
import inspect
import weakref
from collections.abc import Callable, Collection, Iterable

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from thinwire.torch import _compat
from thinwire.torch._reducer import Parameter


class Shortcut(enum.Enum):
    NONE = enum.auto()
    EARLY = enum.auto()
    """Gradients leave as autograd produces them, and their means go to DDP's buckets."""
    DIRECT = enum.auto()
    """The means go to ``grad``, which spares DDP copying each gradient to a bucket and back."""


# On a GPU, DDP's copies cost little, and memory for a second copy of the gradients is dear.
_DIRECT_DEVICES = ("cpu",)

_IRRELEVANT_OPTIONS = {
    *("self", "module", "device_ids", "output_device", "dim", "process_group", "device_mesh"),
    *("init_sync", "broadcast_buffers", "forward_sync_buffers", "check_reduction"),
    *("bucket_cap_mb", "bucket_cap_mb_list"),
}
_BUCKET_OPTIONS = {"find_unused_parameters", "gradient_as_bucket_view"}
_DELAY_OPTIONS = {"delay_all_reduce_named_params", "param_to_hook_all_reduce"}


def _required_defaults() -> dict[str, object]:
    """Every other option of this PyTorch's DDP, be it an argument or a property."""
    arguments = inspect.signature(DistributedDataParallel.__init__).parameters
    defaults = {name: argument.default for name, argument in arguments.items()}
    for name, member in vars(DistributedDataParallel).items():
        if isinstance(member, property) and member.fset:
            defaults.setdefault(name, False)
    known = _IRRELEVANT_OPTIONS | _BUCKET_OPTIONS | _DELAY_OPTIONS
    return {name: default for name, default in defaults.items() if name not in known}


class Watcher:
    """Reports each gradient as autograd accumulates it, and says which shortcut is safe now."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        parameters: Iterable[Parameter],
        on_accumulated: Callable[[Parameter, torch.Tensor | None], None],
    ) -> None:
        self._defaults = _required_defaults()
        self._handles = {p: _watch(p, on_accumulated) for p in parameters if p.tensor.requires_grad}
        # The autograd nodes outlive this model if its module is wrapped again.
        weakref.finalize(ddp, _remove, list(self._handles.values()))

    @property
    def watched(self) -> Collection[Parameter]:
        return self._handles.keys()

    def knows(self, ddp: DistributedDataParallel) -> bool:
        """Whether DDP takes each gradient as it comes, and wants the means when backward ends."""
        return not _compat.has_private_settings(ddp) and all(
            getattr(ddp, name, ...) == value for name, value in self._defaults.items()
        )

    def shortcut(self, ddp: DistributedDataParallel, members: Collection[Parameter]) -> Shortcut:
        """``members`` are all the parameters that DDP averages, or none if some are sparse."""
        # Another hook on the node could change a gradient after it has left.
        alone = _compat.are_only_hooks(self._handles.values())
        # With several devices, autograd would report gradients from several threads at once.
        if not alone or ddp.is_multi_device_module or not self.knows(ddp):
            return Shortcut.NONE
        if (
            not members
            or ddp.device_type not in _DIRECT_DEVICES
            or _compat.is_in_join(ddp)
            or any(getattr(ddp, name) for name in _BUCKET_OPTIONS)
            or not all(parameter in self._handles for parameter in members)
        ):
            return Shortcut.EARLY
        return Shortcut.DIRECT


def _watch(
    parameter: Parameter, action: Callable[[Parameter, torch.Tensor | None], None]
) -> RemovableHandle:
    """On the node, as DDP's own hook is, so that it runs after every hook on the tensor."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.tensor).node
    return node.register_hook(lambda _, arrived: action(parameter, arrived[0]))


def _remove(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
