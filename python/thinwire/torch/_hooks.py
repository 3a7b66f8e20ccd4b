"""Hooks on a user's model that turn into no-ops when the model is copied or pickled."""

import weakref
from collections.abc import Callable
from typing import Any

from thinwire.torch import _compat

NO_OP = ().__init__  # type: ignore[misc]
"""Accepts any arguments and returns None. Being a built-in, it unpickles without Thinwire."""


class Hook:
    """A hook that calls ``method``, and that ``torch.compile`` does not trace.

    ``arguments`` are passed before the arguments that the hook receives. In a deep copy or a pickle
    of the model, the hook becomes ``NO_OP``. With ``weak``, the hook does not keep the method's
    object alive, and does nothing once that object has been collected.
    """

    def __init__(self, method: Callable[..., Any], *arguments: object, weak: bool = False) -> None:
        self._get_method = weakref.WeakMethod(method) if weak else lambda: method
        self._arguments = arguments

    @_compat.disable_dynamo
    def __call__(self, *arguments: object) -> Any:
        return (self._get_method() or NO_OP)(*self._arguments, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ((), "__init__")
