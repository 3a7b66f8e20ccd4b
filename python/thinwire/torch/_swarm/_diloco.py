"""DiLoCo (Douillard et al., 2023), with the streamed fragments of its sequel (2025)."""

import operator
import time
from collections.abc import Mapping
from typing import Any

import torch

from thinwire import _state
from thinwire._arguments import check_options
from thinwire._errors import TimeoutError
from thinwire._group import Group
from thinwire._policy import Policy
from thinwire.swarm import Swarm
from thinwire.torch._swarm import _tensors
from thinwire.torch._swarm._fixed import FixedGroup
from thinwire.torch._swarm._lockstep import Lockstep
from thinwire.torch._swarm._options import ROUND_OPTIONS
from thinwire.torch._swarm._policies import for_updates, is_lossy
from thinwire.torch._swarm._tensors import Copies, Extras, Named, widened
from thinwire.torch._swarm._wrapper import Running, Wrapper

_GRACE = 2.0  # Seconds that a peer keeps others waiting before it cuts its steps short.


class DiLoCo(Wrapper):
    """Peers step ``optimizer`` alone, and every ``sync_every`` steps all take an outer step.

    That is Nesterov's, on how far they have moved on average, which travels through ``codec``.
    ``peers`` is a ``Swarm`` or a fixed ``Group``. The ``scheduler`` advances with each inner step.

    With several ``fragments``, the parameters take turns, so traffic is spread out. A round runs in
    the background for ``overlap_steps`` inner steps, whose progress is kept.

    ``extra_tensors``, such as ``model.buffers()``, are averaged exactly. In a swarm, newcomers
    download through ``state_codec``, and the other ``options`` are those of ``Swarm.average``.
    """

    # So that a GradScaler leaves it to us to skip a step, which must count all the same.
    _step_supports_amp_scaling = True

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
        extra_tensors: Extras = (),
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
        self._codec = for_updates(codec)

        self._common = {name: widened(p) for name, p in self._trained.items()}
        self.outer_optimizer = torch.optim.SGD(
            self._common.values(), lr=outer_lr, momentum=outer_momentum, nesterov=outer_momentum > 0
        )
        self.steps = 0
        """Inner steps so far. A newcomer takes over its donor's count."""
        self._unsent = [0] * fragments  # Steps since each fragment last left.
        self._since_start = 0
        self._awaited_since: float | None = None

        if isinstance(peers, Group):
            if options:
                raise TypeError(f"a fixed group takes no {', '.join(options)}")
            self._peers = FixedGroup(peers, key, self._parameters | self._extras)
            _tensors.overwrite(self._common, self._trained)
        else:
            options = {"matchmaking_time": 15.0, **options}
            self._peers = Lockstep(peers, key, self._common, self._share, self._take, options)
            self._peers.enter(state_codec)

    @property
    def epoch(self) -> int:
        """How many outer steps every fragment has had."""
        return self._peers.version.step // len(self._fragments)

    def step(self) -> bool:
        """One inner step. Returns whether an outer one has been applied too."""
        self._check_parameters()
        before = self._peers.version
        with self._peers.lock:
            if not getattr(self, "found_inf", False):
                self._unscale()
                self.optimizer.step()
            if self.scheduler is not None:
                self.scheduler.step()
            self.steps += 1
        self._unsent = [steps + 1 for steps in self._unsent]
        self._since_start += 1
        if self._since_start >= self._overlap:
            self.finish()
        if self._is_free() and (self._since_start >= self._interval or self._holds_others_up()):
            self._start(moving=self._overlap > 0)
            if self._overlap == 0:
                self.finish()
        return self._peers.version != before

    def outer_step(self) -> None:
        """An outer step for every fragment. All peers call it, and then hold the same bits."""
        self.finish()
        done = 0  # Rounds with peers that are still training do not count.
        while done < len(self._fragments):
            self._was_final = False
            self._start(moving=False, final=True)
            if not self.finish():
                raise TimeoutError("found no group for the outer step")
            done = done + 1 if self._was_final else 0

    def state_dict(self) -> dict[str, Any]:
        """It first finishes a running round, so take the model's own state after this."""
        self.finish()
        return self._checkpoint(
            common=self._common,
            outer=self.outer_optimizer.state_dict(),
            counts=[self.steps, self._since_start, *self._unsent],
            peers=self._peers.state_dict(),
        )

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Load the model's own state first.

        In a fixed group each rank loads its own, or with ``residuals=False`` any rank's.
        """
        _state.check_head(state, _state.kind_of(self))
        _tensors.check_fit(self._common, state["common"])
        if len(state["counts"]) != 2 + len(self._fragments):
            raise ValueError(f"the state is for {len(state['counts']) - 2} fragments")
        self.finish()
        with self._peers.lock:
            self._peers.load_state_dict(state["peers"], residuals)
            self.optimizer.load_state_dict(state["optimizer"])
            self.outer_optimizer.load_state_dict(state["outer"])
            self._load_schedule(state["scheduler"])
            _tensors.overwrite(self._common, state["common"])
            self.steps, self._since_start, *self._unsent = state["counts"]

    def _unscale(self) -> None:
        if (scale := getattr(self, "grad_scale", None)) is not None:
            for parameter in self._trained.values():
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))

    def _turn(self) -> int:
        return self._peers.version.step % len(self._fragments)

    def _holds_others_up(self) -> bool:
        if not self._peers.awaited():
            self._awaited_since = None
            return False
        self._awaited_since = self._awaited_since or time.monotonic()
        return time.monotonic() - self._awaited_since >= _GRACE

    @torch.no_grad()
    def _start(self, *, moving: bool, final: bool = False) -> None:
        number = self._turn()
        fragment, steps = self._fragments[number], self._unsent[number]
        copies = Copies(moving=moving)
        copies.add({name: self._common[name] - p for name, p in fragment.items()}, "gradient")
        copies.follow(fragment)
        if number == len(self._fragments) - 1:
            copies.copy(self._extras, "unspecified")
        # In a swarm, a peer that is slow or new has taken fewer steps.
        self._running = Running(
            self._peers.start(copies, steps, self._codec, final=final), copies, steps
        )
        self._unsent[number] = self._since_start = 0
        self._awaited_since = None

    def _take_back(self, running: Running) -> None:
        self._unsent[self._turn()] += int(running.weight)
        self._since_start = self._interval

    def _apply(self, copies: Copies, *, usable: bool) -> None:
        common = {name: self._common[name] for name in self._fragments[self._turn()]}
        if usable:
            for name, x in common.items():
                x.grad = copies.values[name]
            self.outer_optimizer.step()
            self.outer_optimizer.zero_grad()
        copies.write_back(instead=common if usable else common | self._extras)

    # The inner optimizer's state is each peer's own, and twice the size: a newcomer starts afresh.
    def _share(self) -> dict[str, Any]:
        return {
            "parameters": self._parameters | self._common,
            "extras": self._extras,
            "optimizer": self.outer_optimizer.state_dict(),
            "scheduler": self._schedule(),
            "steps": self.steps,
        }

    def _take(self, state: Mapping[str, Any]) -> None:
        _tensors.overwrite(self._common, self._take_model(state, self.outer_optimizer))
        self.steps, self._since_start = state["steps"], 0
        self._unsent = [0] * len(self._fragments)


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
