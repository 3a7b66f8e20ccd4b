"""Divides a model's slices among the rounds of an interval, so that all take as long to send."""

from collections.abc import Sequence
from typing import NamedTuple

from thinwire._core import Codec
from thinwire.torch._local import updates
from thinwire.torch._local.plan import Plan, Traffic
from thinwire.torch._local.slices import Slice
from thinwire.torch._swarm.round_tensors import RoundTensors

_EXACT = Codec("none")


class _Member(NamedTuple):
    part: Slice
    codec: Codec
    first_dim: int
    """The dimension along which a low-rank factor is sent in the intervals with an even number."""


class Fragments:
    """The fragments of the latest plan, which are the same on all ranks."""

    def __init__(self, slices: Sequence[Slice], traffic: Traffic) -> None:
        self._slices, self._traffic = slices, traffic
        self._plan: Plan | None = None
        self._members: list[list[_Member]] = []

    def assign(self, plan: Plan) -> None:
        """Puts each slice, from the largest down, where it adds least to the longest round.

        A low-rank slice alternates between two factors, so the rounds repeat after two intervals.
        """
        if plan == self._plan:
            return
        self._plan, self._members = plan, [[] for _ in range(plan.fragments)]
        loads = [[0.0, 0.0] for _ in self._members]
        codecs = {part: plan.codecs[part.parameter_name] for part in self._slices}
        costs = {
            part: [self._traffic.of_slice(part.matrix, codec, dim) for dim in (0, 1)]
            for part, codec in codecs.items()
        }
        for part in sorted(self._slices, key=lambda part: -max(costs[part])):
            cost = costs[part]
            _, number, dim = min(
                (max(even + cost[dim], odd + cost[1 - dim]), number, dim)
                for number, (even, odd) in enumerate(loads)
                for dim in (0, 1)
            )
            loads[number] = [loads[number][0] + cost[dim], loads[number][1] + cost[1 - dim]]
            self._members[number].append(_Member(part, codecs[part], dim))

    def slices_of(self, turn: int) -> list[Slice]:
        """The slices of the fragment that follows ``turn`` earlier ones."""
        return [member.part for member in self._members[turn % len(self._members)]]

    def add_updates(self, tensors: updates.UpdateRound, turn: int) -> None:
        """Adds the fragment that follows ``turn`` earlier ones."""
        interval, number = divmod(turn, len(self._members))
        vectors: dict[tuple[object, ...], list[_Member]] = {}
        for member in self._members[number]:
            part, codec, first_dim = member
            if fraction := updates.sparse_fraction(codec):
                tensors.updates.append(updates.SparseUpdate(tensors, part, fraction, 1))
                continue
            if rank := updates.rank_of(codec):
                codec = updates.factor_codec(codec)
            if rank and rank < min(part.matrix):
                dim = (first_dim + interval) % 2
                tensors.updates.append(updates.LowRankUpdate(tensors, part, rank, dim, codec, turn))
            elif part.matrix[0] > 1 or codec.remembers:
                tensors.updates.append(updates.DenseUpdate(tensors, part.name, [part], codec))
            else:  # Vectors share a message, whose header is as long as many of them.
                kind = codec.name, part.values().device, part.shared.dtype
                vectors.setdefault(kind, []).append(member._replace(codec=codec))
        for i, members in enumerate(vectors.values()):
            parts, codec = [member.part for member in members], members[0].codec
            tensors.updates.append(updates.DenseUpdate(tensors, f"vectors {i}", parts, codec))

    def bytes_of(self, tensors: RoundTensors) -> float:
        """What a finished round has sent, counted as ``Traffic`` counts it for a plan."""
        traffic = self._traffic
        means = (
            traffic.of_slice((2, x.numel() // 2), tensors.codecs.get(name, _EXACT))
            for name, x in tensors.values.items()
        )
        gathered = sum(x.nbytes for x in tensors.gathered.values())
        return traffic.per_round + sum(means) + gathered * (traffic.ranks - 1) / traffic.ranks
