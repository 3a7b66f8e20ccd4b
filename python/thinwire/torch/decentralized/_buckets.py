"""Groups parameters, so that small ones share an operation."""

from collections.abc import Iterator, Sequence

from thinwire.torch._reducer import Parameter

_BUCKET = 1 << 20
"""In values."""


def buckets_of(parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    """In about the order in which backward gets to them."""
    bucket: list[Parameter] = []
    size = 0
    for parameter in reversed(parameters):
        if bucket and (size >= _BUCKET or parameter.tensor.device != bucket[0].tensor.device):
            yield bucket
            bucket, size = [], 0
        bucket.append(parameter)
        size += parameter.tensor.numel()
    if bucket:
        yield bucket


class BucketQueue:
    """Hands out a backward pass's buckets as they fill, in an order that all ranks share."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._waiting = list(buckets_of(parameters))
        self._ready: set[Parameter] = set()

    def mark_ready(self, parameter: Parameter) -> Iterator[list[Parameter]]:
        if parameter in self._ready and not any(parameter in bucket for bucket in self._waiting):
            raise RuntimeError(
                f"{parameter.name!r} got a second gradient after its first was sent: checkpoint "
                "with use_reentrant=False"
            )
        self._ready.add(parameter)
        while self._waiting and self._ready.issuperset(self._waiting[0]):
            yield self._waiting.pop(0)

    def flush(self) -> Iterator[list[Parameter]]:
        while self._waiting:
            yield self._waiting.pop(0)
