"""Waiting for a store's calls, and for the pushes that nobody waits for."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from thinwire import _core
from thinwire._collective.group import Group, Work
from thinwire._store.arguments import StoreKey


class Calls:
    def __init__(self, links: Group) -> None:
        self.links = links
        self.skipped = 0
        self.pushes: defaultdict[StoreKey, deque[_core.Push]] = defaultdict(deque)
        """Those whose outcome is yet to be reported."""

    def report(self, key: StoreKey, *, wait_for_oldest: bool = False) -> None:
        """Raises the error, or warns of the skip, of each of the key's pushes that has ended."""
        pushes = self.pushes[key]
        while pushes and (wait_for_oldest or pushes[0].future.done()):
            wait_for_oldest = False
            push = pushes[0]
            try:
                self.links._core.wait(push.future)
            finally:
                if push.future.done():  # After Ctrl-C it is not.
                    pushes.popleft()
            if push.skipped:
                self.skipped += 1
                message = f"an update of key {key!r} was not finite or too large, and was skipped"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def outcome(self, pushes: Sequence[_core.Push]) -> Work:
        """A ``Work`` that ends with the pushes, and says whether all were applied."""

        def applied() -> bool:
            return not any(push.skipped for push in pushes)

        return _Works(self, [push.future for push in pushes], applied, ())

    def run(
        self,
        futures: Iterable[_core.Future],
        finish: Callable[[], Any] = lambda: None,
        async_op: bool = False,
        follows: Sequence[StoreKey] = (),
    ) -> Any:
        """The operations come after the pushes of the keys in ``follows``, and so report those."""
        started: list[_core.Future] = []
        try:
            started.extend(futures)
        except Exception:
            self.run(started)  # They have their tensors until they end.
            raise
        work = _Works(self, started, finish, follows)
        try:
            return work if async_op else work.wait()
        except BaseException as error:
            if not work.done():  # Ctrl-C, with no handle left to wait on.
                self.links._abort(error)
            raise


class _Works(Work):
    def __init__(
        self,
        calls: Calls,
        futures: list[_core.Future],
        finish: Callable[[], Any],
        follows: Sequence[StoreKey],
    ) -> None:
        self._calls, self._futures, self._finish = calls, futures, finish
        self._followed = [(key, push) for key in follows for push in calls.pushes[key]]

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def wait(self) -> Any:
        errors: list[Exception] = []
        for future in self._futures:
            try:
                self._calls.links._core.wait(future)
            except Exception as error:
                errors.append(error)
        for key, push in self._followed:
            try:
                if push in self._calls.pushes[key]:
                    self._calls.report(key, wait_for_oldest=True)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return self._finish()
