"""The base of ``CollaborativeOptimizer`` and ``LocalSteps``."""

import abc
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from thinwire._codec.policies import Policy
from thinwire.swarm import RoundReport, Swarm, Version
from thinwire.torch._loads import LoadDetector
from thinwire.torch._model_search import find_models
from thinwire.torch._swarm import named_tensors, versioning
from thinwire.torch._swarm.averaged_buffers import AveragedBuffers
from thinwire.torch._swarm.checkpointable import FIXED_PARAMETERS_ERROR, CheckpointableOptimizer
from thinwire.torch._swarm.fixed_group import FixedGroup
from thinwire.torch._swarm.key_claim import KeyClaim
from thinwire.torch._swarm.named_tensors import NamedTensors
from thinwire.torch._swarm.policies import for_updates, with_exact_internals
from thinwire.torch._swarm.provenance import Provenance
from thinwire.torch._swarm.replica import Replica, RoundOutcome
from thinwire.torch._swarm.replicated_state import ReplicatedState
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._swarm.untrained_parameters import UntrainedParameters
from thinwire.torch._swarm.versioning import Origin
from thinwire.torch._swarm.zero_rows import ZeroRows, restore_zeros
from thinwire.torch._tensors import checksums, upcast_copy

_log = logging.getLogger("thinwire")
_Self = TypeVar("_Self", bound="RoundOptimizer")


class RoundInFlight(NamedTuple):
    """A round that has begun: its handle, its tensors, and this peer's weight in it."""

    round: Any
    tensors: RoundTensors
    weight: float


class _Weights(NamedTuple):
    """Host copies of a model's trained parameters and buffers."""

    parameters: NamedTensors
    buffers: NamedTensors


class RoundOptimizer(CheckpointableOptimizer):
    """Wraps an optimizer whose replicas advance together, one round at a time.

    This class runs the rounds, saves and loads checkpoints, and shares the state with peers that
    are behind. When the user loads weights, it gives them a version that decides whether they
    replace the other peers' weights or yield to them. A subclass sets ``_peers``, and defines what
    a round averages.
    """

    _peers: ReplicatedState | FixedGroup

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None,
        extra_tensors: named_tensors.ExtraTensors | None,
        *,
        parameters: NamedTensors | None = None,
        models: Sequence[torch.nn.Module] | None = None,
    ) -> None:
        """``parameters`` are averaged even if frozen. By default they are the optimizer's."""
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TypeError(
                "scheduler= is stepped without a metric: make ReduceLROnPlateau on this optimizer "
                "instead, and step it yourself"
            )
        self._parameters = parameters or named_tensors.optimizer_parameters(optimizer)
        super().__init__(optimizer)
        self.scheduler = scheduler
        self.last_round: RoundReport | None = None
        """In a swarm, the report of the last round that this peer applied."""
        self._trained = parameters or {
            name: p for name, p in self._parameters.items() if p.requires_grad
        }
        self._shard = named_tensors.describe_shard(self._parameters.values())
        if models is None:
            models = find_models(list(self._parameters.values()))
        self._models = models
        self._buffers = AveragedBuffers(self._parameters, models, extra_tensors)
        self._untrained = UntrainedParameters(self._parameters, self._trained, models)
        self._in_flight: RoundInFlight | None = None

        self._load_detector = LoadDetector(
            lambda: [*self._parameters.values(), *self._untrained.tensors().values()]
        )
        self._provenance = Provenance(Origin.JOINED, self._digest_of_weights())
        self._has_history = False  # Whether this peer has taken a step or resumed.
        # Whether the user expects this peer's weights to prevail, so that replacing them deserves a
        # warning.
        self._has_unshared_load = False
        # The caller's weights, if another peer's state replaced them before the first step. They
        # are restored if a checkpoint that is loaded afterwards prevails.
        self._overwritten_weights: _Weights | None = None
        # The checksums of a checkpoint's weights, if the model held other weights when the
        # checkpoint was loaded. The user may still load the model.
        self._expected_checksums: list[int] | None = None
        self._expected_untrained: Mapping[str, int] = {}

    def finish(self) -> bool:
        """Wait for the round that is running in the background, if any, and apply its result.

        Returns:
            Whether the shared state has advanced.

        Raises:
            thinwire.Error: The round failed. Its steps or gradients are kept for the next round.
        """
        with self._unproxied._writing_parameters() as before:
            self._unproxied._finish_round()
        return bool(self._peers.version != before)

    def close(self) -> None:
        """Finish the round in flight, and stop taking part. The swarm or group stays open.

        Raises:
            thinwire.Error: The round failed. The optimizer is closed all the same.
        """
        try:
            if self._in_flight is not None:
                self.finish()
        finally:
            self._leave()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close() if error_type is None else self._leave()

    # Methods that each subclass defines

    @abc.abstractmethod
    def _collect_tensors(self, rounds: int, *, overlapped: bool = False) -> RoundTensors:
        """Builds the tensors of the round after ``rounds`` earlier rounds. It changes no state."""

    @abc.abstractmethod
    def _apply(self, tensors: RoundTensors, usable: bool) -> None:
        """Applies a finished round. ``usable`` says whether the tensors hold means."""

    def _replay(self, tensors: RoundTensors, usable: bool) -> None:
        """Applies a round that happened during a download."""
        self._apply(tensors, usable)

    @abc.abstractmethod
    def _restore_contribution(self, pending: RoundInFlight) -> None:
        """Keeps this peer's contribution to a failed round for the next round."""

    @abc.abstractmethod
    def _reset_to_model(self) -> None:
        """Makes the model's current weights the shared weights, and drops unsent progress."""

    @abc.abstractmethod
    def _shared_state(self) -> dict[str, Any]:
        """The state to send to a peer that is behind."""

    @abc.abstractmethod
    def _load_shared_state(self, state: Mapping[str, Any]) -> None:
        """Loads another peer's ``_shared_state``."""

    @abc.abstractmethod
    def _local_state(self) -> dict[str, Any]:
        """The subclass's entries in a checkpoint."""

    @abc.abstractmethod
    def _check_state(self, state: Mapping[str, Any]) -> None:
        """Raises if a checkpoint does not fit, before anything is overwritten."""

    @abc.abstractmethod
    def _load_local_state(self, state: Mapping[str, Any]) -> None:
        """Loads the entries of ``_local_state`` from a checkpoint."""

    # Rounds

    def _make_replica(
        self, shared: NamedTensors, codec: Policy, options: dict[str, Any], prefix: str = ""
    ) -> Replica:
        """Builds the ``Replica``, and restricts the ``reply_codec`` in ``options`` to updates."""
        codec = with_exact_internals(codec)
        if (reply := options.get("reply_codec")) is not None:
            reply = options["reply_codec"] = for_updates(reply)
        self._zero_rows = ZeroRows([codec, reply], prefix)
        state = self._shared_state, self._load_shared_state, self._current_provenance
        return Replica(shared, self._untrained, codec, *state, self._round_tensors, self._replay)

    def _submit_round(self, weight: float, *, overlapped: bool, final: bool = False) -> None:
        tensors = self._round_tensors(self._peers.version.step, overlapped=overlapped)
        self._in_flight = RoundInFlight(
            self._peers.start(tensors, weight, final=final), tensors, weight
        )

    def _round_tensors(self, rounds: int, *, overlapped: bool = False) -> RoundTensors:
        self._zero_rows.add_flags(tensors := self._collect_tensors(rounds, overlapped=overlapped))
        return tensors

    def _join_swarm(
        self, swarm: Swarm, key: str, replica: Replica, state_codec: Policy, **options: Any
    ) -> None:
        key = f"{key}, shard {self._shard}" if self._shard else key
        claim = KeyClaim(swarm, key, self._parameters.values(), self._leave)
        self._peers = peers = ReplicatedState(swarm, claim, replica, options)
        try:
            self._provenance.origin = origin = peers.find_origin()
            self._provenance.peers = [peer.id for peer in swarm.peers()]
            # A founder does not expect its weights to be replaced by a download.
            self._has_unshared_load = origin == Origin.FOUNDER
            peers.join(state_codec)
            # Nor does the first peer to use the key, unless joining has replaced its weights.
            self._has_unshared_load = self._overwritten_weights is None and origin > Origin.JOINED
        except BaseException:
            peers.close()
            raise

    def _finish_round(self) -> RoundOutcome:
        """Waits for the round in flight and applies it, or catches up if this peer is behind."""
        if (pending := self._in_flight) is None:
            return RoundOutcome()
        outcome = RoundOutcome()
        try:
            outcome = self._wait_for(pending)
        finally:
            if pending.round.done():  # Otherwise Ctrl-C has left the round running.
                self._in_flight = None
                if outcome.version is None:
                    self._restore_contribution(pending)
        if outcome.version is not None:
            with self._peers.lock, torch.no_grad():
                if outcome.usable:
                    restore_zeros(pending.tensors)
                self._apply(pending.tensors, outcome.usable)
                self._peers.advance(outcome.version)
            self.last_round, self._has_unshared_load = outcome.report, False
        elif outcome.behind:
            self._peers.catch_up()
        return outcome

    def _wait_for(self, pending: RoundInFlight) -> RoundOutcome:
        return self._peers.wait(pending.round)

    def _ready_for_round(self) -> bool:
        """Whether a round can begin. A peer that is behind catches up, and returns false."""
        return not self._in_flight and not (self._peers.is_behind() and self._peers.catch_up())

    def _leave(self) -> None:
        if self._in_flight is not None:
            self._in_flight.round.cancel()
        self._in_flight = None
        self._peers.close()

    # Weights that the caller loads

    @contextlib.contextmanager
    def _writing_parameters(self, *, stepping: bool = False) -> Iterator[Version]:
        """Surrounds the optimizer's own writes to the parameters, so that none counts as a load.

        It first publishes any weights that the caller has loaded. It yields the version from before
        the writes.
        """
        self._begin_writing(stepping=stepping)
        try:
            yield self._peers.version
        finally:
            self._load_detector.mark()

    def _begin_writing(self, *, stepping: bool) -> None:
        if stepping:
            self._check_parameters()
        self._detect_load()
        if stepping:
            with self._peers.lock:
                self._load_detector.count_step()
            self._has_history, self._overwritten_weights = True, None
            self._untrained.replaced.clear()

    def _detect_load(self) -> None:
        if self._expected_checksums is not None or self._load_detector.detect():
            self._publish_load()

    def _publish_load(self, other_state: int = 0) -> None:
        """Makes the model's current weights this peer's state, under a new version.

        The version decides whether other peers take this state or replace it. ``other_state`` is a
        digest of anything else that has been loaded.
        """
        expected, self._expected_checksums = self._expected_checksums, None
        self._finish_keeping_weights()
        sums, version = checksums(self._parameters.values()), self._peers.version
        untrained = self._untrained.checksums()
        contents = versioning.digest(
            [versioning.contents_of(version), sums, untrained, other_state]
        )
        with self._peers.lock:
            if sums != expected:
                self._reset_to_model()
                # The checkpoint's weights were not loaded, so yield to a peer that has them.
                if expected is not None:
                    version = versioning.just_below(version, contents)
                    self._provenance.weights = None
                # Weights loaded before the first step yield to a run that has had a round.
                elif not self._has_history:
                    version = versioning.initial(Origin.LOADED, contents)
                    self._provenance = Provenance(Origin.LOADED, self._digest_of_weights())
                else:
                    # Loading the weights may have taken so long that other peers have advanced.
                    if not self._load_detector.before_training:
                        version = self._peers.latest_version()
                    version = versioning.just_above(version, contents)
                    self._provenance.origin = Origin.TRAINED
            elif self._untrained.differ_from(self._expected_untrained):
                version = versioning.just_below(version, contents)
            self._buffers.mark()
            self._peers.advance(version)
        self._has_unshared_load, self._overwritten_weights = True, None

    def _has_unpublished_load(self) -> bool:
        """Whether weights have been loaded before the first step, and have no version yet."""
        return (
            self._load_detector.before_training
            and not self._has_history
            and self._load_detector.detect()
        )

    def _current_provenance(self) -> Provenance:
        if self._has_unpublished_load():
            return Provenance(Origin.LOADED, self._digest_of_weights())
        return self._provenance

    def _digest_of_weights(self) -> int:
        return versioning.digest([checksums(self._trained.values()), self._untrained.checksums()])

    def _finish_keeping_weights(self) -> None:
        """Finishes the round in flight without changing the weights that the caller has loaded."""
        if self._in_flight is not None:
            loaded = self._copy_weights()
            try:
                self._finish_round()
            finally:
                self._restore_weights(loaded)

    # Checkpoints

    def _save(self) -> dict[str, Any]:
        # Weights that are swapped in for saving, such as an EMA, may be swapped out before the next
        # step. So they are not published as a load.
        between_steps = self._in_flight is None and not self._load_detector.before_training
        if not (swapped := between_steps and self._load_detector.detect(record=False)):
            self.finish()
        return self._local_state() | {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler_state(),
            "peers": self._peers.state_dict(),
            "checksums": [] if swapped else checksums(self._parameters.values()),
            "untrained": self._untrained.checksums(),
            "initial_weights": self._provenance.weights,
            "touched": dict(self._zero_rows.ever_nonzero),
            "varying": list(self._buffers.varying),
        }

    def _load(self, state: Mapping[str, Any], residuals: bool) -> None:
        self._check_state(state)
        version = self._peers.saved_version(state["peers"])
        self._finish_keeping_weights()
        if not self._prefers_download(version, state):
            self._resume(state, version, residuals)

    def _load_inner(self, state: Mapping[str, Any]) -> None:
        self.finish()
        with self._peers.lock:
            self.optimizer.load_state_dict(dict(state))

    def _prefers_download(self, version: Version, state: Mapping[str, Any]) -> bool:
        """Whether to keep the state that was downloaded on joining, instead of a checkpoint.

        If the checkpoint prevails, the model gets back the weights that the download replaced.
        """
        if self._overwritten_weights is None or self._load_detector.detect():
            self._overwritten_weights = None
            return False
        in_swarm, current = isinstance(self._peers, ReplicatedState), self._peers.version
        saved_checksums = dict(zip(self._parameters, state.get("checksums", ()), strict=False))
        weights_match = checksums(self._overwritten_weights.parameters.values()) == [
            *map(saved_checksums.get, self._trained)
        ]
        if (
            in_swarm
            and version < current
            and not _provenance_of(state).outranks(self._provenance, None)
        ):
            _log.warning("the run is ahead of the checkpoint, so this peer keeps the run's state")
            return True
        if in_swarm and version == current and not weights_match:
            return True
        if in_swarm or weights_match:
            with self._peers.lock:
                self._peers.withhold_state()
                self._restore_weights(self._overwritten_weights)
            self._overwritten_weights = None
        return False

    def _resume(self, state: Mapping[str, Any], version: Version, residuals: bool) -> None:
        """Loads a checkpoint. The state is withheld from peers until the weights are there too."""
        with self._peers.lock:
            self._peers.load_codecs(state["peers"], residuals)
            self.optimizer.load_state_dict(state["optimizer"])
            self._load_scheduler_state(state["scheduler"])
            self._load_local_state(state)
            self._zero_rows.ever_nonzero = dict(state.get("touched", {})) if residuals else {}
            self._buffers.varying = list(state.get("varying", self._buffers.varying))
            self._buffers.mark()
            self._peers.resume(version)
            self._provenance = _provenance_of(state)
            self._load_detector.reset()
            self._has_history = self._has_unshared_load = True
            sums = checksums(self._parameters.values())
            expected = state.get("checksums", sums)
            self._expected_untrained = state.get("untrained", {})
            if expected == sums and not self._untrained.differ_from(self._expected_untrained):
                self._expected_checksums = None
                self._peers.advance(self._peers.version)
            else:
                self._expected_checksums = expected
                self._peers.withhold_state()

    def _copy_weights(self) -> _Weights:
        """Copies the weights to the host. Untrained ones are copied only once they are replaced."""
        self._untrained.replaced.clear()
        return _Weights(*map(named_tensors.copy_to_host, (self._trained, self._buffers.tensors())))

    def _restore_weights(self, weights: _Weights) -> None:
        named_tensors.overwrite(self._trained, weights.parameters)
        self._buffers.overwrite(weights.buffers)
        self._untrained.restore()

    # State for other peers

    def _shared_model_state(
        self, shared: NamedTensors, optimizer: torch.optim.Optimizer | None
    ) -> dict[str, Any]:
        # Weights loaded before the first step are offered at once, as that step may be far off.
        if self._has_unpublished_load():
            shared = {name: upcast_copy(self._parameters[name]) for name in shared}
        return {
            "parameters": named_tensors.views(self._trained) | shared,
            "untrained": self._untrained.digests(),
            "extras": self._buffers.tensors(),
            "varying": self._buffers.varying,
            "optimizer": optimizer.state_dict() if optimizer else None,
            # In a fixed group each rank keeps its own scheduler, whose state need not be
            # JSON-serializable.
            "scheduler": self._scheduler_state()
            if isinstance(self._peers, ReplicatedState)
            else None,
        }

    def _load_shared_model(
        self, state: Mapping[str, Any], optimizer: torch.optim.Optimizer | None
    ) -> NamedTensors:
        """Loads another peer's state, and returns its trained parameters in the dtype sent."""
        received = state["parameters"]
        named_tensors.check_shapes(self._trained, received)
        self._buffers.check_shapes(state["extras"])
        if self._has_unshared_load:
            _log.warning(
                "another peer's state prevails over the weights that this one was given. To "
                "replace a run's weights, load them on one of its peers between two steps"
            )
        if not self._has_history and self._overwritten_weights is None:
            self._overwritten_weights = self._copy_weights()
        self._untrained.load(state)
        if optimizer:
            optimizer.load_state_dict(state["optimizer"])
        self._load_scheduler_state(state["scheduler"])
        named_tensors.overwrite(self._trained, received)
        self._buffers.overwrite(state["extras"])
        self._buffers.varying, self._has_unshared_load = list(state["varying"]), False
        if "provenance" in state:  # A fixed group sends no provenance.
            own, self._provenance = self._provenance, Provenance.from_json(state["provenance"])
            if self._has_history and len({own.weights, self._provenance.weights} - {None}) > 1:
                _log.warning("this peer drops its training for a run that began from other weights")
        self._load_detector.mark()
        return dict(zip(self._trained, received.values(), strict=True))

    def _check_parameters(self) -> None:
        flags = [p.requires_grad for group in self.param_groups for p in group["params"]]
        if flags != [name in self._trained for name in self._parameters]:
            raise ValueError(FIXED_PARAMETERS_ERROR)

    def _scheduler_state(self) -> Any:
        return None if self.scheduler is None else self.scheduler.state_dict()

    def _load_scheduler_state(self, state: Any) -> None:
        if self.scheduler is not None and state is not None:
            self.scheduler.load_state_dict(state)
            for group, rate in zip(self.param_groups, self.scheduler.get_last_lr(), strict=True):
                group["lr"] = rate


def _provenance_of(checkpoint: Mapping[str, Any]) -> Provenance:
    return Provenance(Origin.TRAINED, checkpoint.get("initial_weights"))
