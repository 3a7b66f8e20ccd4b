"""Groups parameters into buckets, so that small parameters share one operation."""

import itertools
from collections.abc import Iterator, Sequence

from thinwire.torch._reducer import Parameter
from thinwire.torch._tensors import in_buckets

_BUCKET_VALUES = 1 << 20
"""The number of values at which a bucket is full."""


def make_buckets(parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    """Yields the buckets in reverse order, roughly as the backward pass computes the gradients."""
    for _, on_device in itertools.groupby(reversed(parameters), lambda p: p.tensor.device):
        yield from in_buckets(on_device, lambda p: p.tensor.numel(), _BUCKET_VALUES)


class BucketQueue:
    """Releases a backward pass's buckets as they become ready, in the same order on all ranks."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._waiting = list(make_buckets(parameters))
        self._ready: set[Parameter] = set()

    def mark_ready(self, parameter: Parameter) -> Iterator[list[Parameter]]:
        """Records that ``parameter`` has its gradient, and yields the buckets now ready to send."""
        if parameter in self._ready and not any(parameter in bucket for bucket in self._waiting):
            raise RuntimeError(
                f"{parameter.name!r} got a second gradient after its first was sent: checkpoint "
                "with use_reentrant=False"
            )
        self._ready.add(parameter)
        while self._waiting and self._ready.issuperset(self._waiting[0]):
            yield self._waiting.pop(0)

    def flush(self) -> Iterator[list[Parameter]]:
        """Yields the remaining buckets, whether or not they are ready."""
        while self._waiting:
            yield self._waiting.pop(0)
