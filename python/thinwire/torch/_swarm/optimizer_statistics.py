"""The tensors in an optimizer's state, such as Adam's moments, by name."""

from collections.abc import Sequence

import torch

from thinwire.torch._swarm.named_tensors import NamedTensors, optimizer_parameters
from thinwire.torch._tensors import restoring_gradients


def get_statistics(optimizer: torch.optim.Optimizer, names: Sequence[str]) -> NamedTensors:
    """The state entries ``names`` of every trained parameter. Missing state is created first."""
    parameters = {name: p for name, p in optimizer_parameters(optimizer).items() if p.requires_grad}
    if names and not all(optimizer.state.get(p) for p in parameters.values()):
        _create_statistics(optimizer, list(parameters.values()))
    statistics: NamedTensors = {}
    for statistic in names:
        for name, parameter in parameters.items():
            state = optimizer.state[parameter]
            if not isinstance(value := state.get(statistic), torch.Tensor):
                raise ValueError(f"the optimizer keeps {sorted(state)}, and no {statistic!r}")
            statistics[f"{name}.{statistic}"] = value
    return statistics


@torch.no_grad()
def _create_statistics(
    optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]
) -> None:
    """Creates the optimizer's state, which PyTorch does only in a step.

    This takes a step on zero gradients, and then undoes its effects on the parameters and the step
    counters.
    """
    saved_values = {p: p.clone() for p in parameters if not optimizer.state.get(p)}
    decays = [
        (group, group["weight_decay"])
        for group in optimizer.param_groups
        if "weight_decay" in group
    ]
    try:
        for group, _ in decays:
            group["weight_decay"] = 0
        with restoring_gradients(parameters):
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter) if parameter in saved_values else None
            optimizer.step()
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
    for parameter, value in saved_values.items():
        parameter.copy_(value)
        state = optimizer.state[parameter]
        for counter, start in (("step", 0), ("mu_product", 1)):
            if counter in state:
                state[counter] = state[counter] * 0 + start
