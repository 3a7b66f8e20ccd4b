"""Whether averaging gradients can hide a link, which decides for or against local steps."""

from collections.abc import Sequence
from typing import NamedTuple

from thinwire._collective.group import Group
from thinwire._core import Codec, CostModel, Load

BACKWARD_SHARE = 0.55
"""The part of a step that can hide the exchange, until it has been measured."""
_NEGLIGIBLE_SECONDS = 0.005
"""A busy machine alone can cause a shorter wait."""


class LinkWait(NamedTuple):
    """How long a step would wait for the link alone, under the strongest codecs that it may use.

    The gaps between the three verdicts keep a run from switching back and forth.
    """

    seconds: float
    compute_seconds: float

    def _exceeds(self, share: float) -> bool:
        return self.seconds > max(share * self.compute_seconds, _NEGLIGIBLE_SECONDS)

    @property
    def is_hidden(self) -> bool:
        return not self._exceeds(0.08)

    @property
    def is_long(self) -> bool:
        return self._exceeds(0.25)

    @property
    def is_certainly_long(self) -> bool:
        """Long even if the step's time is only a first estimate."""
        return self._exceeds(0.6)


def strongest_codec(link: CostModel, requested: Codec) -> Codec:
    if (allowed := requested.error_budget) is None:
        return requested
    return [codec for codec in link.candidates() if link.error(codec) <= allowed][-1]


def link_wait(group: Group, link: CostModel, loads: Sequence[Load], compute: float) -> LinkWait:
    """Leaves out the time for coding, which local steps would not save."""
    bare = CostModel(group.size, group.host_count)
    bare.bytes_per_second, bare.latency = link.bytes_per_second, link.latency
    return LinkWait(bare.seconds(loads), compute)


def forecast_link_wait(
    group: Group,
    link: CostModel,
    gradients: Sequence[tuple[int, str, Codec]],
    compute: float,
    overlap_share: float,
) -> LinkWait:
    """For gradients that have not been timed, each given by its count, dtype and codec."""
    loads, total = [], max(sum(count for count, _, _ in gradients), 1)
    later = total
    for count, dtype, requested in reversed(gradients):
        later -= count
        lead = overlap_share * compute * later / total
        loads.append(Load(count, dtype, strongest_codec(link, requested), lead))
    return link_wait(group, link, loads, compute)
