"""Measures a group's links and the codecs' speed, for the cost model."""

import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire import _core
from thinwire._base.arguments import Tensor, export
from thinwire._codec.encode import decode, encode, encoded_size
from thinwire._collective.group import Group
from thinwire._core import Codec, CostModel, Load

_EXACT = Codec("none")
_SMALLEST_PROBE = 1 << 14
_LARGEST_PROBE = 1 << 21
_LONG_ENOUGH = 0.025
"""Seconds. A shorter probe would show the scheduler, or the burst that a shaped link allows."""
_CODED_VALUES = 1 << 20
"""More than a core's own cache holds."""


class _Probe(NamedTuple):
    """The seconds of an all-reduce."""

    shortest: float
    median: float
    work: float
    """On the threads that carry it out."""


class LinkProbe:
    """Every method is a collective, and gives all ranks the same figures: the slowest rank's.

    ``place`` moves an array to where the real tensors are.
    """

    def __init__(self, group: Group, place: Callable[[NDArray[Any]], Tensor] = np.asarray) -> None:
        self._group = group._core
        self._hosts = group.host_count
        self._place = place
        # When it measures depends on the clock, which must not move anyone's random numbers.
        self._streams = _core.Streams(0, group.rank, group.size)
        self._coding: dict[str, float] = {}

    def start_largest(self, own: Sequence[float]) -> Callable[[], list[float]]:
        """Returns the function that waits for each figure's maximum over the ranks."""
        figures = np.array(own, np.float64)
        future = self._start(figures, _core.ReduceOp.max)

        def finish() -> list[float]:
            self._group.wait(future)
            return list(map(float, figures))

        return finish

    def largest(self, own: Sequence[float]) -> list[float]:
        return self.start_largest(own)()

    def measure(self, *, scatters: bool = False, most_values: int = _LARGEST_PROBE) -> CostModel:
        """Probes the link with exact all-reduces, which double until one takes long enough."""
        model = CostModel(self._group.size, self._hosts, scatters)
        model.coding = self._coding = self._coding or self._time_codecs()
        self.largest([0])  # The ranks may have arrived far apart.
        model.latency = min(self._probe(1).shortest for _ in range(2))

        enough = model.latency + max(_LONG_ENOUGH, 2 * model.latency)
        count, (_, seconds, work) = self._long_probe(enough, min(most_values, _LARGEST_PROBE))
        sent = CostModel(self._group.size, self._hosts).bytes_sent(Load(count, "float32", _EXACT))
        model.bytes_per_second = sent / max(seconds - model.latency, seconds / 4)
        model.work_per_byte = max(min(work, seconds) - self._coding["none"] * count, 0) / sent
        return model

    def _start(self, x: Tensor, op: _core.ReduceOp) -> _core.Future:
        return self._group.all_reduce(
            [(export(x), _EXACT, "auto", None)], op, streams=self._streams
        )

    def _long_probe(self, enough: float, most_values: int) -> tuple[int, _Probe]:
        """The first size that takes ``enough`` seconds, and its probe.

        A stall slows one exchange, and the burst that builds up meanwhile speeds up the next.
        So a size must be slow three more times, and the median counts.
        """
        count = _SMALLEST_PROBE
        while count < most_values:
            if self._probe(count).shortest >= enough:
                probe = self._probe(count, repeats=3)
                if probe.shortest >= enough / 2:
                    return count, probe
            count *= 2
        return count, self._probe(count, repeats=3)

    def _probe(self, count: int, repeats: int = 1) -> _Probe:
        """The repeats leave no pause in which a burst could build up."""
        x = self._place(np.ones(count, np.float32))
        spans, working = [], time.process_time()
        for _ in range(repeats):
            started = time.perf_counter()
            self._group.wait(self._start(x, _core.ReduceOp.sum))
            spans.append(time.perf_counter() - started)
        work = (time.process_time() - working) / repeats
        return _Probe(*self.largest([min(spans), statistics.median(spans), work]))

    def _time_codecs(self) -> dict[str, float]:
        x = self._place(np.random.default_rng(0).standard_normal(_CODED_VALUES, np.float32))
        out = self._place(np.ones(_CODED_VALUES, np.float32))
        room = self._place(np.ones(encoded_size(x, _EXACT), np.uint8))
        own = {}
        for codec in CostModel.candidates():
            encoding = _fastest(partial(encode, x, codec, room))
            decoding = _fastest(partial(decode, encode(x, codec, room), out))
            own[codec.name] = (encoding + 2 * decoding) / _CODED_VALUES
        return dict(zip(own, self.largest(list(own.values())), strict=True))


def _fastest(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=3))
