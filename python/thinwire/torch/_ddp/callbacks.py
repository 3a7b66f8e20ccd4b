"""Puts work off until the running backward pass ends."""

import weakref
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from thinwire.torch import _compat


class _Actions:
    def __init__(self) -> None:
        self.due: list[tuple[int, Callable[[], Any]]] = []

    def __call__(self) -> None:
        due, self.due = self.due, []
        for _, action in sorted(due, key=itemgetter(0)):
            action()


_by_pass: "weakref.WeakValueDictionary[int, _Actions]" = weakref.WeakValueDictionary()
"""Only autograd keeps them, so those of a pass that fails are dropped."""


def after_backward(action: Callable[[], Any], order: int) -> None:
    """Runs ``action`` before any callback that is queued later, or at once outside backward.

    The actions of one pass run by ``order``. They wait for other ranks, whose backward passes may
    have reached the same models in another order.
    """
    if not _compat.in_backward() or _compat.in_compiled_autograd():  # That has no callbacks.
        action()
        return
    actions = _by_pass.setdefault(_compat.backward_id(), _Actions())
    actions.due.append((order, action))
    _compat.queue_callback(actions)
