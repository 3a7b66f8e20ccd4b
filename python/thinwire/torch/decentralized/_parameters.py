"""Finds the parameters that an optimizer trains, and reads their gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch.optim import Optimizer

from thinwire._codec.policies import Policy
from thinwire.torch._reducer import Parameter, wrap_parameters

Models: TypeAlias = torch.nn.Module | Sequence[torch.nn.Module]
Tensors: TypeAlias = Mapping[Parameter, torch.Tensor]
Exact: TypeAlias = Callable[[str, torch.Tensor], bool] | None


def upcast_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The tensor's dtype, promoted to at least fp32."""
    return torch.promote_types(tensor.dtype, torch.float32)


def dense_gradient(parameter: Parameter) -> torch.Tensor:
    """The parameter's gradient as a dense tensor, or zeros if there is none."""
    gradient = parameter.tensor.grad
    return torch.zeros_like(parameter.tensor) if gradient is None else gradient.to_dense()


def optimized_parameters(
    optimizer: Optimizer, models: Iterable[torch.nn.Module], codec: Policy, exact: Exact
) -> list[Parameter]:
    """The optimizer's floating-point parameters, with their codecs and names in ``models``."""
    optimized = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    by_name: dict[str, Parameter] = {}
    for model in models:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"expected a model or a list of them, not {type(model).__name__}")
        for parameter in wrap_parameters(model, (codec, "none", codec), exact):
            if by_name.setdefault(parameter.name, parameter).tensor is not parameter.tensor:
                raise ValueError(
                    f"two models have a parameter {parameter.name!r}: pass them in a ModuleDict"
                )
    found = {id(p.tensor): p for p in reversed(by_name.values()) if id(p.tensor) in optimized}
    if len(found) != len(optimized):
        raise ValueError("the optimizer has a parameter that belongs to none of the models")
    return [
        parameter for parameter in reversed(found.values()) if parameter.tensor.is_floating_point()
    ]
