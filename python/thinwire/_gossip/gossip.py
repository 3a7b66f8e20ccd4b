"""Averaging with a few neighbours."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from thinwire import _core
from thinwire import topology as _topology
from thinwire._base import state_dicts
from thinwire._base.arguments import Tensor, as_int
from thinwire._codec.policies import Key, Policy, Role, codec_for
from thinwire._collective.group import Group
from thinwire._collective.op_arguments import keys_for, new_like, output_part, rows_of, shape_of
from thinwire._gossip.neighbors import Weights, as_ranks, as_round, as_weight
from thinwire._gossip.window import Window
from thinwire.topology import Matrix, Topology

Tensors: TypeAlias = Sequence[Tensor] | Tensor
EdgeCodecs: TypeAlias = "Mapping[tuple[int, int], Policy] | None"


class Gossip:
    """A group's ranks, each of which talks only to its neighbours.

    Making one is a collective, and so are its calls, except for ``pair_average``. But a rank waits
    for its neighbours alone. The topology defaults to ``topology.exponential``. Unless it is
    ``weighted``, only its edges count, and each rank takes the plain mean of what it has and gets.

    Under a lossy codec both ends of an edge keep a copy of the sender's tensor, named by ``key``,
    and only the difference from it is sent (CHOCO). The ranks then still come to their exact mean.
    """

    def __init__(
        self, group: Group, topology: "Topology | None" = None, *, weighted: bool = True
    ) -> None:
        if not isinstance(group, Group):
            raise TypeError(
                f"group must come from thinwire.init(), not be a {type(group).__name__}"
            )
        self.group = group
        graph, self._weighted = _build(topology, group.size), bool(weighted)
        self._core = _core.Gossip(group._core, graph, self._weighted)
        self._graph = graph if weighted else graph.unweighted()
        """The topology with the weights that averages apply."""
        self._host_graph: _core.Topology | None = None
        self._windows: dict[str, Window] = {}
        self._wait(self._core.ready())

    @property
    def topology(self) -> Matrix:
        """The matrix that was set."""
        return self._core.topology().matrix()

    @property
    def weighted(self) -> bool:
        return self._weighted

    @property
    def host_topology(self) -> Matrix | None:
        found = self._core.host_topology()
        return None if found is None else found.matrix()

    @property
    def sources(self) -> list[int]:
        """The ranks that send to this one."""
        return list(self._graph.receive_weights(self.group.rank)[1])

    @property
    def destinations(self) -> list[int]:
        """The ranks to which this one sends."""
        return list(self._graph.send_weights(self.group.rank)[1])

    def set_topology(self, topology: "Topology | None" = None, *, weighted: bool = True) -> None:
        """It may also be a function of the size. While a window lives, no entry may change."""
        graph = _build(topology, self.group.size)
        future = self._core.set_topology(graph, bool(weighted))
        self._graph, self._weighted = graph if weighted else graph.unweighted(), bool(weighted)
        self._wait(future)

    def set_host_topology(self, topology: Topology, *, weighted: bool = True) -> None:
        """That of the hosts, for ``hierarchical_average``."""
        graph = _build(topology, self.group.host_count)
        self._wait(self._core.set_host_topology(graph, bool(weighted)))
        self._host_graph = graph if weighted else graph.unweighted()

    def average(
        self,
        x: Tensors,
        *,
        self_weight: float | None = None,
        src: Mapping[int, float] | None = None,
        dst: Weights | None = None,
        check: bool = True,
        codec: Policy = "none",
        edge_codecs: EdgeCodecs = None,
        key: Key | Sequence[Key] = None,
        rate: float | None = None,
        role: Role = "unspecified",
        out: Tensors = None,
        async_op: bool = False,
    ) -> Any:
        """Replace ``x``, a tensor or a list, by a weighted sum of itself and its sources' tensors.

        The weights are the topology's, or ``self_weight`` and ``src``. With ``dst`` too the
        topology is ignored: the tensor goes to those ranks, times their weights. ``check`` then
        first makes sure, with all ranks, that each is expected wherever it sends.

        ``edge_codecs`` replaces ``codec`` from one rank to another, and is equal on all ranks.
        ``rate`` is the share of the step that a lossy codec takes: by default 1 for a fine codec,
        and less for a coarse one.
        """
        call = _Call(x, codec, key, role, out)
        weights, edges = as_round(self_weight, src, dst), call.edge_codecs(edge_codecs)
        future = self._core.average(call.parts, weights, bool(check), edges, rate)
        return self.group._conclude(future, call.finish, async_op)

    def hierarchical_average(
        self,
        x: Tensors,
        *,
        self_weight: float | None = None,
        src: Mapping[int, float] | None = None,
        dst: Weights | None = None,
        check: bool = True,
        codec: Policy = "none",
        edge_codecs: EdgeCodecs = None,
        key: Key | Sequence[Key] = None,
        rate: float | None = None,
        role: Role = "unspecified",
        out: Tensors = None,
        async_op: bool = False,
    ) -> Any:
        """``average`` between the hosts, of each host's mean. All its ranks get the result.

        The arguments count hosts in place of ranks, and are equal within a host.
        """
        call = _Call(x, codec, key, role, out)
        weights, edges = as_round(self_weight, src, dst), call.edge_codecs(edge_codecs)
        future = self._core.hierarchical_average(call.parts, weights, bool(check), edges, rate)
        return self.group._conclude(future, call.finish, async_op)

    def pair_average(
        self,
        x: Tensors,
        partner: int,
        *,
        self_weight: float | None = None,
        partner_weight: float | None = None,
        codec: Policy = "none",
        key: Key | Sequence[Key] = None,
        rate: float | None = None,
        role: Role = "unspecified",
        out: Tensors = None,
        async_op: bool = False,
    ) -> Any:
        """``average`` between two ranks that name each other. Both weights default to a half."""
        if (self_weight is None) != (partner_weight is None):
            raise ValueError("give self_weight and partner_weight together, or neither")
        own, other = (0.5 if w is None else as_weight(w) for w in (self_weight, partner_weight))
        call = _Call(x, codec, key, role, out)
        future = self._core.pair_average(call.parts, as_int(partner), own, other, rate)
        return self.group._conclude(future, call.finish, async_op)

    def all_gather(
        self,
        x: Tensor,
        *,
        src: Iterable[int] | None = None,
        dst: Iterable[int] | None = None,
        check: bool = True,
        sizes: Sequence[int] | None = None,
        codec: Policy = "none",
        key: Key = None,
        role: Role = "unspecified",
        out: Tensor = None,
        async_op: bool = False,
    ) -> Any:
        """Join the sources' tensors along the first axis, without this rank's own.

        ``src`` and ``dst`` together replace the topology, and ``src`` then gives the order. Unless
        all ranks pass ``sizes``, their sources' lengths, they first ask for those, which blocks.
        """
        sources, destinations, rows = as_ranks(src), as_ranks(dst), rows_of(x)
        chosen = codec_for(x, codec, key, role)
        if sizes is None:
            ones = [1] * len(self.sources if sources is None else sources)
            sizes = self.all_gather(
                np.array([rows]), src=sources, dst=destinations, check=check, sizes=ones
            ).tolist()
            check = False
        lengths = [as_int(size) for size in sizes]
        if min(lengths, default=0) < 0:
            raise ValueError(f"sizes are numbers from 0 up, not {lengths}")
        out = new_like(x, (sum(lengths), *shape_of(x)[1:])) if out is None else out
        part, output = output_part(x, chosen, key, role, out)
        future = self._core.all_gather(part, sources, destinations, bool(check), lengths)
        return self.group._conclude(future, output.finish, async_op)

    def infer_sources(self, dst: Iterable[int], *, with_matrix: bool = False) -> Any:
        """The ranks that have this one among their ``dst``.

        ``with_matrix`` adds the whole graph, with the weights of a plain mean.
        """
        graph = self._core.infer(as_ranks(dst) or [], False)
        ranks = list(graph.receive_weights(self.group.rank)[1])
        return (ranks, graph.matrix()) if with_matrix else ranks

    def infer_destinations(self, src: Iterable[int], *, with_matrix: bool = False) -> Any:
        """The ranks that have this one among their ``src``, likewise."""
        graph = self._core.infer(as_ranks(src) or [], True)
        ranks = list(graph.send_weights(self.group.rank)[1])
        return (ranks, graph.matrix()) if with_matrix else ranks

    def window(
        self,
        name: str,
        x: Tensor,
        zero_init: bool = False,
        push_sum: bool = False,
        *,
        codec: Policy = "none",
    ) -> Window:
        """A collective that lets the neighbours read ``x``, and write to slots beside it.

        ``x`` is not copied. The slots begin as copies of it, or with ``zero_init`` as zeros. With
        ``push_sum``, a number ``p`` shares whatever befalls ``x``. ``codec`` is that of its calls.
        """
        return Window(self, name, x, zero_init, push_sum, codec)

    @property
    def windows(self) -> dict[str, Window]:
        """Those that live, sorted by name."""
        return dict(sorted(self._windows.items()))

    def free(self, name: str | None = None) -> None:
        """A collective that frees one window, or all."""
        if name is not None and name not in self._windows:
            raise ValueError(f"there is no window {name!r}: there are {list(self.windows)}")
        for window in self.windows.values() if name is None else [self._windows[name]]:
            window.free()

    def state_dict(self) -> dict[str, Any]:
        """The copies that lossy codecs keep. All ranks save theirs at the same step."""
        return state_dicts.pack("Gossip", *self._core.streams().mark().save())

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """As ``Group.load_state_dict``. The copies are its residuals."""
        self._core.streams().load(*state_dicts.unpack(state, "Gossip"), residuals)

    def _wait(self, future: _core.Future) -> None:
        self.group._conclude(future, lambda: None, async_op=False)


class _Call:
    """The tensors of one call."""

    def __init__(
        self, x: Tensors, codec: Policy, key: Key | Sequence[Key], role: Role, out: Tensors
    ) -> None:
        self._single = not isinstance(x, list | tuple)
        if not self._single and not isinstance(out, list | tuple | None):
            raise TypeError("for a list of tensors, out is a list too")
        xs, outs = ([x], [out]) if self._single else (x, out or [None] * len(x))
        if len(outs) != len(xs):
            raise ValueError(f"there are {len(xs)} tensors and {len(outs)} in out")
        keys: Sequence[Any] = [key] if self._single else keys_for(key, len(xs))
        positions = [None] if self._single else range(len(xs))
        self._role = role
        self._tensors = list(zip(xs, keys, positions, strict=True))
        made = [
            output_part(tensor, codec, name, role, target, position)
            for (tensor, name, position), target in zip(self._tensors, outs, strict=True)
        ]
        self.parts = [part for part, _ in made]
        self._outputs = [output for _, output in made]

    def edge_codecs(self, policies: EdgeCodecs) -> dict[tuple[int, int], list[_core.Codec]]:
        return {
            (as_int(sender), as_int(receiver)): [
                codec_for(x, policy, key, self._role, position=position)
                for x, key, position in self._tensors
            ]
            for (sender, receiver), policy in (policies or {}).items()
        }

    def finish(self) -> Any:
        outputs = [output.finish() for output in self._outputs]
        return outputs[0] if self._single else outputs


def _build(topology: "Topology | Callable[[int], Topology] | None", size: int) -> _core.Topology:
    topology = _topology.exponential if topology is None else topology
    return _topology._checked(topology(size) if callable(topology) else topology)
