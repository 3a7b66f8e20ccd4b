"""What Accelerate and Fabric share: hooks for one model, in a framework that may outlive it."""

import weakref
from collections.abc import Callable
from typing import Any

from thinwire._base import claims
from thinwire.torch._frameworks import common
from thinwire.torch._frameworks.checkpoints import Checkpoints
from thinwire.torch._handle import Compression


class ModelHooks:
    """Takes part in a framework's checkpoints, logs and backward passes while the model is in use.

    The first such model has the key "thinwire", the second "thinwire2", and so on.
    """

    def __init__(self, framework: object, handle: Compression) -> None:
        self._handle, self._checkpoints = handle, Checkpoints(handle)
        number = claims.claim(
            framework, lambda n: [f"#model {n}"], self, lambda earlier: not earlier.is_in_use()
        )
        self._key = "thinwire" if number == 1 else f"thinwire{number}"
        handle._active.reducer.framework_hooks = self
        handle._active.tuner.measures_link_anyway = handle.group.size > 1
        handle._summarize_when_done()

    def is_in_use(self) -> bool:
        return self._handle._active.model() is not None

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Like ``wrap_method``, for a method of this object, which it does not keep alive."""
        get_wrapper, get_self = weakref.WeakMethod(wrapper), weakref.ref(self)

        def call(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            hooks, method = get_self(), get_wrapper()
            if hooks and method and hooks.is_in_use():
                return method(original, *arguments, **options)
            return original(*arguments, **options)

        common.wrap_method(owner, name, call)

    def _backward(self, backward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return common.observe_loss(self._handle, backward, *arguments, **options)

    def _with_metrics(self, values: Any) -> dict[str, Any]:
        return {**values, **common.metrics(self._handle, self._key)}
