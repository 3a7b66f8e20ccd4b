"""The state dicts of a swarm's optimizers, with PyTorch's hooks and layout."""

import abc
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from thinwire._base import dcp, state_dicts
from thinwire.torch import _compat
from thinwire.torch._delegating import DelegatingOptimizer
from thinwire.torch._tensors import upcast_copy

FIXED_PARAMETERS_ERROR = "parameters cannot be added to, frozen or thawed in a shared optimizer"


class CheckpointableOptimizer(DelegatingOptimizer, abc.ABC):
    """Implements ``state_dict`` and ``load_state_dict`` as PyTorch's tools expect them.

    It runs the state-dict hooks, and uses the layout of ``torch.distributed.checkpoint``. A
    subclass supplies the contents.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        # Creates separate state-dict hooks, as this state differs from the inner optimizer's.
        self.__setstate__({})
        # Lightning calls these methods on a proxy that forwards attribute reads but not writes. So
        # methods that set attributes are called through this reference to the real object.
        self._unproxied: Any = weakref.proxy(self)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        """Refuse a new group, since all peers must have the same parameters throughout.

        Args:
            param_group: Not used.

        Returns:
            Never returns.

        Raises:
            ValueError: Always. Add the group to the inner optimizer, and wrap that again.
        """
        raise ValueError(f"{FIXED_PARAMETERS_ERROR}: add them to the inner one, and wrap it again")

    def state_dict(self) -> dict[str, Any]:
        """Return this peer's state, for a checkpoint.

        A round in flight is finished first, which changes the weights. So save the model after this
        call.

        Returns:
            A dict with ``state`` and ``param_groups``, which loads with ``weights_only=True``.

        Raises:
            thinwire.Error: The round in flight failed.
        """
        for hook in _compat.state_dict_hooks(self).before_save:
            hook(self)
        own = state_dicts.make_header(state_dicts.kind_of(self)) | self._unproxied._save()
        # The inner optimizer's state differs between ranks too, so it stays in this rank's entry.
        state = dcp.attach(own, own["optimizer"] | {"state": {}}, self)
        for transform in _compat.state_dict_hooks(self).after_save:
            state = transform(self, state) or state
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Resume from a checkpoint. Load the model's weights too, before or after this call.

        In a swarm, a peer whose checkpoint is behind the run downloads the run's state instead.

        Args:
            state_dict: What ``state_dict`` returned on this peer or rank, or the state of a plain
                optimizer, which goes to the inner optimizer.
            residuals: Whether to load the codec's residuals. With ``False`` they start from zero,
                so the state may come from any rank.

        Raises:
            DecodeError: The state is from another kind of optimizer.
            MismatchError: The state is for another model.
            ValueError: The state is for another rank, shard or number of fragments.
        """
        for transform in _compat.state_dict_hooks(self).before_load:
            state_dict = transform(self, dict(state_dict)) or state_dict
        own, standard = dcp.detach(state_dict)
        if own is None and dcp.is_standard(standard) and len(standard) == 2:
            self._unproxied._load_inner(state_dict)
        else:
            # Earlier releases saved the rank's own state by itself.
            state_dicts.check_header(own or standard, state_dicts.kind_of(self))
            self._unproxied._load(_with_param_groups(own, standard) if own else standard, residuals)
        for hook in _compat.state_dict_hooks(self).after_load:
            hook(self)

    def _is_dummy_step(self, closure: Callable[[], Any] | None) -> bool:
        """Whether ``get_optimizer_state_dict`` is calling ``step`` only to create the state.

        PyTorch makes that call with a learning rate of zero and zero gradients. The call must not
        count as a batch or begin a round.
        """
        if closure or self.state or any(group.get("lr") for group in self.param_groups):
            return False
        gradients = (p.grad for g in self.param_groups for p in g["params"] if p.requires_grad)
        return all(x is not None and not upcast_copy(x).any() for x in gradients)

    @abc.abstractmethod
    def _save(self) -> dict[str, Any]:
        """Returns this peer's state. The inner optimizer's is under ``"optimizer"``."""

    @abc.abstractmethod
    def _load(self, state: Mapping[str, Any], residuals: bool) -> None:
        """Loads a result of ``_save``."""

    @abc.abstractmethod
    def _load_inner(self, state: Mapping[str, Any]) -> None:
        """Loads a plain optimizer's state dict into the inner optimizer."""


def _with_param_groups(own: Mapping[str, Any], standard: Mapping[str, Any]) -> dict[str, Any]:
    """``own`` with the hyperparameters of ``standard``, which the caller may have edited."""
    pairs = zip(own["optimizer"]["param_groups"], standard["param_groups"], strict=True)
    groups = [saved | edited | {"params": saved["params"]} for saved, edited in pairs]
    return {**own, "optimizer": own["optimizer"] | {"param_groups": groups}}
