"""One step's round trip to a store's servers."""

from collections.abc import Iterable

import torch

from thinwire._codec.policies import Policy
from thinwire._collective.group import Work
from thinwire._core import CODEC_HEADROOM, Codec
from thinwire._store.arguments import as_key
from thinwire._store.store import ParameterStore
from thinwire.torch._compat import sparse_values
from thinwire.torch._reducer import is_finite, is_small
from thinwire.torch._store.parameters import Trained


def push_and_pull(
    store: ParameterStore,
    parameters: Iterable[Trained],
    codecs: tuple[Policy, Policy],
    *,
    update_on_store: bool,
    usable: bool,
) -> bool:
    """Pushes the gradients, and pulls the new parameters or else the sums of the gradients.

    Returns whether all workers' gradients were ``usable`` and finite, so that the step counts.
    """
    trained = [it for it in parameters if it.tensor.requires_grad]
    # One overflow skips every key, so that the model never has half an update.
    summands = store.size if store.mode == "sync" else 1
    finite = usable and all(_has_finite_sum(it, codecs[0], summands) for it in trained)
    pushes: list[Work] = []
    pulls: list[Work] = []
    sums: dict[torch.Tensor, torch.Tensor] = {}
    without_gradient = {}
    for position, it in enumerate(trained):
        key, tensor, gradient = it.key, it.tensor, it.tensor.grad
        there, back = ("none", "none") if is_small("", tensor) else codecs
        if not update_on_store and gradient is not None and gradient.is_sparse:
            continue  # Only a lone process has such a one here, and it is its own sum.
        if gradient is None or not finite:
            without_gradient[tensor] = store._push_nothing(key, finite, -position)
            pushes.append(store._calls.outcome([without_gradient[tensor]]))
        elif it.table is not None:
            pushes.append(it.table.push(priority=-position))
        else:
            pushes.append(store.push(key, gradient, there, priority=-position))
        if it.table is not None:
            it.table._drop_gradients()
            continue
        if not update_on_store:
            sums[tensor] = torch.empty_like(tensor) if gradient is None else gradient
        out = sums.get(tensor, tensor)
        pulls.append(store.pull(key, out, back, priority=-position, async_op=True))
    for pull in pulls:
        pull.wait()
    if pulls and update_on_store and summands > 1:
        # A later write or load must not reach a slow rank's pulls.
        store._core.fence(as_key(trained[0].key))
    applied = [push.wait() for push in pushes]
    # The servers add in fp32, so an fp16 sum overflows only when it is pulled.
    narrow = (total for total in sums.values() if total.dtype == torch.float16)
    finite = finite and all(applied) and all(map(is_finite, narrow))
    for tensor, total in sums.items():
        if tensor not in without_gradient or not without_gradient[tensor].no_gradient:
            tensor.grad = total if finite else total.fill_(torch.nan)
    return finite


def _has_finite_sum(it: Trained, codec: Policy, summands: int) -> bool:
    """Whether the servers could add so many gradients of this size. False for NaN."""
    gradient = it.tensor.grad
    values = sparse_values(gradient) if gradient is not None and gradient.is_sparse else gradient
    if values is None or values.numel() == 0:
        return True
    largest = torch.finfo(torch.float32).max / summands
    codec = it.table.codec if it.table else codec
    if not (isinstance(codec, Codec) and codec._exact):
        largest /= CODEC_HEADROOM  # The store might skip a larger one, and only that key.
    return all(abs(float(extreme)) <= largest for extreme in torch.aminmax(values))
