"""A host's model, whole, whichever way its ranks replicate or shard it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from thinwire._codec.policies import Policy, check_patterns
from thinwire._core import Codec
from thinwire.torch import _compat
from thinwire.torch._buffers import Buffers
from thinwire.torch._elastic.mirror import Averaged, Extra, Mirror, Write
from thinwire.torch._local import updates
from thinwire.torch._reducer import is_small, wrap_parameters
from thinwire.torch._swarm import versioning
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._tensors import (
    checksums,
    digest_of,
    is_dense,
    is_finite,
    local_view,
    upcast_copy,
    whole_view,
)

_EXACT = Codec("none")
_MAX_AVERAGED_BUFFER = 2**13
"""A larger buffer is more likely a constant, such as a mask, than a statistic."""
_MAX_GATHERED_BYTES = 1 << 30
"""Up to this size, a copy of the frozen shards is kept, to serve to other hosts."""
_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."


def _is_sharded(x: torch.Tensor) -> bool:
    return hasattr(x, "full_tensor")


def _plain_name(name: str) -> str:
    """Without the wrappers that only some hosts may have."""
    return _compat.uncompiled_name(name).replace(_CHECKPOINT_WRAPPER, "")


class HostModel:
    """Divides the model's tensors into those that rounds average, and extras.

    Methods that read or write whole tensors are collectives among the host's ranks.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        wrapper = _compat.uncompiled(getattr(model, "_forward_module", model))
        assert isinstance(wrapper, nn.Module)
        self.process_group: dist.ProcessGroup | None = None
        self.module, self.ignored = wrapper, set[str]()
        if isinstance(wrapper, DistributedDataParallel):
            self.module, self.ignored = wrapper.module, set(wrapper.parameters_to_ignore)
            self.process_group = wrapper.process_group
        elif isinstance(wrapper, nn.DataParallel):
            self.module = wrapper.module
        self._fsdp_groups = _compat.fsdp_groups(self.module)
        self.reshard()
        if any(map(_is_sharded, self.module.parameters())):
            self.process_group = dist.group.WORLD

        self._optimizer = optimizer
        held = self._held()
        self._parameters = {
            _plain_name(name): p
            for name, p in self.module.named_parameters()
            if name not in self.ignored and is_dense(p) and p.numel()
        }
        self.trained = {n: p for n, p in self._parameters.items() if p.requires_grad and p in held}
        if not self.trained:
            raise ValueError("the optimizer holds none of the model's trained parameters")
        self._trainable = sum(p.requires_grad for p in held)
        self._buffers = Buffers(self.module, distinct=True)
        self._buffer_owners = list(self._buffers.owners.values())
        self._buffer_positions = {
            _plain_name(name): position
            for position, name in enumerate(self._buffers.owners)
            if name not in self.ignored
        }
        self._statistics = list(filter(self._is_statistic, self._buffer_positions))
        averaged = {*self.trained, *self._statistics}
        names = [*self._parameters, *self._buffer_positions]
        self._extras = [name for name in names if name not in averaged]
        self._checksums: dict[str, int] = {}

    def _held(self) -> set[torch.Tensor]:
        return {p for group in self._optimizer.param_groups for p in group["params"]}

    def _is_statistic(self, name: str) -> bool:
        module, _ = self._buffer_owners[self._buffer_positions[name]]
        x = self._tensor(name)
        if not x.is_floating_point() or not x.numel() or not is_finite(local_view(x)):
            return False
        return x.numel() <= _MAX_AVERAGED_BUFFER or getattr(module, "track_running_stats", False)

    def _tensor(self, name: str) -> torch.Tensor:
        if name in self._parameters:
            return self._parameters[name]
        buffer: torch.Tensor = getattr(*self._buffer_owners[self._buffer_positions[name]])
        return buffer

    def reshard(self) -> None:
        """After a forward pass with no backward pass, FSDP2 may have left the weights gathered."""
        for group in self._fsdp_groups:
            group.module.reshard()

    def check_trained(self) -> None:
        if sum(p.requires_grad for p in self._held()) > self._trainable:
            raise ValueError(
                "in a swarm, no parameter can be added or thawed once training has begun, since "
                "the other hosts would not know of it: give it a learning rate of 0 until then"
            )

    def codecs(
        self, codec: Policy, exact: Callable[[str, torch.Tensor], bool] | None
    ) -> dict[str, tuple[Codec, bool]]:
        """The codec of each averaged tensor, and whether that is exact only by default."""
        check_patterns(codec, list(self._parameters))
        wrapped = wrap_parameters(self.module, (codec, _EXACT, _EXACT), exact, takes_complex=True)
        chosen = {
            name: (it.gradient.reselect(), exact is is_small and is_small(name, it.tensor))
            for it in wrapped
            if (name := _plain_name(it.name)) in self.trained
        }
        if any(updates.sparse_fraction(codec) for codec, _ in chosen.values()):
            raise ValueError("SparseLoCo needs a fixed group: in a swarm, use auto or lowrank")
        return chosen | dict.fromkeys(self._statistics, (_EXACT, False))

    def layout(self) -> list[Any]:
        """What must be equal on all hosts. The shapes of buffers may change in training."""
        parameters = [
            [name, list(p.shape), str(p.dtype), name in self.trained]
            for name, p in self._parameters.items()
        ]
        return [parameters, list(self._buffer_positions), self._statistics]

    def make_mirror(self, codecs: dict[str, tuple[Codec, bool]], *, keeps: bool) -> Mirror | None:
        """Only the rank that ``keeps`` the mirror gets one."""
        averaged, extras = {}, {}
        for name, choice in codecs.items():
            x = whole_view(self._tensor(name))
            if keeps:
                averaged[name] = Averaged(upcast_copy(x.cpu()), *choice)
        sharded = sum(x.nbytes for x in map(self._tensor, self._extras) if _is_sharded(x))
        for name in self._extras:
            x = whole_view(tensor := self._tensor(name))
            if keeps:
                extras[name] = Extra(x, _digest_of_extra(x))
                if _is_sharded(tensor):
                    kept = x.cpu() if sharded <= _MAX_GATHERED_BYTES else None
                    extras[name] = extras[name]._replace(values=kept)
        self.changed_extras()
        return Mirror(averaged, extras) if keeps else None

    def changed_extras(self) -> dict[str, Extra]:
        """Copies of the extras that have changed since the last call. Shards count as frozen."""
        named = {name: x for name in self._extras if not _is_sharded(x := self._tensor(name))}
        before, self._checksums = (
            self._checksums,
            dict(zip(named, checksums(named.values()), strict=True)),
        )
        changed = (name for name, it in before.items() if it != self._checksums[name])
        copies = {name: local_view(named[name]).to("cpu", copy=True) for name in changed}
        return {name: Extra(x, _digest_of_extra(x)) for name, x in copies.items()}

    @contextlib.contextmanager
    def whole(self, name: str, *, writes: bool) -> Iterator[torch.Tensor]:
        """Yields all the values of a tensor. With ``writes``, changes to them are kept."""
        tensor: Any = self._tensor(name)
        yield (x := whole_view(tensor))
        if writes and _is_sharded(tensor):
            from torch.distributed.tensor import distribute_tensor  # Slow to import.

            place = tensor.device_mesh, tensor.placements
            local_view(tensor).copy_(distribute_tensor(x, *place, src_data_rank=None).to_local())

    def write(self, name: str, rows: torch.Tensor, write: Write) -> torch.Tensor:
        """Applies ``write`` to some ``rows`` of a tensor. Returns what they were to become."""
        values = write.values.to(rows.device)
        total = values if write.replaces else rows + values
        if name not in self.trained and not write.replaces and bool((rows >= 0).all()):
            # It may be a variance that has fallen since it was read, and must not become negative.
            total = rows.to(total.dtype).where(total < 0, total)
        rows.copy_(total)
        return total

    def write_extras(self, extras: NamedTensors) -> None:
        for name, values in extras.items():
            if name in self._buffer_positions:
                self._buffers.overwrite({self._buffer_positions[name]: values})
            else:
                with self.whole(name, writes=True) as x:
                    x.copy_(values)

    def lookahead_source(self, name: str) -> torch.Tensor | None:
        """The parameter, if this rank has all of its optimizer's state."""
        parameter = self.trained.get(name)
        return None if parameter is None or _is_sharded(parameter) else parameter


def _digest_of_extra(x: torch.Tensor) -> int:
    return versioning.digest([list(x.shape), digest_of([x])])
