"""Hooks on a user's model that do not follow it into a copy."""

import weakref
from collections.abc import Callable
from typing import Any

from thinwire.torch import _compat

NO_OP = ().__init__  # type: ignore[misc]
"""Takes any arguments and returns None. As a built-in, it unpickles without Thinwire."""


class Hook:
    """Calls ``method``, with ``arguments`` before the hook's own, outside ``torch.compile``.

    In a copy of the model, or one that was saved whole, it is ``NO_OP``. With ``weak``, it does not
    keep the method's object alive, and does nothing once that has gone.
    """

    def __init__(self, method: Callable[..., Any], *arguments: object, weak: bool = False) -> None:
        self._get_method = weakref.WeakMethod(method) if weak else lambda: method
        self._arguments = arguments

    @_compat.disable_dynamo
    def __call__(self, *arguments: object) -> Any:
        return (self._get_method() or NO_OP)(*self._arguments, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ((), "__init__")
