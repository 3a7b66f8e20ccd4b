"""Decides, for each step, whether gradients may be sent before DDP's communication hook gets them.

DDP passes whole buckets to its hook, and a small model is a single bucket that fills only when the
backward pass ends. The shortcuts overlap more of the communication with computation. A shortcut is
taken only if all its conditions hold when the forward pass ends. With an option, a subclass or a
PyTorch release that this module does not know, only the hook is used.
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
    """How far a step bypasses DDP's buckets."""

    NONE = enum.auto()
    """Gradients are sent only when the communication hook gets their bucket."""
    EARLY = enum.auto()
    """Gradients are sent as autograd produces them, and their means go to DDP's buckets."""
    DIRECT = enum.auto()
    """Like ``EARLY``, but the means go straight to ``grad``, with no copy to a bucket and back."""


# On a GPU, DDP's copies are cheap, and memory for a second copy of the gradients is scarce.
_DIRECT_DEVICES = ("cpu",)

_IRRELEVANT_OPTIONS = {
    *("self", "module", "device_ids", "output_device", "dim", "process_group", "device_mesh"),
    *("init_sync", "broadcast_buffers", "forward_sync_buffers", "check_reduction"),
    *("bucket_cap_mb", "bucket_cap_mb_list"),
}
_BUCKET_OPTIONS = {"find_unused_parameters", "gradient_as_bucket_view"}
_DELAY_OPTIONS = {"delay_all_reduce_named_params", "param_to_hook_all_reduce"}


def _required_defaults() -> dict[str, object]:
    """The DDP options that must have their default values for a shortcut, with those values.

    The result has every constructor argument and settable property of the installed DDP that is not
    listed above.
    """
    arguments = inspect.signature(DistributedDataParallel.__init__).parameters
    defaults = {name: argument.default for name, argument in arguments.items()}
    for name, member in vars(DistributedDataParallel).items():
        if isinstance(member, property) and member.fset:
            defaults.setdefault(name, False)
    known = _IRRELEVANT_OPTIONS | _BUCKET_OPTIONS | _DELAY_OPTIONS
    return {name: default for name, default in defaults.items() if name not in known}


class GradientWatcher:
    """Reports each gradient as autograd accumulates it, and decides which shortcut is safe."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        parameters: Iterable[Parameter],
        on_accumulated: Callable[[Parameter, torch.Tensor | None], None],
    ) -> None:
        self._defaults = _required_defaults()
        self._handles = {
            p: _register_hook(p, on_accumulated) for p in parameters if p.tensor.requires_grad
        }
        # The autograd nodes outlive this DDP wrapper if its module is wrapped again.
        self.remove_hooks = weakref.finalize(ddp, _remove_hooks, list(self._handles.values()))

    @property
    def watched(self) -> Collection[Parameter]:
        return self._handles.keys()

    def has_known_settings(self, ddp: DistributedDataParallel) -> bool:
        """Whether DDP takes each gradient as it comes, and needs the means only after backward."""
        return not _compat.has_private_settings(ddp) and all(
            getattr(ddp, name, ...) == value for name, value in self._defaults.items()
        )

    def choose_shortcut(
        self, ddp: DistributedDataParallel, parameters: Collection[Parameter]
    ) -> Shortcut:
        """Returns the fastest shortcut that is safe for the coming backward pass.

        ``parameters`` has all the parameters that DDP averages, or is empty if any of them has a
        sparse gradient.
        """
        # Another hook on the node could change a gradient after it has been sent.
        no_other_hooks = _compat.are_only_hooks(self._handles.values())
        # With several devices, autograd would report gradients from several threads at once.
        if not no_other_hooks or ddp.is_multi_device_module or not self.has_known_settings(ddp):
            return Shortcut.NONE
        if (
            not parameters
            or ddp.device_type not in _DIRECT_DEVICES
            or _compat.is_in_join(ddp)
            or any(getattr(ddp, name) for name in _BUCKET_OPTIONS)
            or not all(parameter in self._handles for parameter in parameters)
        ):
            return Shortcut.EARLY
        return Shortcut.DIRECT


def _register_hook(
    parameter: Parameter, on_accumulated: Callable[[Parameter, torch.Tensor | None], None]
) -> RemovableHandle:
    """Hooks the parameter's autograd node, as DDP does, to run after every hook on the tensor."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.tensor).node
    return node.register_hook(lambda _, incoming: on_accumulated(parameter, incoming[0]))


def _remove_hooks(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
