"""Puts work off until the running backward pass ends."""

import weakref
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch


class _Actions:
    def __init__(self) -> None:
        self.due: list[tuple[int, Callable[[], Any]]] = []

    def __call__(self) -> None:
        due, self.due = self.due, []
        for _, action in sorted(due, key=itemgetter(0)):
            action()


_by_pass: "weakref.WeakValueDictionary[int, _Actions]" = weakref.WeakValueDictionary()
"""Only autograd keeps them, so those of a pass that fails are dropped."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(action: Callable[[], Any], order: int) -> None:
    """Runs ``action`` before any callback that is queued later, or at once outside backward.

    The actions of one pass run by ``order``. They wait for other ranks, whose backward passes may
    have reached the same models in another order.
    """
    from torch._dynamo import compiled_autograd  # DDP has imported it, which takes seconds.

    if not in_backward() or compiled_autograd.in_compiled_autograd_region:  # That has no callbacks.
        action()
        return
    actions = _by_pass.setdefault(torch._C._current_graph_task_id(), _Actions())
    actions.due.append((order, action))
    torch.autograd.Variable._execution_engine.queue_callback(actions)
