"""DiLoCo (Douillard et al., 2023), with the fragments of Streaming DiLoCo (2025)."""

import operator
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from thinwire._base.arguments import check_options
from thinwire._codec.policies import Policy
from thinwire._collective.group import Group
from thinwire.swarm import Swarm
from thinwire.torch._ddp.silence import WrapperSilencer
from thinwire.torch._local import slices, updates
from thinwire.torch._local.rounds import LocalSteps
from thinwire.torch._report import CompressionStats, Totals
from thinwire.torch._swarm import named_tensors
from thinwire.torch._swarm.fixed_group import FixedGroup
from thinwire.torch._swarm.named_tensors import ExtraTensors, NamedTensors, pseudo_gradient
from thinwire.torch._swarm.policies import for_updates, is_lossy
from thinwire.torch._swarm.replicated_state import ROUND_OPTIONS
from thinwire.torch._swarm.round_optimizer import RoundInFlight
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._tensors import upcast_copy

# How long a slow peer keeps the other peers waiting before it joins their round early.
_STRAGGLER_GRACE_SECONDS = 2.0
_TILE_VALUES = 4096


class DiLoCo(LocalSteps):
    """Peers step ``optimizer`` independently, and take an outer step every ``sync_every`` steps.

    The outer gradient is how far the peers' parameters have moved since the last outer step, on
    average. The outer optimizer is SGD with Nesterov momentum. Under FSDP2, each shard is averaged
    with the same shard of the other replicas. A DDP wrapper that spans the peers stops averaging
    gradients.

    Args:
        optimizer: The inner optimizer. Its parameters must not be added to, frozen or unfrozen
            afterwards.
        peers: A ``Swarm``, or a fixed ``Group``. In a group, the constructor is a collective.
        sync_every: The number of inner steps between two outer steps of a parameter. It must be a
            multiple of ``fragments``.
        outer_lr: The outer optimizer's learning rate. The default is 0.7, or 1 with ``top_k``.
        outer_momentum: The outer optimizer's momentum. The default is 0.6, or 0 with ``top_k``.
        top_k: In a group, sends only this many of each 4096 values, as SparseLoCo does.
        fragments: The number of parts into which the parameters are split. The parts are averaged
            one after another, which spreads the traffic over time.
        overlap_steps: The number of inner steps for which a round runs in the background, at most
            ``sync_every / fragments``. The progress of those steps is kept.
        scheduler: A scheduler of ``optimizer``. It advances with each inner step.
        extra_tensors: Other tensors to average exactly, as a list or a map by name. The default is
            the model's buffers.
        codec: The codec for the outer gradients.
        state_codec: In a swarm, the codec for the parameters that other peers download. It must be
            lossless.
        key: Peers with the same key train together. In a swarm, a key that is already in use on
            this peer gets a number, as in ``"diloco 2"``.
        **options: Only in a swarm: ``min_group_size`` (here 1 by default), ``matchmaking_time``
            (here 15 seconds), ``quorum``, ``timeout``, ``reply_codec`` and ``part_bytes``, as in
            ``Swarm.average``.

    Attributes:
        optimizer: The inner optimizer.
        outer_optimizer: The outer optimizer, which holds its own copy of the parameters.
        scheduler: The scheduler that was passed in, or ``None``.
        steps: The number of inner steps so far. A new peer downloads it with the state.
        last_round: In a swarm, the report of the last round that this peer applied.

    Raises:
        TypeError: An argument has the wrong type, an option is unknown or is given with a group, or
            ``scheduler`` is a ``ReduceLROnPlateau``.
        ValueError: ``sync_every``, ``fragments`` or ``overlap_steps`` is out of range, or
            ``state_codec`` is lossy. ``top_k`` is out of range, or is given with a swarm, a
            ``codec`` or a momentum.
        MismatchError: The other peers have another model, or this peer began the swarm and others
            have long been training from other weights.
        thinwire.Error: Receiving another peer's state failed.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        peers: Swarm | Group,
        /,
        *,
        sync_every: int = 100,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        top_k: int | None = None,
        fragments: int = 1,
        overlap_steps: int = 0,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        extra_tensors: ExtraTensors | None = None,
        codec: Policy = "none",
        state_codec: Policy = "none",
        key: str = "diloco",
        **options: Any,
    ) -> None:
        check_options(options, ROUND_OPTIONS, type(self))
        super().__init__(optimizer, Totals(), scheduler, extra_tensors)
        if not 1 <= operator.index(fragments) <= len(self._trained):
            raise ValueError(f"fragments goes from 1 to the {len(self._trained)} parameters")
        if operator.index(sync_every) < 1 or sync_every % fragments != 0:
            raise ValueError(f"sync_every must be a positive multiple of the {fragments} fragments")
        self._interval, self._overlap = sync_every // fragments, operator.index(overlap_steps)
        if not 0 <= overlap_steps <= self._interval:
            raise ValueError(f"overlap_steps goes from 0 to the {self._interval} between rounds")
        if is_lossy(state_codec):
            raise ValueError("a lossy state_codec would give a new peer other weights for good")
        if top_k is not None:
            _check_top_k(top_k, peers, codec, outer_momentum)
        default_lr, default_momentum = (0.7, 0.6) if top_k is None else (1.0, 0.0)
        outer_lr = default_lr if outer_lr is None else outer_lr
        outer_momentum = default_momentum if outer_momentum is None else outer_momentum
        self._fragments = _split_into_fragments(self._trained, fragments)

        self._shared = {name: upcast_copy(p) for name, p in self._trained.items()}
        self._fraction = (top_k or 0) / _TILE_VALUES
        self._sparse = slices.whole_slices(self._trained, self._shared) if top_k else []
        self.outer_optimizer = torch.optim.SGD(
            self._shared.values(), lr=outer_lr, momentum=outer_momentum, nesterov=outer_momentum > 0
        )
        self.steps = 0
        """The number of inner steps so far. A new peer downloads it with the state."""
        self._unsent_steps = [0] * fragments  # Inner steps since each fragment was last sent.
        self._awaited_since: float | None = None  # When others began to wait for this peer.

        prefix = f"{key}/" if isinstance(peers, Group) else ""
        replica = self._make_replica(self._shared, for_updates(codec), options, prefix)
        self._swarm = None if isinstance(peers, Group) else peers
        self._silencer = WrapperSilencer()
        if isinstance(peers, Group):
            self._totals.add_group(peers)
            if options:
                raise TypeError(f"a fixed group takes no {', '.join(options)}")
            self._peers = FixedGroup(peers, key, replica, self._shard, self._join_round)
            self._peers.join()
        else:
            self._join_swarm(peers, key, replica, state_codec, **options)
        self._silencer.watch(self._models, self._peer_count() if self._swarm is None else None)

    @property
    def epoch(self) -> int:
        """The number of outer steps that every fragment has had."""
        return self._peers.version.step // len(self._fragments)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one inner step, and an outer step if one is due.

        Args:
            closure: Computes the loss and its gradients. The inner optimizer calls it.

        Returns:
            With a closure, its loss. Otherwise whether an outer step has been applied.

        Raises:
            ValueError: Parameters have been added, frozen or unfrozen.
            thinwire.Error: A round failed. The progress of its steps is kept for the next round.
        """
        if self._is_dummy_step(closure):
            return False
        self._silencer.end_search()
        with self._writing_parameters(stepping=True) as before:
            loss = None
            if self._unscale():
                loss = self.optimizer.step(closure) if closure else self.optimizer.step()
            with self._peers.lock:
                self._count_step()
                self._steps_since_round += 1
            self._unsent_steps = [steps + 1 for steps in self._unsent_steps]
            self._end_step()
        return loss if closure else self._peers.version != before

    def outer_step(self) -> None:
        """Wait until all peers have called this method, and take an outer step for every fragment.

        Afterwards all peers hold the same bits. They need not have taken equal numbers of inner
        steps: a peer that finishes early takes part in the rounds of the peers that are still
        training.

        Raises:
            TimeoutError: No group formed in time.
            thinwire.Error: A round failed.
        """
        self._unproxied._outer_step()

    def _outer_step(self) -> None:
        with self._writing_parameters():
            self._final_rounds()

    def stats(self) -> CompressionStats:
        """Report this peer's steps, traffic and waiting time.

        Returns:
            The totals so far. The bytes are those of the whole group or swarm.
        """
        stats = self._totals.stats()
        if self._swarm is not None:
            traffic = self._swarm.stats()
            stats["bytes_sent"] = stats["bytes_sent_to_other_hosts"] = traffic["bytes_sent"]
            stats["bytes_received"] = traffic["bytes_received"]
        return stats

    def _leave(self) -> None:
        self._silencer.close()
        super()._leave()

    def _peer_count(self) -> int:
        if isinstance(self._peers, FixedGroup):
            return self._peers.size
        return len(self.last_round.members) if self.last_round else 1

    def _rounds_to_finish(self) -> int:
        return len(self._fragments)

    def _count_step(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()
        self.steps += 1

    def _next_fragment(self) -> int:
        return self._peers.version.step % len(self._fragments)

    def _is_straggling(self) -> bool:
        """Whether other peers have waited in the next round for the whole grace period."""
        if not self._peers.is_awaited():
            self._awaited_since = None
            return False
        self._awaited_since = self._awaited_since or time.monotonic()
        return time.monotonic() - self._awaited_since >= _STRAGGLER_GRACE_SECONDS

    def _collect_tensors(self, rounds: int, *, overlapped: bool = False) -> RoundTensors:
        fragment = self._fragments[rounds % len(self._fragments)]
        tensors = updates.UpdateRound(overlapped=overlapped)
        if self._fraction:
            rate = self.outer_optimizer.param_groups[0]["lr"]
            tensors.updates += [
                updates.SparseUpdate(tensors, part, self._fraction, rate)
                for part in self._sparse
                if part.name in fragment
            ]
        else:
            moved = {name: pseudo_gradient(self._shared[name], p) for name, p in fragment.items()}
            tensors.add(moved, "gradient")
            tensors.add_targets(fragment)
        if fragment is self._fragments[-1]:
            self._buffers.add_to(tensors, keep_changes=True)
        tensors.add_numbers("steps", [self.steps])
        return tensors

    def _take_weight(self) -> float:
        """In a swarm, a peer that is slow or new has taken fewer steps, and counts for less."""
        return self._unsent_steps[self._next_fragment()]

    def _start_round(self, *, overlapped: bool, final: bool = False) -> None:
        super()._start_round(overlapped=overlapped, final=final)
        self._unsent_steps[self._next_fragment()], self._awaited_since = 0, None

    def _restore_contribution(self, pending: RoundInFlight) -> None:
        super()._restore_contribution(pending)
        self._unsent_steps[self._next_fragment()] += int(pending.weight)

    def _apply(self, tensors: RoundTensors, usable: bool) -> None:
        shared = {name: x for name, x in self._shared.items() if name in tensors.values}
        assert isinstance(tensors, updates.UpdateRound)
        # Without a mean, the fragment returns to its values after the last outer step.
        if not usable or not tensors.is_finite():
            for part in self._sparse:
                part.recover()
            for name in self._buffers.tensors():
                tensors.discard(name)
            tensors.write_back(overrides=shared)
            return
        tensors.merge()
        for name, x in shared.items():
            x.grad = tensors.values[name]
        self.outer_optimizer.step()
        self.outer_optimizer.zero_grad()
        self._buffers.apply_change_flags(tensors)
        tensors.write_back(overrides=shared)

    def _replay(self, tensors: RoundTensors, usable: bool) -> None:
        self._apply(tensors, usable)
        [steps] = tensors.numbers("steps")
        for _ in range(round(steps) - self.steps):
            self._count_step()
        self._steps_since_round = 0

    def _reset_to_model(self) -> None:
        named_tensors.overwrite(self._shared, self._trained)
        self._unsent_steps = [0] * len(self._fragments)
        for part in self._sparse:
            part.error = None
        # The outer momentum belongs to the weights that have been replaced.
        if not self._load_detector.before_training:
            self.outer_optimizer.state.clear()

    # The inner optimizer's state differs between peers and is twice the model's size, so it is not
    # shared. A new peer starts its inner optimizer afresh.
    def _shared_state(self) -> dict[str, Any]:
        counts = {"steps": self.steps, "since_start": self._steps_since_round}
        return self._shared_model_state(self._shared, self.outer_optimizer) | counts

    def _load_shared_state(self, state: Mapping[str, Any]) -> None:
        named_tensors.overwrite(self._shared, self._load_shared_model(state, self.outer_optimizer))
        self.steps, self._steps_since_round = state["steps"], state["since_start"]
        self._unsent_steps = [0] * len(self._fragments)

    def _local_state(self) -> dict[str, Any]:
        return {
            "common": self._shared,
            "outer": self.outer_optimizer.state_dict(),
            "counts": [self.steps, self._steps_since_round, *self._unsent_steps],
            "shard": self._shard,
        } | ({"errors": [part.error for part in self._sparse]} if self._sparse else {})

    def _check_state(self, state: Mapping[str, Any]) -> None:
        super()._check_state(state)
        if len(state["counts"]) != 2 + len(self._fragments):
            raise ValueError(f"the state is for {len(state['counts']) - 2} fragments")

    def _load_local_state(self, state: Mapping[str, Any]) -> None:
        self.outer_optimizer.load_state_dict(state["outer"])
        named_tensors.overwrite(self._shared, state["common"])
        self.steps, self._steps_since_round, *self._unsent_steps = state["counts"]
        for part, error in zip(self._sparse, state.get("errors", ()), strict=False):
            part.load_own_state({"error": error})

    def _load(self, state: Mapping[str, Any], residuals: bool) -> None:
        super()._load(
            state if residuals else {**state, "errors": [None] * len(self._sparse)}, residuals
        )


def _check_top_k(top_k: int, peers: Swarm | Group, codec: Policy, momentum: float | None) -> None:
    if not 1 <= operator.index(top_k) <= _TILE_VALUES:
        raise ValueError(f"top_k goes from 1 to {_TILE_VALUES}")
    if not isinstance(peers, Group):
        raise ValueError("top_k needs a fixed group, in which every rank gets every update")
    if codec != "none" or momentum:
        raise ValueError("top_k takes the place of codec and of outer_momentum: leave them out")


def _split_into_fragments(parameters: NamedTensors, count: int) -> list[NamedTensors]:
    """Splits the parameters, in order, into ``count`` non-empty fragments of about equal size."""
    fragments: list[NamedTensors] = [{}]
    total, before = sum(p.numel() for p in parameters.values()), 0
    for position, (name, parameter) in enumerate(parameters.items()):
        full = (before + parameter.numel() / 2) * count > total * len(fragments)
        needed = len(parameters) - position <= count - len(fragments)
        if fragments[-1] and len(fragments) < count and (full or needed):
            fragments.append({})
        fragments[-1][name] = parameter
        before += parameter.numel()
    return fragments
