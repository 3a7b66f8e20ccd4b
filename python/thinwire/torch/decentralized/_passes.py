"""Hooks that notify an optimizer of the forward and backward passes through its models."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from thinwire import trace
from thinwire.torch import _compat
from thinwire.torch._hooks import Hook
from thinwire.torch._reducer import Parameter


class PassListener(Protocol):
    """The callbacks that ``PassHooks`` makes, in their order within a training pass."""

    def _before_forward(self) -> None: ...
    def _on_forward(self, model: int) -> None: ...
    def _on_backward(self) -> None:
        """Called once per backward pass, before the first ``_on_gradient``."""

    def _on_gradient(self, parameter: Parameter) -> None: ...
    def _on_backward_end(self) -> None: ...


class PassHooks:
    """Registers the hooks on the models and parameters, and calls the listener from them.

    The hooks refer to the listener weakly, and are removed when the listener is garbage-collected.
    """

    def __init__(
        self, listener: PassListener, models: Sequence[torch.nn.Module], parameters: list[Parameter]
    ) -> None:
        self._listener = weakref.proxy(listener)
        self._models = [module for model in models for module in _modules_with_forward(model)]
        self._parameters = parameters
        self._end_is_queued = self._has_gradients = False
        # The open spans, by kind and parameter name.
        self._spans: dict[tuple[str, str], trace.span] = {}
        self._span_hooks: list[RemovableHandle] = []
        self._hooks = [
            model.register_forward_pre_hook(Hook(self._before_forward), prepend=True)
            for model in self._models
        ]
        self._hooks += [
            model.register_forward_hook(Hook(self._on_forward, number))
            for number, model in enumerate(self._models)
        ] + [
            parameter.tensor.register_post_accumulate_grad_hook(Hook(self._on_gradient, parameter))
            for parameter in parameters
            if parameter.tensor.requires_grad
        ]
        weakref.finalize(listener, self.remove)

    def remove(self) -> None:
        self.traced = False
        for hook in self._hooks:
            hook.remove()

    def reset(self) -> None:
        """Forgets the current backward pass, which an exception may have cut short."""
        self._end_is_queued = self._has_gradients = False

    @property
    def traced(self) -> bool:
        """Whether the timeline gets a forward span and a gradient span for each parameter."""
        return bool(self._span_hooks)

    @traced.setter
    def traced(self, on: bool) -> None:
        while self._span_hooks:
            self._span_hooks.pop().remove()
        self._spans.clear()
        names_by_id = {id(parameter.tensor): parameter.name for parameter in self._parameters}
        for module in (module for model in self._models * on for module in model.modules()):
            if names := [
                names_by_id[id(p)] for p in module.parameters(recurse=False) if id(p) in names_by_id
            ]:
                self._span_hooks += [
                    module.register_forward_pre_hook(Hook(self._open_spans, "forward", names)),
                    module.register_forward_hook(Hook(self._close_spans, "forward", names)),
                ]

    def _open_spans(self, kind: str, names: list[str], *_: object) -> None:
        self._spans |= {(kind, name): trace.span(kind, lane=name) for name in names}

    def _close_spans(self, kind: str, names: list[str], *_: object) -> None:
        for name in names:
            if span := self._spans.pop((kind, name), None):
                span.close()

    def _before_forward(self, model: torch.nn.Module, inputs: Any) -> None:
        if model.training and _is_recording_new_pass():
            self._listener._before_forward()

    def _on_forward(self, number: int, model: torch.nn.Module, inputs: Any, output: Any) -> None:
        if not _is_recording_new_pass():
            return
        self.reset()
        # Queued from an output's hook, the callback runs at the end of the whole backward pass, and
        # not at the end of an activation checkpoint's nested pass.
        for tensor in _compat.tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(Hook(self._queue_end_callback))
        if model.training:
            self._listener._on_forward(number)

    def _queue_end_callback(self, *_: object) -> None:
        if not self._end_is_queued:
            self._end_is_queued = True
            _compat.queue_callback(self._on_backward_end)
            if self.traced:
                self._open_spans("gradient", [parameter.name for parameter in self._parameters])

    def _on_gradient(self, parameter: Parameter, _: torch.Tensor) -> None:
        if not any(model.training for model in self._models):
            return
        self._queue_end_callback()
        self._close_spans("gradient", [parameter.name])
        if not self._has_gradients:
            self._has_gradients = True
            self._listener._on_backward()
        self._listener._on_gradient(parameter)

    def _on_backward_end(self) -> None:
        had_gradients = self._has_gradients
        self.reset()
        self._spans.clear()
        if had_gradients:
            self._listener._on_backward_end()


def _is_recording_new_pass() -> bool:
    """False if gradients are disabled, and while an activation checkpoint is recomputed."""
    return torch.is_grad_enabled() and not _compat.in_backward()


def _modules_with_forward(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields ``model``, or the modules inside a container that has no ``forward``."""
    if not isinstance(model, torch.nn.ModuleList | torch.nn.ModuleDict):
        yield model
        return
    for child in model.children():
        yield from _modules_with_forward(child)
