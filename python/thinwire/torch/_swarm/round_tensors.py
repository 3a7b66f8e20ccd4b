"""The tensors of one round, and how its results are written back."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from thinwire._codec.encode import decode
from thinwire._codec.policies import Policy, Role
from thinwire._core import Codec
from thinwire.swarm import PendingRound, Swarm
from thinwire.torch._swarm.named_tensors import NamedTensors, views
from thinwire.torch._tensors import local_view, upcast_copy


class RoundTensors:
    """The copies that one round averages in place, and the tensors that get the results.

    With ``overlapped``, training goes on while the round runs. Names that start with ``#`` are
    internal, and are always sent exactly.
    """

    def __init__(self, *, overlapped: bool) -> None:
        self.values: NamedTensors = {}
        self.roles: list[Role] = []
        self.codecs: dict[str, Codec] = {}
        """The codecs of the tensors for which no policy is asked."""
        self.gathered: NamedTensors = {}
        """In a fixed group, host tensors that the round replaces by a stack of every rank's."""
        self.zero_flagged: list[str] = []
        """The names of the tensors for which ``ZeroRows`` has added flags."""
        self._overlapped = overlapped
        self._targets: NamedTensors = {}  # The tensors that `write_back` sets.
        self._snapshots: NamedTensors = {}  # With overlap, the parameters as the round began.
        self._infinite: NamedTensors = {}  # Masks of the values that were infinite.

    def add(self, values: NamedTensors, role: Role, codec: Codec | None = None) -> None:
        """Adds tensors without copying them. The round overwrites them with their means."""
        self.values |= values
        self.roles += [role] * len(values)
        self.codecs |= dict.fromkeys(values, codec) if codec else {}

    def add_numbers(self, name: str, numbers: Sequence[float]) -> None:
        """Adds a list of numbers or flags. A flag's mean is above 0 if any peer has set it."""
        self.add(
            {f"#{name}": torch.tensor(numbers, dtype=torch.float64, device="cpu")}, "unspecified"
        )

    def numbers(self, name: str) -> list[float]:
        return self.values[f"#{name}"].tolist()

    def flagged_names(self, flags: str, names: Iterable[str]) -> list[str]:
        """The ``names`` that some peer has flagged. ``flags`` names a list with a flag for each."""
        return [name for name, mean in zip(names, self.numbers(flags), strict=True) if mean > 0]

    def average(self, swarm: Swarm, weight: float, codec: Policy, **options: Any) -> PendingRound:
        """Begins the round in a swarm."""
        pending: PendingRound = swarm.average(
            self.values, weight, codec, role=self.roles, async_op=True, **options
        )
        return pending

    def decode_replies(self, replies: Iterable[bytes]) -> None:
        """Takes the means from a round's report. Consecutive replies hold each tensor's values."""
        parts = (torch.from_numpy(decode(reply)).flatten() for reply in replies)
        for x in self.values.values():
            flat, filled = torch.empty(x.numel(), dtype=x.dtype, device="cpu"), 0
            while filled < len(flat):
                part = next(parts)
                flat[filled : filled + len(part)] = part
                filled += len(part)
            x.copy_(flat.view(x.shape))

    def discard(self, name: str) -> None:
        """Makes ``write_back`` skip the tensor ``name``."""
        self._targets.pop(name, None)

    def add_targets(self, parameters: NamedTensors) -> None:
        """Makes ``write_back`` set ``parameters``, and keep how far they move during the round."""
        parameters = views(parameters)
        self._targets |= parameters
        if self._overlapped:
            self._snapshots |= {name: x.clone() for name, x in parameters.items()}

    def add_copies(self, sources: NamedTensors, role: Role, *, keep_changes: bool = False) -> None:
        """Adds copies of the floating-point ``sources``, which ``write_back`` will set.

        Parameters keep the changes made during the round, and with ``keep_changes`` so do others.
        """
        sources = {name: x for name, x in views(sources).items() if x.is_floating_point()}
        values = {name: upcast_copy(x) for name, x in sources.items()}
        # A round leaves out a peer with non-finite values, which a mask's infinities must not
        # cause.
        if role == "unspecified":
            for name, x in values.items():
                self._infinite[name] = x.isinf()
                x.nan_to_num_(0, 0, 0)
        self.add(values, role)
        self._targets |= sources
        if role == "parameter" or keep_changes:
            self.add_targets(sources)

    def write_gradients(self, parameters: NamedTensors) -> None:
        """Writes the mean gradients to ``grad``.

        A parameter that no peer had a gradient for is left without one, so the optimizer skips it.
        """
        for name in self.flagged_names("used", parameters):
            parameter = parameters[name]
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            local_view(parameter.grad).copy_(self.values[f"{name}.grad"])

    @torch.no_grad()
    def write_back(self, overrides: NamedTensors | None = None) -> None:
        """Sets each target to its mean, or to its entry in ``overrides``."""
        results = self.values | (overrides or {})
        for name, x in self._targets.items():
            result = results[name]
            # Non-finite changes are dropped, so that a peer which has diverged recovers.
            if name in self._snapshots:
                mean, result = result, result + (x - self._snapshots[name]).nan_to_num_(0, 0, 0)
                if name in self._infinite:  # It may be a variance, which must not become negative.
                    result = mean.where((result < 0) & (mean >= 0) & (x >= 0), result)
            if name in self._infinite:
                result = x.where(self._infinite[name], result)
            x.copy_(result)
