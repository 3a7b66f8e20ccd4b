"""A weight of which each rank keeps a slice, as in ZeRO-3 and ZeRO++."""

from thinwire import _core
from thinwire._base.arguments import Tensor, is_torch
from thinwire._codec.policies import Key, Policy, checked
from thinwire._collective.group import Group
from thinwire._collective.op_arguments import count_of, new_like, shape_of


class ShardedWeight:
    """Keeps this rank's slice of ``x`` in full precision, and gathers the whole through ``codec``.

    With a ``secondary`` group, usually ``group.split(group.host_rank)``, the ranks of that group
    also keep a copy of the gathered weight between them. Later gathers then stay inside it.
    """

    def __init__(
        self,
        x: Tensor,
        group: Group,
        codec: Policy = "int8",
        *,
        secondary: Group | None = None,
        key: Key = None,
    ) -> None:
        self.shape = shape_of(x)
        self.shard = _own_slice(x, group)
        """What the optimizer updates: the same values that ``reduce_scatter`` leaves here."""
        self._count = count_of(x)
        self._group, self._secondary = group, secondary
        self._codec, self._key = checked(codec), key
        self._copy: Tensor = None

    def gather(self) -> Tensor:
        """A collective that returns the whole weight, with the same bits on every rank."""
        if self._secondary is not None and self._copy is not None:
            return self._gather(self._secondary, self._copy, "none")
        whole = self._gather(self._group, self.shard, self._codec)
        if self._secondary is not None:
            self._copy = _own_slice(whole, self._secondary)
        return whole

    def invalidate(self) -> None:
        """Drop the secondary copy. Every rank calls it once ``shard`` has changed."""
        self._copy = None

    def _gather(self, group: Group, piece: Tensor, codec: Policy) -> Tensor:
        sizes = [_core.scattered_range(self._count, r, group.size)[1] for r in range(group.size)]
        out = new_like(piece, self.shape)
        return group.all_gather(piece, codec, self._key, out=out, sizes=sizes, role="parameter")


def _own_slice(x: Tensor, group: Group) -> Tensor:
    first, count = _core.scattered_range(count_of(x), group.rank, group.size)
    piece = x.reshape(-1)[first : first + count]
    return piece.detach().clone() if is_torch(x) else piece.copy()
