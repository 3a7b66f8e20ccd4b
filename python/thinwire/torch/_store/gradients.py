"""Pushes one step's gradients to a store's servers, and pulls the results."""

import sys
from collections.abc import Iterable

import torch

from thinwire._codec.policies import Policy
from thinwire._collective.group import Work
from thinwire._core import CODEC_HEADROOM, Codec
from thinwire._store.arguments import as_key
from thinwire._store.store import ParameterStore
from thinwire.torch._compat import sparse_values
from thinwire.torch._reducer import is_small
from thinwire.torch._store.parameters import TrainedParameter
from thinwire.torch._tensors import is_finite


def push_and_pull(
    store: ParameterStore,
    parameters: Iterable[TrainedParameter],
    codecs: tuple[Policy, Policy],
    *,
    update_on_store: bool,
    locally_finite: bool,
) -> bool:
    """Pushes the gradients, and pulls the new parameters or else the sums of the gradients.

    ``codecs`` are for pushes and for pulls. ``locally_finite`` is false if this worker already
    knows that its gradients overflowed. Returns whether all workers' gradients were finite, so that
    the step counts.
    """
    trained = [parameter for parameter in parameters if parameter.tensor.requires_grad]
    # One overflow skips every key, so that the model never has half an update.
    summands = store.size if store.mode == "sync" else 1
    finite = locally_finite and all(
        _has_finite_sum(parameter, codecs[0], summands) for parameter in trained
    )
    pushes: list[Work] = []
    pulls: list[Work] = []
    sums: dict[torch.Tensor, torch.Tensor] = {}
    without_gradient = {}
    for position, parameter in enumerate(trained):
        key, tensor, gradient = parameter.key, parameter.tensor, parameter.tensor.grad
        push_codec, pull_codec = ("none", "none") if is_small("", tensor) else codecs
        if not update_on_store and gradient is not None and gradient.is_sparse:
            continue  # This happens only with one worker, whose gradient is already the sum.
        if gradient is None or not finite:
            without_gradient[tensor] = store._push_nothing(key, finite, -position)
            pushes.append(store._calls.work_for_pushes([without_gradient[tensor]]))
        elif parameter.table is not None:
            pushes.append(parameter.table.push(priority=-position))
        else:
            # No push may wait, or the more urgent ones that follow could not overtake it.
            pushes.append(store._push_all(key, gradient, push_codec, -position, None, sys.maxsize))
        if parameter.table is not None:
            parameter.table._clear_gradients()
            continue
        if not update_on_store:
            sums[tensor] = torch.empty_like(tensor) if gradient is None else gradient
        out = sums.get(tensor, tensor)
        pulls.append(store.pull(key, out, pull_codec, priority=-position, async_op=True))
    for pull in pulls:
        pull.wait()
    if pulls and update_on_store and summands > 1:
        # No later write or load may change what a slow rank has yet to pull.
        store._core.fence(as_key(trained[0].key))
    applied = [push.wait() for push in pushes]
    # The servers add in fp32, so an fp16 sum overflows only when it is pulled.
    fp16_sums = (total for total in sums.values() if total.dtype == torch.float16)
    finite = finite and all(applied) and all(map(is_finite, fp16_sums))
    for tensor, total in sums.items():
        if tensor not in without_gradient or not without_gradient[tensor].no_gradient:
            tensor.grad = total if finite else total.fill_(torch.nan)
    return finite


def _has_finite_sum(parameter: TrainedParameter, codec: Policy, summands: int) -> bool:
    """Whether the servers could add ``summands`` gradients of this magnitude. False for NaN."""
    gradient = parameter.tensor.grad
    values = sparse_values(gradient) if gradient is not None and gradient.is_sparse else gradient
    if values is None or values.numel() == 0:
        return True
    largest = torch.finfo(torch.float32).max / summands
    if table := parameter.table:
        codec = table.store.codec if table.codec is None else table.codec
    if not (isinstance(codec, Codec) and codec._exact):
        largest /= CODEC_HEADROOM  # The store might skip a larger gradient, for that key only.
    return all(abs(float(extreme)) <= largest for extreme in torch.aminmax(values))
