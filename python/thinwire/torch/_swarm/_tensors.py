"""An optimizer's tensors by name, and copies of them to average."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import torch

from thinwire._codec.policies import Role
from thinwire._errors import MismatchError

Named: TypeAlias = dict[str, torch.Tensor]
Extras: TypeAlias = Mapping[str, torch.Tensor] | Iterable[torch.Tensor]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def parameters_of(optimizer: torch.optim.Optimizer) -> Named:
    """By their names if the optimizer was given those, and otherwise numbered across its groups."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}")
    named: Named = {}
    for group in optimizer.param_groups:
        names = group.get("param_names") or [None] * len(group["params"])
        for name, parameter in zip(names, group["params"], strict=True):
            named[str(len(named)) if name is None or name in named else name] = parameter
    return named


def extras_of(tensors: Extras) -> Named:
    entries = tensors.items() if isinstance(tensors, Mapping) else enumerate(tensors)
    named = {f"extra.{name}": x for name, x in entries}
    if not all(isinstance(x, torch.Tensor) for x in named.values()):
        raise TypeError("extra_tensors is a list or a map of tensors, such as model.buffers()")
    return named


def plain(x: torch.Tensor) -> torch.Tensor:
    """A view of this process's values: a DTensor's shard, and complex numbers as real pairs."""
    x = x.detach()
    if hasattr(x, "to_local"):
        x = x.to_local()
    return torch.view_as_real(x) if x.is_complex() else x


def views(tensors: Named) -> Named:
    return {name: plain(x) for name, x in tensors.items()}


def shard_of(parameters: Iterable[torch.Tensor]) -> str:
    """Names the part of the DTensors that this process holds. It is empty if they are whole."""
    places = []
    for parameter in parameters:
        if (mesh := getattr(parameter, "device_mesh", None)) is not None:
            axes = zip(parameter.placements, mesh.get_coordinate(), mesh.shape, strict=True)  # type: ignore[attr-defined]
            places.append(" x ".join(f"{i} of {n}" for how, i, n in axes if not how.is_replicate()))
    return ", ".join(filter(None, dict.fromkeys(places)))


def refuse_dtensors(parameters: Iterable[torch.Tensor], taker: str) -> None:
    if any(hasattr(parameter, "to_local") for parameter in parameters):
        raise TypeError(f"{taker} takes no DTensors: use DiLoCo for a model under FSDP2")


def checksum(x: torch.Tensor) -> int:
    """The sum of the values' bits, which is exact and the same on every device."""
    x = plain(x)
    return int(x.view(_INTEGERS[x.element_size()]).sum(dtype=torch.int64))


def checksums(tensors: Named) -> list[int]:
    return [checksum(x) for x in tensors.values()]


def on_host(tensors: Named) -> Named:
    """Copies that take no device memory."""
    return {name: plain(x).to("cpu", copy=True) for name, x in tensors.items()}


def floating(tensors: Named) -> Named:
    return {name: x for name, x in tensors.items() if x.is_floating_point()}


def widened(x: torch.Tensor) -> torch.Tensor:
    """A plain copy in at least fp32."""
    x = plain(x.to_dense() if x.is_sparse else x)
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def displacement(common: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """``common`` less ``parameter``, without the error of rounding ``common`` to its dtype."""
    own = plain(parameter)
    return common.to(own.dtype).to(common.dtype) - own


def statistics_of(optimizer: torch.optim.Optimizer, names: Sequence[str]) -> Named:
    parameters = {name: p for name, p in parameters_of(optimizer).items() if p.requires_grad}
    if names and not all(optimizer.state.get(p) for p in parameters.values()):
        _create_statistics(optimizer, list(parameters.values()))
    found: Named = {}
    for statistic in names:
        for name, parameter in parameters.items():
            state = optimizer.state[parameter]
            if not isinstance(value := state.get(statistic), torch.Tensor):
                raise ValueError(f"the optimizer keeps {sorted(state)}, and no {statistic!r}")
            found[f"{name}.{statistic}"] = value
    return found


@torch.no_grad()
def _create_statistics(
    optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]
) -> None:
    """An optimizer makes them only in a step. This takes one that leaves no other trace."""
    new = {p: p.clone() for p in parameters if not optimizer.state.get(p)}
    gradients = {p: p.grad for p in parameters}
    decays = [
        (group, group["weight_decay"])
        for group in optimizer.param_groups
        if "weight_decay" in group
    ]
    try:
        for group, _ in decays:
            group["weight_decay"] = 0
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter in new else None
        optimizer.step()
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
    for parameter, value in new.items():
        parameter.copy_(value)
        state = optimizer.state[parameter]
        for counter, start in (("step", 0), ("mu_product", 1)):
            if counter in state:
                state[counter] = state[counter] * 0 + start


def check_fit(own: Named, given: Mapping[str, torch.Tensor]) -> None:
    """Before anything is overwritten."""
    if len(own) != len(given):
        raise MismatchError(f"this peer has {len(own)} tensors, and the state has {len(given)}")
    for (name, x), other in zip(own.items(), given.values(), strict=True):
        if (ours := list(plain(x).shape)) != (theirs := list(plain(other).shape)):
            raise MismatchError(f"tensor {name!r} is {ours} here, and {theirs} in the state")


@torch.no_grad()
def overwrite(own: Named, given: Mapping[str, torch.Tensor]) -> None:
    for x, value in zip(own.values(), given.values(), strict=True):
        plain(x).copy_(plain(value))


class Copies:
    """What goes into one round. With ``moving``, training goes on while it runs."""

    def __init__(self, *, moving: bool) -> None:
        self.values: Named = {}
        self.roles: list[Role] = []
        self._moving = moving
        self._sources: Named = {}
        self._snapshots: Named = {}
        self._infinite: Named = {}

    def add(self, values: Named, role: Role) -> None:
        """Tensors that are the round's own already."""
        self.values |= values
        self.roles += [role] * len(values)

    def add_numbers(self, name: str, numbers: Sequence[float]) -> None:
        """Bookkeeping to average along. The mean of a flag is above 0 if any peer has set it."""
        self.add(
            {f"#{name}": torch.tensor(numbers, dtype=torch.float64, device="cpu")}, "unspecified"
        )

    def numbers(self, name: str) -> list[float]:
        return self.values[f"#{name}"].tolist()

    def discard(self, name: str) -> None:
        """``write_back`` is to leave this tensor alone."""
        self._sources.pop(name, None)

    def follow(self, parameters: Named) -> None:
        """``write_back`` is to set these, and to keep how far they have moved meanwhile."""
        parameters = views(parameters)
        self._sources |= parameters
        if self._moving:
            self._snapshots |= {name: x.clone() for name, x in parameters.items()}

    def copy(self, sources: Named, role: Role) -> None:
        """Only parameters keep their progress, as a variance could go negative by it."""
        sources = floating(views(sources))
        values = {name: widened(x) for name, x in sources.items()}
        if role == "unspecified":  # A mask's infinities must not get the whole peer left out.
            for name, x in values.items():
                self._infinite[name] = x.isinf()
                x.nan_to_num_(0, 0, 0)
        self.add(values, role)
        self._sources |= sources
        if role == "parameter":
            self.follow(sources)

    @torch.no_grad()
    def write_back(self, instead: Named | None = None) -> None:
        """Each gets its mean, or its entry in ``instead``."""
        results = self.values | (instead or {})
        for name, x in self._sources.items():
            result = results[name]
            if name in self._snapshots:  # A peer whose values were not finite recovers.
                result = result + (x - self._snapshots[name]).nan_to_num_(0, 0, 0)
            if name in self._infinite:
                result = x.where(self._infinite[name], result)
            x.copy_(result)
