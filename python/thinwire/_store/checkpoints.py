"""When a store saves by itself, and the trainers whose models follow its saves and loads."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol

from thinwire._store.arguments import StoreKey


class SaveSchedule:
    """Saves at the start of every so many steps, when all keys are at the end of the last."""

    def __init__(self) -> None:
        self.periodic: tuple[Callable[[], None], int] | None = None
        """The function that saves, and the number of steps between its calls."""
        self._most_pushes = 0

    def begin_step(self, steps_before: int) -> None:
        if self.periodic and steps_before > 0 and steps_before % self.periodic[1] == 0:
            self.periodic[0]()

    def begin_push(self, pushes_before: int) -> None:
        """Without a trainer, a step begins with a push of the key that has had the most."""
        if pushes_before == self._most_pushes:
            self._most_pushes += 1
            self.begin_step(pushes_before)


class Trainer(Protocol):
    def _write_changes(self) -> None: ...
    def _before_save(self) -> None: ...
    def _after_load(self, keys: Collection[StoreKey]) -> None: ...


class Trainers:
    """A store's trainers, and what they keep under its keys."""

    def __init__(self) -> None:
        self.active: dict[Trainer, set[StoreKey]] = {}
        self.owners: dict[StoreKey, object] = {}
        """The tensor or module under each key, until a checkpoint replaces the key's value."""
        self.gradient_keys: set[StoreKey] = set()
        """The keys that hold a sum of gradients, and not a parameter."""

    def add(self, trainer: Trainer, keys: Iterable[StoreKey]) -> None:
        """The trainer replaces the earlier trainers of those keys."""
        own = set(keys)
        self.active = {it: its for it, its in self.active.items() if own.isdisjoint(its)}
        self.active[trainer] = own

    def claim(self, owners: Mapping[StoreKey, object]) -> None:
        """Refuses keys that another model is using, whose values would replace this one's."""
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
