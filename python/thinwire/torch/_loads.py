"""Notices weights that were loaded into a model after its optimizer was made."""

import threading
import weakref
from collections.abc import Callable, Iterable

import torch

from thinwire.torch._tensors import checksums, is_dense, plain

_SAMPLES = 16  # Values of each tensor that are compared between steps.
_MAX_ROUTINE_GAP = (
    16  # Steps for which a tensor that was edited after every step may go without an edit.
)
_MAX_EDIT_PERIOD = 256  # The most steps between two edits that are part of training.
_MAX_FROZEN_DRIFT = 0.01  # The largest relative edit of a frozen tensor that is part of training.

_detectors: "weakref.WeakSet[LoadDetector]" = weakref.WeakSet()
_detectors_lock = threading.Lock()


class LoadDetector:
    """Compares the parameters with what the optimizer last left in them.

    It goes by values, as a write through ``.data`` leaves no other trace. Before training, any
    change is a load. Between steps, a load is a change to most values of a tensor. These count as
    part of training instead: smaller edits (clamping, pruning), edits after every step
    (normalizing), and edits that move less than training has since the last one (Lookahead).
    So do small or frequent edits of frozen tensors (an EMA teacher, a target network).

    ``parameters`` is called anew for each comparison until the first step.
    """

    def __init__(self, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._checksums: dict[torch.Tensor, int] | None = None
        self._sampled: list[torch.Tensor] = []
        self._sample = self._sample_after_edit = self._last_edit = self._routine = torch.empty(0)
        self._steps = 0
        self.reset()
        with _detectors_lock:
            _detectors.add(self)

    @property
    def before_training(self) -> bool:
        """Whether there has been no step since ``reset``."""
        return self._checksums is not None

    def reset(self) -> None:
        self._checksums = _checksums_of(self._parameters())

    def count_step(self) -> None:
        if self.before_training:
            dense = filter(is_dense, dict.fromkeys(self._parameters()))
            tensors = [x for x in dense if plain(x).numel() and 0 not in x.stride()]
            # Clamping a scalar, such as a learnt temperature, would change all of its values.
            large = [x for x in tensors if plain(x).numel() >= _SAMPLES]
            self._sampled = large or tensors or [torch.zeros(1)]
            self._checksums, self._sample = None, self._take_sample()
            self._sample_after_edit = torch.full_like(self._sample, torch.nan)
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
        if (before := self._checksums) is not None:
            return any(
                before.get(x, checksum) != checksum
                for x, checksum in _checksums_of(self._parameters()).items()
            )
        sample = self._take_sample().to(self._sample)
        same = sample.isclose(self._sample, atol=0, equal_nan=True)
        edited = (same.sum(1) < _SAMPLES / 2).cpu()
        if not edited.any():
            return False
        since = self._steps - self._last_edit
        routine = (since == 1) | (self._routine & (since <= _MAX_ROUTINE_GAP))
        jump, trained = (
            (x - self._sample).norm(dim=1).cpu() for x in (sample, self._sample_after_edit)
        )
        periodic = (since <= _MAX_EDIT_PERIOD) & (jump < 0.9 * trained)
        frozen = torch.tensor([not x.requires_grad for x in self._sampled], device="cpu")
        repeated = (self._last_edit >= 0) & (since <= _MAX_EDIT_PERIOD)
        periodic |= frozen & (repeated | (jump < _MAX_FROZEN_DRIFT * sample.norm(dim=1).cpu()))
        if record:
            self._last_edit[edited], self._routine[edited] = self._steps, routine[edited]
            self._sample_after_edit[edited] = sample[edited]
        return bool((edited & ~routine & ~periodic).any())

    def _ignore(self, written: set[torch.Tensor]) -> None:
        if self._checksums is not None:
            self._checksums |= _checksums_of(written & self._checksums.keys())
        elif rows := [row for row, x in enumerate(self._sampled) if x in written]:
            self._sample[rows] = self._take_sample().to(self._sample)[rows]

    def _take_sample(self) -> torch.Tensor:
        """A row of evenly spaced values for each tensor."""
        tensors = map(plain, self._sampled)
        rows = [x.as_strided((_SAMPLES,), ((x.numel() - 1) // (_SAMPLES - 1),)) for x in tensors]
        # Quantized weights may be integers or 8-bit floats, which have no norm or common dtype.
        rows = [x if x.is_floating_point() and x.element_size() > 1 else x.float() for x in rows]
        return torch.stack([row.to(rows[0].device) for row in rows])


def ignore_writes(tensors: Iterable[torch.Tensor]) -> None:
    """Tells every optimizer that these values came from another rank, and are not a load."""
    with _detectors_lock:
        detectors = list(_detectors)
    written = set(tensors)
    for detector in detectors:
        detector._ignore(written)


def _checksums_of(tensors: Iterable[torch.Tensor]) -> dict[torch.Tensor, int]:
    dense = list(filter(is_dense, tensors))
    return dict(zip(dense, checksums(dense), strict=True))
