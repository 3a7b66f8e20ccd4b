"""The training side of a host: it joins the run, and meets the rounds between two steps."""

import contextlib
import dataclasses
import math
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from thinwire._collective import join
from thinwire._errors import Error
from thinwire.swarm import Swarm
from thinwire.torch import _model_sync, _state_tree
from thinwire.torch._attach import Settings
from thinwire.torch._auto.decision import Decision
from thinwire.torch._elastic import checkpoint
from thinwire.torch._elastic.batches import Stock
from thinwire.torch._elastic.exchange import Visit, make_visits, plan_visits
from thinwire.torch._elastic.grants import Grants
from thinwire.torch._elastic.joining import claim_key, first_version
from thinwire.torch._elastic.mirror import Mirror, MirroredSlice
from thinwire.torch._elastic.model import HostModel
from thinwire.torch._elastic.peer import Peer
from thinwire.torch._elastic.run import Run
from thinwire.torch._elastic.tally import Tally
from thinwire.torch._local.lookahead import Lookahead
from thinwire.torch._local.step_scale import StepScale
from thinwire.torch._swarm import versioning
from thinwire.torch._tensors import local_view, whole_view

_RAMP_STEPS = 16
"""An optimizer that starts afresh in the middle of a run takes too long steps at first."""
_LOCK_SHARE = 0.05
"""The part of a step for which training waits for the mirror, before it tries after the next."""
_MIN_READ_INTERVAL, _READ_SHARE = 16, 0.02
"""Slices that no round asks for are read after so many steps, and for this part of the time."""
_STOCK_ROUNDS, _MIN_STOCK_STEPS, _MAX_STOCK_STEPS = 4, 8, 256


@dataclasses.dataclass
class Position:
    """Where the run is, as all of a host's ranks see it."""

    step: int = 0
    samples: int = 0
    rate_factor: float = 1
    decision: Decision | None = None


class Host:
    """Every method is a collective among the host's ranks. Only the first has a ``Peer``."""

    def __init__(
        self, model: HostModel, optimizer: torch.optim.Optimizer, swarm: Swarm, stock: Stock
    ) -> None:
        self._model, self._optimizer, self._swarm, self._stock = model, optimizer, swarm, stock
        self._group = model.process_group and join.init(process_group=model.process_group)
        self.is_first = not self._group or self._group.rank == 0
        self.position, self.tally = Position(), Tally()
        self.gradient_bytes = sum(local_view(p).nbytes for p in model.trained.values())
        self.wait_seconds = 0.0
        self.has_unsent_steps = False
        self._scale = StepScale(optimizer, list(model.trained.values()), 1, whole_view)
        self._scale.earlier_steps = 0  # They were local steps too.
        self._peer: Peer | None = None
        self._read_seconds = 0.0
        """How long it last took to visit all slices at once."""
        self._layout, self._ramps, self._factor = 0, False, 1.0

    @property
    def hosts(self) -> int:
        return max(self._peer.hosts if self._peer else 1, 1)

    def join(self, settings: Settings, saved: Mapping[str, Any] | None, first_step: int) -> None:
        """Catches up with the run. With nothing ``saved``, the weights are at ``first_step``."""
        self._leave_swarm_to_first_rank()
        codecs = self._model.codecs(settings.codec, settings.exact)
        self._layout = versioning.digest(self._model.layout())
        mirror = self._model.make_mirror(codecs, keeps=self.is_first)
        with self._sharing_errors():
            if mirror is not None:
                choices = [[codec.name for codec, _ in codecs.values()], settings.local_steps]
                claim = claim_key(self._swarm, self._layout, choices, self._model, self.close)
                run, grants = Run(mirror, settings.local_steps), Grants()
                run.jump_to(first_version(self._swarm, claim.key, mirror))
                checkpoint.restore(saved, run, self.tally, grants, self._layout, first_step)
                self._peer = peer = Peer(self._swarm, claim, run, self.tally, grants)
                weakref.finalize(self, peer.stop)
        self._stock.seed(self._from_first({"seed": versioning.digest(self._swarm.id)})["seed"])
        self._request_samples()
        try:
            with self._sharing_errors():
                if self._peer:
                    self._peer.start()
            self._wait(self._peer.has_joined if self._peer else None)
            self._meet(is_training=True)
        except BaseException:
            self.close()
            raise
        self._ramps = not self._optimizer.state and self.position.step > 0
        self._update_factor()

    def _leave_swarm_to_first_rank(self) -> None:
        if not self.is_first:
            self._swarm.close()
        if self._group:
            self._group.barrier()
        with self._sharing_errors():
            if self.is_first:
                self._swarm._take_port()

    def before_step(self) -> None:
        self._model.check_trained()
        self._scale.scale_rates(self.position.rate_factor)

    def after_step(self) -> None:
        self._scale.restore_rates()
        self.tally.count_step()
        self.has_unsent_steps = True
        self._meet(is_training=True, timeout=_LOCK_SHARE * self.tally.step_seconds)

    def sync(self) -> None:
        self._scale.restore_rates()
        self._model.reshard()
        self._meet(is_training=False, begins_sync=True)
        self._wait(self._peer.has_synced if self._peer else None)
        self._meet(is_training=False)
        if self._group:  # The ranks' own buffers are not all in the mirror.
            tensors = _model_sync.replicated_tensors(self._model.module, self._model.ignored)
            _model_sync.broadcast_differing(tensors, self._group, what="buffers")
        self.has_unsent_steps = False

    def state(self) -> dict[str, Any] | None:
        """The first rank's state. This is no collective."""
        if (peer := self._peer) is None:
            return None
        with peer.lock:
            return checkpoint.save(peer.run, self.tally, peer.grants, self._layout, self._swarm.id)

    def close(self) -> None:
        self._scale.restore_rates()
        if self._peer:
            self._peer.close()
        if self._group:
            self._group._close_now()

    # Meeting the rounds

    def _meet(self, *, is_training: bool, begins_sync: bool = False, timeout: float = -1) -> None:
        """Gives the model what the rounds have brought, and the mirror what they will need."""
        peer, started = self._peer, time.perf_counter()
        self._request_samples()
        is_locked = peer is not None and peer.lock.acquire(timeout=timeout)
        self.wait_seconds += time.perf_counter() - started
        try:
            with self._updating():
                own = (
                    self._instructions(peer, is_training, begins_sync) if peer and is_locked else {}
                )
                instructions = self._from_first(own | self._news(peer) if peer else {})
                self._raise_if_failed(instructions["error"])
                self._follow(instructions, peer)
                if peer and begins_sync:
                    peer.run.mirror.extras |= self._model.changed_extras()
                    peer.begin_sync()
        finally:
            if peer and is_locked:
                peer.lock.release()

    def _instructions(self, peer: Peer, is_training: bool, begins_sync: bool) -> dict[str, Any]:
        """What needs the lock."""
        mirror = peer.run.mirror
        due = self._due_slices(peer) if is_training and self.tally.steps else []
        wanted = mirror.slices.values() if begins_sync else [*due, *self._stale_slices(peer)]
        # A sync sends all that the host has, so it too takes back what the last one set aside.
        visits = plan_visits(
            mirror, wanted, looks_ahead=is_training, takes_all=is_training or begins_sync
        )
        extras, mirror.received_extras = mirror.received_extras, {}
        peer.grant_if_alone()
        turn = peer.run.counts.turn if due and self._scale.is_needed else None
        return {"visits": visits, "extras": extras, "turn": turn}

    def _due_slices(self, peer: Peer) -> Sequence[MirroredSlice]:
        """The next round's slices, if it may begin before the next step has ended."""
        is_due = time.monotonic() + 1.25 * self.tally.step_seconds >= peer.due_at
        return peer.next_slices if is_due else []

    def _stale_slices(self, peer: Peer) -> Iterator[MirroredSlice]:
        """A round may come unannounced, as when another host joins one that was alone."""
        plan = peer.run.pace.plan
        affordable = self._read_seconds / _READ_SHARE / (self.tally.step_seconds or math.inf)
        interval = max(2 * plan.local_steps if plan else 0, _MIN_READ_INTERVAL, affordable)
        oldest = self.tally.steps - interval
        return (part for part in peer.run.mirror.slices.values() if part.read_at <= oldest)

    def _news(self, peer: Peer) -> dict[str, Any]:
        while peer.signs:
            signs, steps = peer.signs.popleft()
            self._scale.record(torch.from_numpy(np.array(list(map(list, signs)), np.uint8)), steps)
        self._scale.ranks = peer.effective_hosts
        decision = peer.decision if peer.decision != self.position.decision else None
        return {
            "counts": [self.tally.step, self.tally.samples, self._scale.factor],
            "grants": [(grant.start, grant.stop) for grant in peer.grants.take()],
            "decision": decision and dataclasses.asdict(decision),
            "error": peer.error and str(peer.error),
        }

    def _follow(self, instructions: Mapping[str, Any], peer: Peer | None) -> None:
        position = self.position
        self._model.write_extras(instructions.get("extras", {}))
        if visits := [Visit(*visit) for visit in instructions.get("visits", ())]:
            self._visit(visits, peer.run.mirror if peer else None)
        if (turn := instructions.get("turn")) is not None:
            self.tally.signs = turn, self._scale.sample(turn).numpy().tobytes()
        self._stock.ranges.extend(range(*grant) for grant in instructions["grants"])
        position.step, position.samples, self._factor = instructions["counts"]
        self._update_factor()
        if instructions["decision"]:
            position.decision = Decision(**instructions["decision"])

    def _visit(self, visits: Sequence[Visit], mirror: Mirror | None) -> None:
        ahead, started = Lookahead(self._optimizer, self.position.rate_factor), time.perf_counter()
        make_visits(visits, self._model, mirror, ahead, self.tally.steps)
        if mirror and len(visits) == len(mirror.slices):
            self._read_seconds = time.perf_counter() - started

    def _update_factor(self) -> None:
        ramp = min((self.tally.steps + 1) / _RAMP_STEPS, 1) if self._ramps else 1
        self.position.rate_factor = self._factor * ramp

    def _request_samples(self) -> None:
        """Asks for enough samples to last until a few more rounds have ended."""
        if self._peer and self._stock.is_used:
            tally, seconds = self.tally, _STOCK_ROUNDS * self._peer.seconds_per_round
            steps = math.ceil(seconds / tally.step_seconds) if tally.step_seconds else 0
            steps = min(steps + _MIN_STOCK_STEPS, _MAX_STOCK_STEPS)
            self._peer.grants.requested = self._stock.taken + steps * tally.samples_per_step

    # The host's ranks

    def _from_first(self, message: Mapping[str, Any]) -> Any:
        return _state_tree.broadcast(message, 0, self._group) if self._group else message

    def _wait(self, event: threading.Event | None) -> None:
        """Waits on all ranks for the first rank's ``event``, for longer than the group would."""
        started, is_set = time.perf_counter(), False
        while not is_set:
            is_set = event is not None and event.wait(1)
            if self._group:
                is_set = bool(self._group.broadcast(np.array(is_set), 0))
        self.wait_seconds += time.perf_counter() - started
        self.tally.mark_active()

    @contextlib.contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        """Surrounds the first rank's own work, for which the others must not wait in vain."""
        try:
            yield
        except Exception as error:
            self._from_first({"error": str(error)})
            raise
        self._raise_if_failed(self._from_first({"error": None})["error"])

    def _raise_if_failed(self, message: str | None) -> None:
        if message is not None:
            raise (self._peer and self._peer.error) or Error(f"this host's first rank: {message}")

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        device = next(iter(self._model.trained.values())).device.type
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(device, enabled=False):
            yield
