"""Detects weights that the user loads into a model after its optimizer was created."""

import threading
import weakref
from collections.abc import Callable, Iterable

import torch

from thinwire.torch._tensors import checksums, is_dense, local_view

_SAMPLES = 16  # The number of values of each tensor that are compared between steps.
# A routine edit (see `LoadDetector`) stays routine if it resumes within this many steps.
_MAX_ROUTINE_GAP = 16
_MAX_EDIT_PERIOD = 256  # The most steps between two periodic edits.
# The largest relative edit of a frozen tensor that still counts as part of training.
_MAX_FROZEN_DRIFT = 0.01

_detectors: "weakref.WeakSet[LoadDetector]" = weakref.WeakSet()
_detectors_lock = threading.Lock()


class LoadDetector:
    """Compares the parameters with the values that the optimizer last left in them.

    Values are compared because a write through ``.data`` leaves no other trace. Before the first
    step, any change is a load. Between steps, a load is a change to most values of a tensor.

    Some edits count as part of training instead: edits of fewer values (clamping, pruning),
    *routine* edits after every step (normalizing), and *periodic* edits that move a tensor less
    than training has since the last edit (Lookahead). So do small or repeated edits of frozen
    tensors (an EMA teacher, a target network).

    Until the first step, ``parameters`` is called again for each comparison.
    """

    def __init__(self, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._checksums: dict[torch.Tensor, int] | None = None  # Used until the first step.
        # After the first step: the tensors that are sampled. The four tensors below have a row for
        # each, which holds its sample at `mark`, its sample after the last edit, the step of that
        # edit, and whether that edit was routine.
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
        """Records the current values, and counts any change as a load until the next step."""
        self._checksums = _checksums_of(self._parameters())

    def count_step(self) -> None:
        """Counts an optimizer step. The first step switches from checksums to samples."""
        if self.before_training:
            dense = filter(is_dense, dict.fromkeys(self._parameters()))
            tensors = [x for x in dense if local_view(x).numel() and 0 not in x.stride()]
            # Small tensors are skipped: clamping a scalar, such as a learnt temperature, changes
            # all of its values and would look like a load.
            large = [x for x in tensors if local_view(x).numel() >= _SAMPLES]
            self._sampled = large or tensors or [torch.zeros(1)]
            self._checksums, self._sample = None, self._take_sample()
            self._sample_after_edit = torch.full_like(self._sample, torch.nan)
            self._last_edit = torch.full((len(self._sample),), -1, device="cpu")
            self._routine = torch.zeros_like(self._last_edit, dtype=torch.bool)
        self._steps += 1

    def mark(self) -> None:
        """Records the current values. Call this after the optimizer has written the parameters."""
        if self.before_training:
            self.reset()
        else:
            self._sample = self._take_sample()

    def detect(self, *, record: bool = True) -> bool:
        """Whether weights have been loaded since ``mark``.

        With ``record``, any edit is remembered, so that later edits can be recognised as routine or
        periodic.
        """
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
        tensors = map(local_view, self._sampled)
        rows = [x.as_strided((_SAMPLES,), ((x.numel() - 1) // (_SAMPLES - 1),)) for x in tensors]
        # Quantized weights may be integers or 8-bit floats, which have no norm or common dtype.
        rows = [x if x.is_floating_point() and x.element_size() > 1 else x.float() for x in rows]
        return torch.stack([row.to(rows[0].device) for row in rows])


def ignore_writes(tensors: Iterable[torch.Tensor]) -> None:
    """Tells every detector that these tensors' new values came from another rank, not a load."""
    with _detectors_lock:
        detectors = list(_detectors)
    written = set(tensors)
    for detector in detectors:
        detector._ignore(written)


def _checksums_of(tensors: Iterable[torch.Tensor]) -> dict[torch.Tensor, int]:
    dense = list(filter(is_dense, tensors))
    return dict(zip(dense, checksums(dense), strict=True))
