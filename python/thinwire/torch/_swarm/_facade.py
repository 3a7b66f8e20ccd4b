"""The ``torch.optim.Optimizer`` interface of an optimizer that wraps another."""

import abc
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from thinwire import _state

FIXED_PARAMETERS = "parameters cannot be added to, frozen or thawed in a shared optimizer"

# These entries of a checkpoint gain keys during training, and torch.distributed.checkpoint loads
# only the keys that a new optimizer has. It takes a tuple whole, so each is saved inside one.
_GROWING = ("optimizer", "outer", "peers")


def _of_inner(name: str) -> Any:
    """A property, since ``load_state_dict`` gives the inner optimizer new objects."""
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
    )


class Facade(torch.optim.Optimizer, abc.ABC):
    defaults = _of_inner("defaults")
    param_groups = _of_inner("param_groups")
    state = _of_inner("state")

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        super().__setstate__({})  # Sets up the hooks. __init__ would empty the inner's state.
        # Lightning calls our methods on a proxy that forwards reads and keeps writes to itself.
        self._original: Any = weakref.proxy(self)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        """Raises ``ValueError``, since every peer must have the same parameters throughout."""
        raise ValueError(f"{FIXED_PARAMETERS}: add them to the inner one, and wrap it again")

    def state_dict(self) -> dict[str, Any]:
        """This peer's state. It first finishes a running round, so save the model after this.

        Returns:
            Tensors and plain values, which load with ``weights_only=True``.
        """
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state: dict[str, Any] = _state.head(_state.kind_of(self)) | self._original._save()
        state |= {name: (state[name],) for name in _GROWING if name in state}
        for change in self._optimizer_state_dict_post_hooks.values():
            state = change(self, state) or state
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Resume from a checkpoint. Load the model's weights too, before or after this.

        In a swarm, a checkpoint that the run has left behind is replaced by a download.

        Args:
            state: What ``state_dict`` returned on this peer or rank.
            residuals: With ``False`` the codec's residuals start from zero, so that any rank's
                state will do.

        Raises:
            DecodeError: The state is not that of this kind of optimizer.
            MismatchError: The state is for another model.
            ValueError: The state is for another rank, shard or number of fragments.
        """
        for change in self._optimizer_load_state_dict_pre_hooks.values():
            state = change(self, dict(state)) or state
        _state.check_head(state, _state.kind_of(self))
        opened = {name: state[name][0] for name in _GROWING if isinstance(state.get(name), tuple)}
        self._original._load({**state, **opened}, residuals)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} has connections: save or copy its state_dict()")

    @abc.abstractmethod
    def _save(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _load(self, state: Mapping[str, Any], residuals: bool) -> None: ...
