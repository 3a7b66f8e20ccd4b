"""Gets a host its positions in the run's stream of samples, which ``batches`` then uses."""

from collections import deque

from thinwire.torch._elastic.records import RoundRecord


class Grants:
    """Positions come from the rounds, or while the host is alone, from the host itself.

    Hold the peer's lock for every method but ``take``.
    """

    def __init__(self) -> None:
        self.requested = 0
        """How many positions the host has asked for, in all."""
        self.stream_end = 0
        """How far the host has gone through the stream by itself."""
        self.owns_stream = False
        """Whether it may do so. Of the members of a round, only one may afterwards."""
        self._granted = 0
        self._ranges: deque[range] = deque()

    @property
    def wanted(self) -> int:
        return max(self.requested - self._granted, 0)

    def follow_round(self, record: RoundRecord, grants: list[range], own_id: str) -> None:
        self.owns_stream = record.ids[0] == own_id
        if own_id in record.ids:
            self._add(grants[record.ids.index(own_id)])

    def grant_alone(self, run_stream_end: int) -> None:
        if self.owns_stream and self.wanted:
            start = max(self.stream_end, run_stream_end)
            self.stream_end = start + self.wanted
            self._add(range(start, self.stream_end))

    def take(self) -> list[range]:
        return [self._ranges.popleft() for _ in range(len(self._ranges))]

    def _add(self, positions: range) -> None:
        if positions:
            self._granted += len(positions)
            self._ranges.append(positions)
