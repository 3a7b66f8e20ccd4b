"""The entries of ``param_groups`` that schedulers change, as a list of numbers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_NAMES = ("lr", "momentum", "betas", "weight_decay")


def to_numbers(optimizer: torch.optim.Optimizer) -> list[float]:
    """The hyperparameters of all groups, as one flat list."""
    return [
        float(number)
        for _, _, value in _entries(optimizer)
        for number in (value if isinstance(value, tuple | list) else [value])
        if number is not None
    ]


@contextlib.contextmanager
def replaced(optimizer: torch.optim.Optimizer, numbers: Sequence[float]) -> Iterator[None]:
    """Temporarily sets the hyperparameters to ``numbers``, a list like that of ``to_numbers``.

    The old values are restored afterwards, since a scheduler may compute its next values from them.
    """
    remaining, entries = iter(numbers), _entries(optimizer)

    def next_like(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(next_like, value))
        if isinstance(value, torch.Tensor):
            return torch.full_like(value, next(remaining))
        return None if value is None else next(remaining)

    try:
        for group, name, value in entries:
            group[name] = next_like(value)
        yield
    finally:
        for group, name, value in entries:
            group[name] = value


def _entries(optimizer: torch.optim.Optimizer) -> list[tuple[dict[str, Any], str, Any]]:
    groups = optimizer.param_groups
    return [(group, name, group[name]) for group in groups for name in _NAMES if name in group]
