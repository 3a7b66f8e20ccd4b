"""A store's periodic saves, and the trainers that take part in its saves and loads."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol

from thinwire._store.arguments import StoreKey


class SaveSchedule:
    """Saves periodically at the start of a step, when all keys have finished the previous step."""

    def __init__(self) -> None:
        self.periodic: tuple[Callable[[], None], int] | None = None
        """The function that saves, and the number of steps between its calls."""
        self._max_pushes = 0

    def begin_step(self, steps_before: int) -> None:
        if self.periodic and steps_before > 0 and steps_before % self.periodic[1] == 0:
            self.periodic[0]()

    def begin_push(self, pushes_before: int) -> None:
        """Counts steps without a trainer: a step begins with a push of the most-pushed key."""
        if pushes_before == self._max_pushes:
            self._max_pushes += 1
            self.begin_step(pushes_before)


class Trainer(Protocol):
    """The methods of ``StoreTrainer`` that a store calls."""

    def _write_changes(self) -> None: ...
    def _before_save(self) -> None: ...
    def _after_load(self, keys: Collection[StoreKey]) -> None: ...


class TrainerRegistry:
    """A store's trainers, and what each of their keys holds."""

    def __init__(self) -> None:
        self.active: dict[Trainer, set[StoreKey]] = {}
        self.owners: dict[StoreKey, object] = {}
        """The tensor or module under each key, until a checkpoint replaces the key's value."""
        self.gradient_keys: set[StoreKey] = set()
        """The keys that hold a sum of gradients, and not a parameter."""

    def add(self, trainer: Trainer, keys: Iterable[StoreKey]) -> None:
        """Registers a trainer, which replaces every earlier trainer of any of its keys."""
        new_keys = set(keys)
        self.active = {
            other: other_keys
            for other, other_keys in self.active.items()
            if new_keys.isdisjoint(other_keys)
        }
        self.active[trainer] = new_keys

    def claim(self, owners: Mapping[StoreKey, object]) -> None:
        """Records each key's owner. Refuses a key that another model owns, and would overwrite."""
        for key, owner in owners.items():
            if self.owners.get(key, owner) is not owner:
                raise ValueError(
                    f"another model has the store's key {key!r}: give each trainer its own prefix="
                )
        self.owners.update(owners)

    def after_load(self, keys: Collection[StoreKey]) -> None:
        for key in keys:
            self.owners.pop(key, None)
        self.gradient_keys.difference_update(keys)
        for trainer in self.active:
            trainer._after_load(keys)
