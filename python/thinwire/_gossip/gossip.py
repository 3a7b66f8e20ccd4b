"""``Gossip``: decentralised averaging, in which each rank talks only to its neighbours."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from thinwire import _core
from thinwire import topology as _topology
from thinwire._base import state_dicts
from thinwire._base.arguments import Tensor, as_int
from thinwire._codec.policies import Key, Policy, Role, codec_for
from thinwire._collective.group import Group, check_group
from thinwire._collective.op_arguments import Call, new_like, output_part, rows_of, shape_of
from thinwire._gossip.neighbors import Weights, as_ranks, as_round, as_weight
from thinwire._gossip.window import Window
from thinwire.topology import Matrix, Topology

Tensors: TypeAlias = Sequence[Tensor] | Tensor
EdgeCodecs: TypeAlias = "Mapping[tuple[int, int], Policy] | None"


class Gossip:
    """Averages tensors between neighbouring ranks of a topology.

    The constructor and the operations are collectives, except for ``pair_average``. All ranks make
    them in the same order, but in an average a rank waits only for its neighbours. Besides the
    errors that each method lists, an operation raises the errors of any ``Group`` operation, and
    its failure ends the group in the same way.

    Under a lossy codec, averaging uses CHOCO (Koloskova et al., 2019). Both ends of an edge keep a
    copy of the sender's tensor, named by ``key``, and only the difference from that copy is sent.
    The ranks then still converge to their exact mean.

    Args:
        group: The ranks.
        topology: A matrix, a networkx graph, or a function from the group's size to either. The
            default is ``topology.exponential``.
        weighted: Whether to use the topology's weights. If false, only its edges count, and each
            rank takes the plain mean of itself and its sources.

    Attributes:
        group: The ranks.

    Raises:
        TypeError: ``group`` is not a ``Group``.
        ValueError: The topology is invalid, or does not have the group's size.
        MismatchError: The ranks passed different topologies.
    """

    def __init__(
        self, group: Group, topology: "Topology | None" = None, *, weighted: bool = True
    ) -> None:
        check_group(group)
        self.group = group
        graph, self._weighted = _build_topology(topology, group.size), bool(weighted)
        self._core = _core.Gossip(group._core, graph, self._weighted)
        self._graph = graph if weighted else graph.unweighted()
        """The topology with the weights that averages apply."""
        self._host_graph: _core.Topology | None = None
        self._windows: dict[str, Window] = {}
        self.group._wait(self._core.ready())

    @property
    def topology(self) -> Matrix:
        """The matrix as it was set, with its weights even if they are not used."""
        return self._core.topology().matrix()

    @property
    def weighted(self) -> bool:
        """Whether averages use the topology's weights, rather than a plain mean."""
        return self._weighted

    @property
    def host_topology(self) -> Matrix | None:
        """The matrix that ``set_host_topology`` set, or None."""
        graph = self._core.host_topology()
        return None if graph is None else graph.matrix()

    @property
    def sources(self) -> list[int]:
        """The ranks that send to this rank, in ascending order."""
        return list(self._graph.receive_weights(self.group.rank)[1])

    @property
    def destinations(self) -> list[int]:
        """The ranks to which this rank sends, in ascending order."""
        return list(self._graph.send_weights(self.group.rank)[1])

    def set_topology(self, topology: "Topology | None" = None, *, weighted: bool = True) -> None:
        """Replace the topology. A collective.

        Args:
            topology: As in the constructor.
            weighted: As in the constructor.

        Raises:
            ValueError: The topology is invalid or has the wrong size, or an entry would change
                while a window exists.
            MismatchError: The ranks passed different topologies.
        """
        graph = _build_topology(topology, self.group.size)
        future = self._core.set_topology(graph, bool(weighted))
        self._graph, self._weighted = graph if weighted else graph.unweighted(), bool(weighted)
        self.group._wait(future)

    def set_host_topology(self, topology: Topology, *, weighted: bool = True) -> None:
        """Set the topology of ``hierarchical_average``. A collective.

        Args:
            topology: As in the constructor, but with one node for each host.
            weighted: As in the constructor.

        Raises:
            ValueError: The topology is invalid or has the wrong size, or the hosts do not have
                equal numbers of consecutive ranks.
            MismatchError: The ranks passed different topologies.
        """
        graph = _build_topology(topology, self.group.host_count)
        self.group._wait(self._core.set_host_topology(graph, bool(weighted)))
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
        """Compute a weighted sum of this rank's tensor and its sources' tensors.

        Args:
            x: A floating-point tensor, or a list of them.
            self_weight: The weight of this rank's values. Pass it together with ``src``. By default
                the weights are the topology's.
            src: Maps each source to its weight. A source that is left out has weight 0.
            dst: The ranks to send to, or a mapping from them to weights that are applied before
                sending. It needs ``self_weight`` and ``src``, and the topology is then ignored.
            check: With ``dst``, whether all ranks first check that their ``src`` and ``dst`` agree.
                Without the check, a mistake may end in a timeout.
            codec: The codec, or a policy that picks one.
            edge_codecs: Replaces ``codec`` on single edges, by ``(sender, receiver)``. All ranks
                pass the same mapping.
            key: Names the copies that a lossy codec keeps, and is required with such a codec. For a
                list of tensors, pass a list of keys or a common prefix.
            rate: The fraction of the full averaging step that a lossy codec takes, above 0 and at
                most 1. The default is 1 for a fine codec, and less for a coarse codec.
            role: What the tensor holds, for policies that choose by role.
            out: Receives the result, and is a list if ``x`` is. By default the result overwrites
                ``x``.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            The averaged tensor, or a list if ``x`` is a list. With ``async_op``, a ``Work`` whose
            ``wait`` returns that.

        Raises:
            ValueError: A weight, a rank, a codec or ``rate`` is invalid, a needed key is missing,
                or ``out`` does not fit.
            MismatchError: Neighbours disagree on the operation, tensors, codecs or edges.
        """
        call = Call(x, codec, key, role, out)
        weights, edges = as_round(self_weight, src, dst), _edge_codecs(call, edge_codecs)
        future = self._core.average(call.parts, weights, bool(check), edges, rate)
        return self.group._wait_unless_async(future, call.finish, async_op)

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
        """Take the mean within each host, and ``average`` those means between neighbouring hosts.

        The arguments number hosts in place of ranks, and must be equal within a host. All ranks of
        a host get the result.

        Args:
            x: A floating-point tensor, or a list of them.
            self_weight: The weight of this host's mean. Pass it together with ``src``. By default
                the weights are those of ``set_host_topology``.
            src: Maps each source host to its weight.
            dst: The hosts to send to, as in ``average``. With it, no host topology is needed.
            check: As in ``average``.
            codec: The codec or policy between hosts.
            edge_codecs: Replaces ``codec`` on single edges between hosts, as in ``average``.
            key: As in ``average``.
            rate: As in ``average``.
            role: What the tensor holds, for policies that choose by role.
            out: Receives the result, and is a list if ``x`` is. By default the result overwrites
                ``x``.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            The averaged tensor, or a list if ``x`` is a list. With ``async_op``, a ``Work`` whose
            ``wait`` returns that.

        Raises:
            ValueError: There is neither a host topology nor ``dst``, the hosts do not have equal
                numbers of consecutive ranks, or an argument is invalid as in ``average``.
            MismatchError: The ranks disagree on the operation, tensors, codecs or edges.
        """
        call = Call(x, codec, key, role, out)
        weights, edges = as_round(self_weight, src, dst), _edge_codecs(call, edge_codecs)
        future = self._core.hierarchical_average(call.parts, weights, bool(check), edges, rate)
        return self.group._wait_unless_async(future, call.finish, async_op)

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
        """Average between two ranks that name each other. Other ranks do not take part.

        Args:
            x: A floating-point tensor, or a list of them.
            partner: The other rank.
            self_weight: The weight of this rank's values. The default is 0.5.
            partner_weight: The weight of the partner's values. The default is 0.5.
            codec: The codec, or a policy that picks one.
            key: As in ``average``.
            rate: As in ``average``.
            role: What the tensor holds, for policies that choose by role.
            out: Receives the result, and is a list if ``x`` is. By default the result overwrites
                ``x``.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            The averaged tensor, or a list if ``x`` is a list. With ``async_op``, a ``Work`` whose
            ``wait`` returns that.

        Raises:
            ValueError: Only one of the weights is given, ``partner`` is not another rank, or an
                argument is invalid as in ``average``.
            MismatchError: The two ranks disagree on the tensors or codecs.
        """
        if (self_weight is None) != (partner_weight is None):
            raise ValueError("give self_weight and partner_weight together, or neither")
        own, other = (0.5 if w is None else as_weight(w) for w in (self_weight, partner_weight))
        call = Call(x, codec, key, role, out)
        future = self._core.pair_average(call.parts, as_int(partner), own, other, rate)
        return self.group._wait_unless_async(future, call.finish, async_op)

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
        """Concatenate the sources' tensors along the first dimension, without this rank's own.

        Args:
            x: This rank's tensor.
            src: The ranks to receive from, in the order of the result. Pass it together with
                ``dst``. By default the neighbours are the topology's.
            dst: The ranks to send to.
            check: With ``src`` and ``dst``, whether all ranks first check that their lists agree.
            sizes: Each source's first dimension. All ranks pass it, or none. By default the ranks
                first exchange their sizes, which blocks even with ``async_op``.
            codec: The codec or policy, which is applied as in ``Group.send``, without CHOCO.
            key: Names the tensor's codec state. Error feedback and ``lowrank`` need a key.
            role: What the tensor holds, for policies that choose by role.
            out: Receives the result. By default it is allocated as in ``Group.all_gather``.
            async_op: Whether to return a ``Work`` at once, without waiting.

        Returns:
            The concatenated tensor. With ``async_op``, a ``Work`` whose ``wait`` returns that.

        Raises:
            ValueError: ``x`` is a scalar, only one of ``src`` and ``dst`` is given, a rank, a size
                or the codec is invalid, or ``out`` does not fit.
            MismatchError: Neighbours disagree on the operation, tensors or edges.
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
        return self.group._wait_unless_async(future, output.finish, async_op)

    def infer_sources(self, dst: Iterable[int], *, with_matrix: bool = False) -> Any:
        """Find this rank's sources from every rank's destinations. A collective.

        Args:
            dst: The ranks to which this rank sends.
            with_matrix: Whether to also return the whole graph, with the weights of a plain mean.

        Returns:
            The sources in ascending order, or with ``with_matrix`` a pair of them and the matrix.

        Raises:
            ValueError: A rank in ``dst`` does not exist, repeats, or is this rank.
        """
        graph = self._core.infer(as_ranks(dst) or [], False)
        ranks = list(graph.receive_weights(self.group.rank)[1])
        return (ranks, graph.matrix()) if with_matrix else ranks

    def infer_destinations(self, src: Iterable[int], *, with_matrix: bool = False) -> Any:
        """Find this rank's destinations from every rank's sources. A collective.

        Args:
            src: The ranks from which this rank receives.
            with_matrix: Whether to also return the whole graph, with the weights of a plain mean.

        Returns:
            The destinations in ascending order, or with ``with_matrix`` a pair of them and the
            matrix.

        Raises:
            ValueError: A rank in ``src`` does not exist, repeats, or is this rank.
        """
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
        """Create a window, through which neighbours read ``x`` and write to slots. A collective.

        Args:
            name: From 1 to 1024 bytes, the same on all ranks.
            x: A writable floating-point tensor. It is not copied.
            zero_init: Whether the slots start as zeros, rather than as copies of ``x``.
            push_sum: Whether the window keeps push-sum's weight ``p``, which starts at 1, and is
                sent, scaled and summed together with ``x``.
            codec: The default codec or policy of the window's calls.

        Returns:
            The window.

        Raises:
            TypeError: ``name`` is not a string.
            ValueError: ``name`` is invalid or in use, or ``x`` or the codec is unsuitable.
            MismatchError: The ranks disagree on the window.
        """
        return Window(self, name, x, zero_init, push_sum, codec)

    @property
    def windows(self) -> dict[str, Window]:
        """The windows that have not been freed, sorted by name."""
        return dict(sorted(self._windows.items()))

    def free(self, name: str | None = None) -> None:
        """Free one window, or all of them. A collective.

        Args:
            name: The window's name. By default all windows are freed.

        Raises:
            ValueError: There is no window of that name.
        """
        if name is not None and name not in self._windows:
            raise ValueError(f"there is no window {name!r}: there are {list(self.windows)}")
        for window in self.windows.values() if name is None else [self._windows[name]]:
            window.free()

    def state_dict(self) -> dict[str, Any]:
        """Save the state of lossy codecs. All ranks must save theirs at the same step.

        Returns:
            This rank's state, including the copies that CHOCO keeps.
        """
        return state_dicts.pack("Gossip", *self._core.streams().mark().save())

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace the state of lossy codecs. After an error, the state is unchanged.

        Args:
            state: A result of ``state_dict``. All ranks must load states of the same step.
            residuals: Whether to load CHOCO's copies, which suit only the rank and group size that
                saved them. If false, they are dropped, and any rank's state is accepted.

        Raises:
            TypeError: ``state`` is not a mapping.
            DecodeError: ``state`` is damaged, or does not come from a ``Gossip``.
            ValueError: A copy is of another rank or group size, or an operation is running.
        """
        self._core.streams().load(*state_dicts.unpack(state, "Gossip"), residuals)


def _edge_codecs(call: Call, policies: EdgeCodecs) -> dict[tuple[int, int], list[_core.Codec]]:
    """Resolves each edge's policy to one codec for each tensor."""
    return {
        (as_int(sender), as_int(receiver)): call.codecs(policy)
        for (sender, receiver), policy in (policies or {}).items()
    }


def _build_topology(
    topology: "Topology | Callable[[int], Topology] | None", size: int
) -> _core.Topology:
    topology = _topology.exponential if topology is None else topology
    return _topology._to_core(topology(size) if callable(topology) else topology)
