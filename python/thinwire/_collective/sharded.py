"""A weight of which each rank keeps a slice, as in ZeRO-3 and ZeRO++."""

from thinwire import _core
from thinwire._base.arguments import Tensor, is_torch
from thinwire._codec.policies import Key, Policy, as_policy
from thinwire._collective.group import Group
from thinwire._collective.op_arguments import count_of, new_like, shape_of


class ShardedWeight:
    """A weight that is sharded in full precision, and gathered through a codec.

    Args:
        x: The whole weight. This rank keeps a copy of its own slice.
        group: The ranks that share the weight.
        codec: The codec or policy for gathering.
        secondary: A subgroup, usually ``group.split(group.host_rank)``. Its ranks keep a sharded
            copy of the gathered weight, so that later gathers stay within the subgroup.
        key: Names the tensor's codec state. Error feedback and ``lowrank`` need a key.

    Attributes:
        shape: The shape of the whole weight.
        shard: This rank's 1-D slice, which the optimizer updates. It covers the same values that
            ``Group.reduce_scatter`` leaves on this rank.

    Raises:
        ValueError: The codec is invalid.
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
        self._count = count_of(x)
        self._group, self._secondary = group, secondary
        self._codec, self._key = as_policy(codec), key
        self._secondary_shard: Tensor = None

    def gather(self) -> Tensor:
        """Gather the whole weight. A collective.

        Returns:
            A new tensor, with the same bits on every rank.

        Raises:
            Error: The collective failed, as in ``Group.all_gather``.
        """
        if self._secondary is not None and self._secondary_shard is not None:
            return self._gather(self._secondary, self._secondary_shard, "none")
        whole = self._gather(self._group, self.shard, self._codec)
        if self._secondary is not None:
            self._secondary_shard = _own_slice(whole, self._secondary)
        return whole

    def invalidate(self) -> None:
        """Drop the secondary copy. Every rank must call this after ``shard`` has changed."""
        self._secondary_shard = None

    def _gather(self, group: Group, shard: Tensor, codec: Policy) -> Tensor:
        sizes = [_core.scattered_range(self._count, r, group.size)[1] for r in range(group.size)]
        out = new_like(shard, self.shape)
        return group.all_gather(shard, codec, self._key, out=out, sizes=sizes, role="parameter")


def _own_slice(x: Tensor, group: Group) -> Tensor:
    first, count = _core.scattered_range(count_of(x), group.rank, group.size)
    shard = x.reshape(-1)[first : first + count]
    return shard.detach().clone() if is_torch(x) else shard.copy()
