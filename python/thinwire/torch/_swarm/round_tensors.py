"""The tensors of one round, and how its results are written back."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from thinwire._codec.policies import Policy, Role
from thinwire.swarm import PendingRound, Swarm
from thinwire.torch._swarm.named_tensors import NamedTensors, views
from thinwire.torch._tensors import widened


class RoundTensors:
    """What goes into one round. With ``overlapped``, training goes on while it runs."""

    def __init__(self, *, overlapped: bool) -> None:
        self.values: NamedTensors = {}
        self.roles: list[Role] = []
        self.zero_flagged: list[str] = []
        """The tensors whose zero rows and columns are flagged."""
        self._overlapped = overlapped
        self._targets: NamedTensors = {}
        self._snapshots: NamedTensors = {}
        self._infinite: NamedTensors = {}

    def add(self, values: NamedTensors, role: Role) -> None:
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

    def flagged_names(self, flags: str, names: Iterable[str]) -> list[str]:
        """Those of ``names`` for which some peer has set its flag in the numbers ``flags``."""
        return [name for name, mean in zip(names, self.numbers(flags), strict=True) if mean > 0]

    def average(self, swarm: Swarm, weight: float, codec: Policy, **options: Any) -> PendingRound:
        """Begins the round in a swarm."""
        pending: PendingRound = swarm.average(
            self.values, weight, codec, role=self.roles, async_op=True, **options
        )
        return pending

    def discard(self, name: str) -> None:
        """``write_back`` is to leave this tensor alone."""
        self._targets.pop(name, None)

    def add_targets(self, parameters: NamedTensors) -> None:
        """``write_back`` is to set these, and to keep how far they have moved meanwhile."""
        parameters = views(parameters)
        self._targets |= parameters
        if self._overlapped:
            self._snapshots |= {name: x.clone() for name, x in parameters.items()}

    def add_copies(self, sources: NamedTensors, role: Role) -> None:
        """Only parameters keep their progress, as a variance could go negative by it."""
        sources = {name: x for name, x in views(sources).items() if x.is_floating_point()}
        values = {name: widened(x) for name, x in sources.items()}
        if role == "unspecified":  # A mask's infinities must not get the whole peer left out.
            for name, x in values.items():
                self._infinite[name] = x.isinf()
                x.nan_to_num_(0, 0, 0)
        self.add(values, role)
        self._targets |= sources
        if role == "parameter":
            self.add_targets(sources)

    @torch.no_grad()
    def write_back(self, overrides: NamedTensors | None = None) -> None:
        """Each gets its mean, or its entry in ``overrides``."""
        results = self.values | (overrides or {})
        for name, x in self._targets.items():
            result = results[name]
            if name in self._snapshots:  # A peer whose values were not finite recovers.
                result = result + (x - self._snapshots[name]).nan_to_num_(0, 0, 0)
            if name in self._infinite:
                result = x.where(self._infinite[name], result)
            x.copy_(result)
