"""Notices weights that were loaded into a model after its optimizer was made."""

import torch

from thinwire.torch._swarm._tensors import Named
from thinwire.torch._tensors import checksums, plain

_SAMPLES = 16  # Values of each tensor that are compared between steps.
_MEMORY = 16  # Steps for which a tensor that was edited after every step may go without an edit.
_PERIOD = 256  # The most steps between two edits that are part of training.


class LoadDetector:
    """Compares the parameters with what the optimizer last left in them.

    It goes by values, as a write through ``.data`` leaves no other trace. Before training, any
    change is a load. Between steps, a load is a change to most values of a tensor. These count as
    part of training instead: smaller edits (clamping, pruning), edits after every step
    (normalizing), and edits that move less than training has since the last one (Lookahead).
    """

    def __init__(self, parameters: Named) -> None:
        self._parameters = parameters
        self._checksums: list[int] | None = None
        self._sample = self._edited_to = self._last_edit = self._routine = torch.empty(0)
        self._steps = 0
        self.reset()

    @property
    def before_training(self) -> bool:
        """Whether there has been no step since ``reset``."""
        return self._checksums is not None

    def reset(self) -> None:
        self._checksums = checksums(self._parameters.values())

    def count_step(self) -> None:
        if self.before_training:
            self._checksums, self._sample = None, self._take_sample()
            self._edited_to = torch.full_like(self._sample, torch.nan)
            self._last_edit = torch.full((len(self._sample),), -1, device="cpu")
            self._routine = torch.zeros_like(self._last_edit, dtype=torch.bool)
        self._steps += 1

    def mark(self) -> None:
        """The optimizer has just written the parameters."""
        if self.before_training:
            self.reset()
        else:
            self._sample = self._take_sample()

    def check(self, *, record: bool = True) -> bool:
        """Whether weights have been loaded since ``mark``. With ``record``, it notes the edit."""
        if self.before_training:
            return checksums(self._parameters.values()) != self._checksums
        sample = self._take_sample().to(self._sample)
        same = sample.isclose(self._sample, atol=0, equal_nan=True)
        edited = (same.sum(1) < _SAMPLES / 2).cpu()
        if not edited.any():
            return False
        since = self._steps - self._last_edit
        routine = (since == 1) | (self._routine & (since <= _MEMORY))
        jump, trained = ((x - self._sample).norm(dim=1).cpu() for x in (sample, self._edited_to))
        periodic = (since <= _PERIOD) & (jump < 0.9 * trained)
        if record:
            self._last_edit[edited], self._routine[edited] = self._steps, routine[edited]
            self._edited_to[edited] = sample[edited]
        return bool((edited & ~routine & ~periodic).any())

    def _take_sample(self) -> torch.Tensor:
        """A row of evenly spaced values for each tensor."""
        tensors = [x for x in map(plain, self._parameters.values()) if x.numel()]
        # Clamping a scalar, such as a learnt temperature, would change all of its values.
        tensors = [x for x in tensors if x.numel() >= _SAMPLES] or tensors or [torch.zeros(1)]
        rows = [x.as_strided((_SAMPLES,), ((x.numel() - 1) // (_SAMPLES - 1),)) for x in tensors]
        return torch.stack([row.to(rows[0].device) for row in rows])
