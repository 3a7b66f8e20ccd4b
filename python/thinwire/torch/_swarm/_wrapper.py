"""What the optimizers that wrap another have in common: rounds, and whose weights prevail."""

import abc
import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from thinwire._codec.policies import Policy
from thinwire.swarm import RoundReport, Swarm, Version
from thinwire.torch._loads import LoadDetector
from thinwire.torch._model_search import models_of
from thinwire.torch._swarm import _tensors, _versions
from thinwire.torch._swarm._buffers import AveragedBuffers
from thinwire.torch._swarm._copies import Copies
from thinwire.torch._swarm._facade import FIXED_PARAMETERS, Facade
from thinwire.torch._swarm._fixed import FixedGroup
from thinwire.torch._swarm._keys import Claim
from thinwire.torch._swarm._lockstep import Lockstep
from thinwire.torch._swarm._policies import for_updates, sparing_internals
from thinwire.torch._swarm._provenance import Provenance
from thinwire.torch._swarm._replica import Outcome, Replica
from thinwire.torch._swarm._tensors import Named
from thinwire.torch._swarm._untrained import UntrainedParameters
from thinwire.torch._swarm._versions import Origin
from thinwire.torch._swarm._zero_rows import ZeroRows, restore_zeros
from thinwire.torch._tensors import checksums, widened

_log = logging.getLogger("thinwire")
_Self = TypeVar("_Self", bound="Wrapper")


class Running(NamedTuple):
    round: Any
    copies: Copies
    weight: float


class _Weights(NamedTuple):
    parameters: Named
    buffers: Named


class Wrapper(Facade):
    _peers: Lockstep | FixedGroup

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None,
        extra_tensors: _tensors.Extras | None,
    ) -> None:
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError(
                "scheduler= is stepped without a metric: make ReduceLROnPlateau on this optimizer "
                "instead, and step it yourself"
            )
        self._parameters = _tensors.parameters_of(optimizer)
        super().__init__(optimizer)
        self.scheduler = scheduler
        self.last_round: RoundReport | None = None
        """In a swarm, the report of the last round that this peer applied."""
        self._trained = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._shard = _tensors.shard_of(self._parameters.values())
        models = models_of(list(self._parameters.values()))
        self._buffers = AveragedBuffers(self._parameters, models, extra_tensors)
        self._untrained = UntrainedParameters(self._parameters, self._trained, models)
        self._running: Running | None = None

        self._loads = LoadDetector(
            lambda: [*self._parameters.values(), *self._untrained.tensors().values()]
        )
        self._provenance = Provenance(Origin.JOINED, self._digest_of_weights())
        self._has_history = False  # Whether this peer has taken a step or resumed.
        self._has_unshared_load = False
        # The caller's weights, if another peer's replaced them on entry. A checkpoint needs them.
        self._displaced: _Weights | None = None
        # The checksums of a checkpoint's weights, if the model lacked them when it was loaded.
        self._expected: list[int] | None = None
        self._expected_untrained: Mapping[str, int] = {}

    def finish(self) -> bool:
        """Wait for a round that runs in the background, and apply it.

        Returns:
            Whether the shared state has moved on.

        Raises:
            thinwire.Error: The round failed. Its steps or gradients are kept for the next.
        """
        with self._original._updating() as before:
            self._original._finish()
        return bool(self._peers.version != before)

    def close(self) -> None:
        """Finish, and stop taking part. The swarm or group stays open."""
        try:
            if self._running is not None:
                self.finish()
        finally:
            self._leave()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close() if error_type is None else self._leave()

    # What each optimizer defines

    @abc.abstractmethod
    def _copies(self, rounds: int, *, moving: bool = False) -> Copies:
        """The tensors of the round that follows ``rounds`` others. It changes nothing."""

    @abc.abstractmethod
    def _apply(self, copies: Copies, usable: bool) -> None: ...

    def _replay(self, copies: Copies, usable: bool) -> None:
        """Applies a round that went by during a download."""
        self._apply(copies, usable)

    @abc.abstractmethod
    def _take_back(self, running: Running) -> None:
        """Keeps what went into a round that has failed, for the next."""

    @abc.abstractmethod
    def _rebase(self) -> None:
        """Makes the model's weights the common ones, and drops unsent progress."""

    @abc.abstractmethod
    def _share(self) -> dict[str, Any]:
        """The state for another peer."""

    @abc.abstractmethod
    def _take(self, state: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def _own_state(self) -> dict[str, Any]:
        """A checkpoint's entries for this kind of optimizer."""

    @abc.abstractmethod
    def _check_state(self, state: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def _load_own_state(self, state: Mapping[str, Any]) -> None: ...

    # Rounds

    def _replica(
        self, common: Named, codec: Policy, options: dict[str, Any], prefix: str = ""
    ) -> Replica:
        """It also keeps the ``reply_codec`` in ``options`` to the updates."""
        codec = sparing_internals(codec)
        if (reply := options.get("reply_codec")) is not None:
            reply = options["reply_codec"] = for_updates(reply)
        self._zeros = ZeroRows([codec, reply], prefix)
        state = self._share, self._take, self._current_provenance
        return Replica(common, self._untrained, codec, *state, self._round, self._replay)

    def _begin_round(self, weight: float, *, moving: bool, final: bool = False) -> None:
        copies = self._round(self._peers.version.step, moving=moving)
        self._running = Running(self._peers.start(copies, weight, final=final), copies, weight)

    def _round(self, rounds: int, *, moving: bool = False) -> Copies:
        self._zeros.add_flags(copies := self._copies(rounds, moving=moving))
        return copies

    def _enter_swarm(
        self, swarm: Swarm, key: str, replica: Replica, state_codec: Policy, **options: Any
    ) -> None:
        key = f"{key}, shard {self._shard}" if self._shard else key
        claim = Claim(swarm, key, self._parameters.values(), self._leave)
        self._peers = peers = Lockstep(swarm, claim, replica, options)
        try:
            self._provenance.origin = origin = peers.find_origin()
            self._provenance.peers = [peer.id for peer in swarm.peers()]
            self._has_unshared_load = origin == Origin.FOUNDER  # It does not expect a download.
            peers.enter(state_codec)
            # Nor does a peer that has found none ahead of it.
            self._has_unshared_load = self._displaced is None and origin > Origin.JOINED
        except BaseException:
            peers.close()
            raise

    def _finish(self) -> Outcome:
        if (running := self._running) is None:
            return Outcome()
        outcome = Outcome()
        try:
            outcome = self._peers.wait(running.round)
        finally:
            if running.round.done():  # Otherwise Ctrl-C has left it running.
                self._running = None
                if outcome.version is None:
                    self._take_back(running)
        if outcome.version is not None:
            with self._peers.lock, torch.no_grad():
                if outcome.usable:
                    restore_zeros(running.copies)
                self._apply(running.copies, outcome.usable)
                self._peers.advance(outcome.version)
            self.last_round, self._has_unshared_load = outcome.report, False
        elif outcome.behind:
            self._peers.catch_up()
        return outcome

    def _is_free(self) -> bool:
        """Whether a round could begin. A peer that is behind catches up instead."""
        return not self._running and not (self._peers.behind() and self._peers.catch_up())

    def _leave(self) -> None:
        if self._running is not None:
            self._running.round.cancel()
        self._running = None
        self._peers.close()

    # Weights that the caller loads

    @contextlib.contextmanager
    def _updating(self, *, stepping: bool = False) -> Iterator[Version]:
        """Surrounds every write to the parameters. It yields the version from before."""
        if stepping:
            self._check_parameters()
        self._notice_load()
        if stepping:
            with self._peers.lock:
                self._loads.count_step()
            self._has_history, self._displaced = True, None
            self._untrained.replaced.clear()
        try:
            yield self._peers.version
        finally:
            self._loads.mark()

    def _notice_load(self) -> None:
        if self._expected is not None or self._loads.check():
            self._publish_load()

    def _publish_load(self, other_state: int = 0) -> None:
        """Makes the model's weights this peer's state, under a version that says who else takes it.

        ``other_state`` is a digest of whatever else has been loaded.
        """
        expected, self._expected = self._expected, None
        self._finish_aside()
        sums, version = checksums(self._parameters.values()), self._peers.version
        untrained = self._untrained.checksums()
        contents = _versions.digest([_versions.contents_of(version), sums, untrained, other_state])
        with self._peers.lock:
            if sums != expected:
                self._rebase()
                if expected is not None:  # A peer that has the checkpoint's weights prevails.
                    version = _versions.just_below(version, contents)
                    self._provenance.weights = None
                elif not self._has_history:  # These yield to a run under way.
                    version = _versions.initial(Origin.LOADED, contents)
                    self._provenance = Provenance(Origin.LOADED, self._digest_of_weights())
                else:
                    # Reading the weights may have taken so long that the others have gone on.
                    if not self._loads.before_training:
                        version = self._peers.latest_round()
                    version = _versions.just_above(version, contents)
                    self._provenance.origin = Origin.TRAINED
            elif self._untrained.differ_from(self._expected_untrained):
                version = _versions.just_below(version, contents)
            self._buffers.mark()
            self._peers.advance(version)
        self._has_unshared_load, self._displaced = True, None

    def _has_unpublished_load(self) -> bool:
        return self._loads.before_training and not self._has_history and self._loads.check()

    def _current_provenance(self) -> Provenance:
        if self._has_unpublished_load():
            return Provenance(Origin.LOADED, self._digest_of_weights())
        return self._provenance

    def _digest_of_weights(self) -> int:
        return _versions.digest([checksums(self._trained.values()), self._untrained.checksums()])

    def _finish_aside(self) -> None:
        """Finishes a running round without touching the weights that the caller has loaded."""
        if self._running is not None:
            loaded = self._copy_weights()
            try:
                self._finish()
            finally:
                self._restore_weights(loaded)

    # Checkpoints

    def _save(self) -> dict[str, Any]:
        # Weights that are swapped in for saving, such as an EMA, may be gone by the next step.
        between_steps = self._running is None and not self._loads.before_training
        if not (swapped := between_steps and self._loads.check(record=False)):
            self.finish()
        return self._own_state() | {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._schedule(),
            "peers": self._peers.state_dict(),
            "checksums": [] if swapped else checksums(self._parameters.values()),
            "untrained": self._untrained.checksums(),
            "initial_weights": self._provenance.weights,
            "touched": dict(self._zeros.touched),
            "varying": list(self._buffers.varying),
        }

    def _load(self, state: Mapping[str, Any], residuals: bool) -> None:
        self._check_state(state)
        version = self._peers.version_in(state["peers"])
        self._finish_aside()
        if not self._keeps_download(version, state):
            self._resume(state, version, residuals)

    def _load_inner(self, state: Mapping[str, Any]) -> None:
        self.finish()
        with self._peers.lock:
            self.optimizer.load_state_dict(dict(state))

    def _keeps_download(self, version: Version, state: Mapping[str, Any]) -> bool:
        """Chooses between a checkpoint and the state that replaced the caller's weights on entry.

        If the checkpoint prevails, the caller gets its weights back.
        """
        if self._displaced is None or self._loads.check():
            self._displaced = None
            return False
        in_swarm, current = isinstance(self._peers, Lockstep), self._peers.version
        by_name = dict(zip(self._parameters, state.get("checksums", ()), strict=False))
        fitting = checksums(self._displaced.parameters.values()) == [
            *map(by_name.get, self._trained)
        ]
        if (
            in_swarm
            and version < current
            and not _provenance_of(state).outranks(self._provenance, None)
        ):
            _log.warning("the run is ahead of the checkpoint, so this peer keeps the run's state")
            return True
        if in_swarm and version == current and not fitting:
            return True
        if in_swarm or fitting:
            with self._peers.lock:
                self._peers.hide()
                self._restore_weights(self._displaced)
            self._displaced = None
        return False

    def _resume(self, state: Mapping[str, Any], version: Version, residuals: bool) -> None:
        with self._peers.lock:
            self._peers.load_codecs(state["peers"], residuals)
            self.optimizer.load_state_dict(state["optimizer"])
            self._load_schedule(state["scheduler"])
            self._load_own_state(state)
            self._zeros.touched = dict(state.get("touched", {})) if residuals else {}
            self._buffers.varying = list(state.get("varying", self._buffers.varying))
            self._buffers.mark()
            self._peers.resume(version)
            self._provenance = _provenance_of(state)
            self._loads.reset()
            self._has_history = self._has_unshared_load = True
            sums = checksums(self._parameters.values())
            expected = state.get("checksums", sums)
            self._expected_untrained = state.get("untrained", {})
            if expected == sums and not self._untrained.differ_from(self._expected_untrained):
                self._expected = None
                self._peers.advance(self._peers.version)
            else:
                self._expected = expected
                self._peers.hide()

    def _copy_weights(self) -> _Weights:
        """Untrained parameters are copied only if a download replaces them."""
        self._untrained.replaced.clear()
        return _Weights(*map(_tensors.on_host, (self._trained, self._buffers.tensors())))

    def _restore_weights(self, weights: _Weights) -> None:
        _tensors.overwrite(self._trained, weights.parameters)
        self._buffers.overwrite(weights.buffers)
        self._untrained.restore()

    # State for other peers

    def _share_model(self, common: Named, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        # Weights loaded before the first step are offered at once, as that step may be far off.
        if self._has_unpublished_load():
            common = {name: widened(self._parameters[name]) for name in common}
        return {
            "parameters": _tensors.views(self._trained) | common,
            "untrained": self._untrained.digests(),
            "extras": self._buffers.tensors(),
            "varying": self._buffers.varying,
            "optimizer": optimizer.state_dict(),
            # In a fixed group each rank has its own, which need not be fit for JSON.
            "scheduler": self._schedule() if isinstance(self._peers, Lockstep) else None,
        }

    def _take_model(self, state: Mapping[str, Any], optimizer: torch.optim.Optimizer) -> Named:
        """Loads a donor's state, and returns its trained parameters in their full width."""
        given = state["parameters"]
        _tensors.check_fit(self._trained, given)
        self._buffers.check_fit(state["extras"])
        if self._has_unshared_load:
            _log.warning(
                "another peer's state prevails over the weights that this one was given. To "
                "replace a run's weights, load them on one of its peers between two steps"
            )
        if not self._has_history and self._displaced is None:
            self._displaced = self._copy_weights()
        self._untrained.take(state)
        optimizer.load_state_dict(state["optimizer"])
        self._load_schedule(state["scheduler"])
        _tensors.overwrite(self._trained, given)
        self._buffers.overwrite(state["extras"])
        self._buffers.varying, self._has_unshared_load = list(state["varying"]), False
        if "provenance" in state:  # A fixed group has no use for it.
            own, self._provenance = self._provenance, Provenance.from_json(state["provenance"])
            if self._has_history and len({own.weights, self._provenance.weights} - {None}) > 1:
                _log.warning("this peer drops its training for a run that began from other weights")
        self._loads.mark()
        return dict(zip(self._trained, given.values(), strict=True))

    def _check_parameters(self) -> None:
        flags = [p.requires_grad for group in self.param_groups for p in group["params"]]
        if flags != [name in self._trained for name in self._parameters]:
            raise ValueError(FIXED_PARAMETERS)

    def _schedule(self) -> Any:
        return None if self.scheduler is None else self.scheduler.state_dict()

    def _load_schedule(self, state: Any) -> None:
        if self.scheduler is not None and state is not None:
            self.scheduler.load_state_dict(state)
            for group, rate in zip(self.param_groups, self.scheduler.get_last_lr(), strict=True):
                group["lr"] = rate


def _provenance_of(checkpoint: Mapping[str, Any]) -> Provenance:
    return Provenance(Origin.TRAINED, checkpoint.get("initial_weights"))
