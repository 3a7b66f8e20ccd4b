"""Mixes the running statistics of normalisation layers along with the weights."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn

from thinwire.torch._reducer import unnamed_parameter

NAME = "#statistics"


class RunningStatistics:
    """All running means and variances in one flat tensor, which is mixed like a parameter.

    The tensor is sent exactly. Other buffers stay local, since their mean may make no sense.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        self._layers = layers
        self._flat = self._concatenated()
        self.parameter = replace(unnamed_parameter(self._flat), name=NAME)

    @classmethod
    def of(cls, models: Iterable[nn.Module]) -> "RunningStatistics | None":
        """The statistics of ``models``, or ``None`` if no layer tracks any."""
        layers = [
            module
            for module in nn.ModuleList(models).modules()
            if getattr(module, "track_running_stats", False)
            and getattr(module, "running_mean", None) is not None
        ]
        return cls(layers) if layers else None

    def read(self) -> None:
        """Copies the layers' statistics into the flat tensor."""
        self._flat.copy_(self._concatenated())

    def write(self) -> None:
        """Moves the layers' statistics halfway to the mixed flat tensor.

        Going all the way would lose the last step's batches, which the flat tensor lacks.
        """
        tensors = self._tensors()
        parts = self._flat.split([x.numel() for _, x in tensors])
        for (layer, x), mixed in zip(tensors, parts, strict=True):
            if layer.training:
                x.data.lerp_(mixed.to(x), 0.5)

    def _concatenated(self) -> torch.Tensor:
        tensors = [x for _, x in self._tensors()]
        return torch.cat([x.to(tensors[0].device, torch.float32) for x in tensors])

    def _tensors(self) -> list[tuple[nn.Module, torch.Tensor]]:
        names = ("running_mean", "running_var")
        return [(layer, layer.get_buffer(name)) for layer in self._layers for name in names]
