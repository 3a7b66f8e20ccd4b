"""DiLoCo (Douillard et al., 2023), with the streamed fragments of its sequel (2025)."""

import operator
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from thinwire._base.arguments import check_options
from thinwire._codec.policies import Policy
from thinwire._collective.group import Group
from thinwire._errors import TimeoutError
from thinwire.swarm import Swarm
from thinwire.torch._swarm import _tensors
from thinwire.torch._swarm._copies import Copies
from thinwire.torch._swarm._fixed import FixedGroup
from thinwire.torch._swarm._lockstep import ROUND_OPTIONS
from thinwire.torch._swarm._policies import for_updates, is_lossy
from thinwire.torch._swarm._tensors import Extras, Named, displacement
from thinwire.torch._swarm._wrapper import Running, Wrapper
from thinwire.torch._tensors import widened

_GRACE = 2.0  # Seconds that a peer keeps others waiting before it cuts its steps short.


class DiLoCo(Wrapper):
    """Peers step ``optimizer`` alone, and every ``sync_every`` steps all take an outer step.

    That is Nesterov's, on how far they have moved on average, which travels through ``codec``.
    ``peers`` is a ``Swarm`` or a fixed ``Group``. The ``scheduler`` advances with each inner step.

    With several ``fragments``, the parameters take turns, so traffic is spread out. A round runs in
    the background for ``overlap_steps`` inner steps, whose progress is kept.

    ``extra_tensors``, by default the model's buffers, are averaged exactly. In a swarm, newcomers
    download through ``state_codec``, and the other ``options`` are those of ``Swarm.average``.

    Under FSDP2, each shard is averaged with the same shard of the other replicas.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        peers: Swarm | Group,
        /,
        *,
        sync_every: int = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.6,
        fragments: int = 1,
        overlap_steps: int = 0,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        extra_tensors: Extras | None = None,
        codec: Policy = "none",
        state_codec: Policy = "none",
        key: str = "diloco",
        **options: Any,
    ) -> None:
        check_options(options, ROUND_OPTIONS, type(self))
        super().__init__(optimizer, scheduler, extra_tensors)
        if not 1 <= operator.index(fragments) <= len(self._trained):
            raise ValueError(f"fragments goes from 1 to the {len(self._trained)} parameters")
        if operator.index(sync_every) < 1 or sync_every % fragments != 0:
            raise ValueError(f"sync_every must be a positive multiple of the {fragments} fragments")
        self._interval, self._overlap = sync_every // fragments, operator.index(overlap_steps)
        if not 0 <= overlap_steps <= self._interval:
            raise ValueError(f"overlap_steps goes from 0 to the {self._interval} between rounds")
        if is_lossy(state_codec):
            raise ValueError("a lossy state_codec would leave a newcomer astray for good")
        self._fragments = _cut(self._trained, fragments)

        self._common = {name: widened(p) for name, p in self._trained.items()}
        self.outer_optimizer = torch.optim.SGD(
            self._common.values(), lr=outer_lr, momentum=outer_momentum, nesterov=outer_momentum > 0
        )
        self.steps = 0
        """Inner steps so far. A newcomer takes over its donor's count."""
        self._unsent = [0] * fragments  # Steps since each fragment last left.
        self._since_start = 0
        self._awaited_since: float | None = None

        prefix = f"{key}/" if isinstance(peers, Group) else ""
        replica = self._replica(self._common, for_updates(codec), options, prefix)
        if isinstance(peers, Group):
            if options:
                raise TypeError(f"a fixed group takes no {', '.join(options)}")
            self._peers = FixedGroup(peers, key, replica, self._shard, self._attend)
            self._peers.enter()
        else:
            self._enter_swarm(peers, key, replica, state_codec, **options)

    @property
    def epoch(self) -> int:
        """How many outer steps every fragment has had."""
        return self._peers.version.step // len(self._fragments)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one inner step, and an outer one if it is due.

        Args:
            closure: Computes the loss and its gradients. The inner optimizer calls it.

        Returns:
            With a closure, its loss. Otherwise whether an outer step has been applied.

        Raises:
            ValueError: Parameters have been added, frozen or thawed.
            thinwire.Error: A round failed. Its steps are kept for the next.
        """
        if self._is_dummy_step(closure):
            return False
        with self._updating(stepping=True) as before:
            loss = None
            if self._unscale():
                loss = self.optimizer.step(closure) if closure else self.optimizer.step()
            with self._peers.lock:
                self._count_step()
                self._since_start += 1
            self._unsent = [steps + 1 for steps in self._unsent]
            if self._since_start >= self._overlap:
                self._finish()
            if self._is_free():
                if self._since_start >= self._interval or self._holds_others_up():
                    self._start(moving=self._overlap > 0)
                    if self._overlap == 0:
                        self._finish()
                else:
                    self._peers.keep_alive(self._since_start)
        return loss if closure else self._peers.version != before

    def outer_step(self) -> None:
        """Wait until all peers have called this, and take an outer step for every fragment.

        Afterwards they hold the same bits. They need not have taken equal numbers of steps: a peer
        that comes early takes part in the rounds of those that are still training.

        Raises:
            TimeoutError: No group came together.
            thinwire.Error: A round failed.
        """
        self._original._outer_step()

    def _outer_step(self) -> None:
        with self._updating():
            self._finish()
            done = 0  # Rounds with peers that are still training do not count.
            while done < len(self._fragments):
                self._peers.wait_for_others()
                if not self._is_free():
                    done = 0
                    continue
                self._start(moving=False, final=True)
                outcome = self._finish()
                if outcome.version is None and not outcome.behind:
                    raise TimeoutError("found no group for the outer step")
                done = done + 1 if outcome.final and not outcome.behind else 0

    def _attend(self, in_round: bool) -> None:
        """Joins ranks that are still training, while this one waits in another's ``outer_step``."""
        with self._updating():
            self._finish()
            if self._is_free() and in_round:
                self._start(moving=False, final=True)
                self._finish()

    def _count_step(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()
        self.steps += 1

    def _turn(self) -> int:
        return self._peers.version.step % len(self._fragments)

    def _holds_others_up(self) -> bool:
        if not self._peers.awaited():
            self._awaited_since = None
            return False
        self._awaited_since = self._awaited_since or time.monotonic()
        return time.monotonic() - self._awaited_since >= _GRACE

    def _copies(self, rounds: int, *, moving: bool = False) -> Copies:
        fragment = self._fragments[rounds % len(self._fragments)]
        copies = Copies(moving=moving)
        moved = {name: displacement(self._common[name], p) for name, p in fragment.items()}
        copies.add(moved, "gradient")
        copies.follow(fragment)
        if fragment is self._fragments[-1]:
            self._buffers.add_to(copies)
        copies.add_numbers("steps", [self.steps])
        return copies

    def _start(self, *, moving: bool, final: bool = False) -> None:
        number = self._turn()
        # In a swarm, a peer that is slow or new has taken fewer steps, and counts for less.
        self._begin_round(self._unsent[number], moving=moving, final=final)
        self._unsent[number] = self._since_start = 0
        self._awaited_since = None

    def _take_back(self, running: Running) -> None:
        self._unsent[self._turn()] += int(running.weight)
        self._since_start = self._interval

    def _apply(self, copies: Copies, usable: bool) -> None:
        common = {name: x for name, x in self._common.items() if name in copies.values}
        if not usable:
            copies.write_back(instead=common | _tensors.views(self._buffers.tensors()))
            return
        for name, x in common.items():
            x.grad = copies.values[name]
        self.outer_optimizer.step()
        self.outer_optimizer.zero_grad()
        self._buffers.take_flags(copies)
        copies.write_back(instead=common)

    def _replay(self, copies: Copies, usable: bool) -> None:
        self._apply(copies, usable)
        [steps] = copies.numbers("steps")
        for _ in range(round(steps) - self.steps):
            self._count_step()
        self._since_start = 0

    def _rebase(self) -> None:
        _tensors.overwrite(self._common, self._trained)
        self._unsent = [0] * len(self._fragments)
        if not self._loads.before_training:  # The momentum belongs to the weights that have gone.
            self.outer_optimizer.state.clear()

    # The inner optimizer's state is each peer's own, and twice the size: a newcomer starts afresh.
    def _share(self) -> dict[str, Any]:
        counts = {"steps": self.steps, "since_start": self._since_start}
        return self._share_model(self._common, self.outer_optimizer) | counts

    def _take(self, state: Mapping[str, Any]) -> None:
        _tensors.overwrite(self._common, self._take_model(state, self.outer_optimizer))
        self.steps, self._since_start = state["steps"], state["since_start"]
        self._unsent = [0] * len(self._fragments)

    def _own_state(self) -> dict[str, Any]:
        return {
            "common": self._common,
            "outer": self.outer_optimizer.state_dict(),
            "counts": [self.steps, self._since_start, *self._unsent],
            "shard": self._shard,
        }

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if (shard := state.get("shard", "")) != self._shard:
            raise ValueError(
                f"the state is for shard {shard or 'none'}, and this rank has "
                f"{self._shard or 'none'}: load each rank's own state"
            )
        _tensors.check_fit(self._common, state["common"])
        if len(state["counts"]) != 2 + len(self._fragments):
            raise ValueError(f"the state is for {len(state['counts']) - 2} fragments")

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        self.outer_optimizer.load_state_dict(state["outer"])
        _tensors.overwrite(self._common, state["common"])
        self.steps, self._since_start, *self._unsent = state["counts"]


def _cut(parameters: Named, count: int) -> list[Named]:
    """Consecutive runs of about equal size, none of them empty."""
    fragments: list[Named] = [{}]
    total, before = sum(p.numel() for p in parameters.values()), 0
    for place, (name, parameter) in enumerate(parameters.items()):
        full = (before + parameter.numel() / 2) * count > total * len(fragments)
        needed = len(parameters) - place <= count - len(fragments)
        if fragments[-1] and len(fragments) < count and (full or needed):
            fragments.append({})
        fragments[-1][name] = parameter
        before += parameter.numel()
    return fragments
