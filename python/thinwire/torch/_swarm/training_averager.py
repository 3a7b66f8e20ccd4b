"""Averages an optimizer's tensors with other peers whenever the caller asks."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from thinwire._base.arguments import check_options
from thinwire._codec.policies import Policy
from thinwire.swarm import PendingRound, Progress, RoundReport, Swarm, Version
from thinwire.torch._hooks import Hook
from thinwire.torch._model_search import find_models
from thinwire.torch._swarm import named_tensors, versioning
from thinwire.torch._swarm.averaged_buffers import AveragedBuffers
from thinwire.torch._swarm.key_claim import KeyClaim
from thinwire.torch._swarm.named_tensors import ExtraTensors
from thinwire.torch._swarm.optimizer_statistics import get_statistics
from thinwire.torch._swarm.policies import for_roles, with_exact_internals
from thinwire.torch._swarm.replicated_state import ROUND_OPTIONS
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._swarm.state_transfer import StateTransfer
from thinwire.torch._swarm.untrained_parameters import UntrainedParameters
from thinwire.torch._swarm.zero_rows import ZeroRows, restore_zeros
from thinwire.torch._tensors import refuse_dtensors, upcast_copy

_ROUND_OPTIONS = (*ROUND_OPTIONS, "reply", "group_size", "alpha", "note")


class TrainingAverager:
    """Averages parameters, gradients, optimizer statistics and extra tensors in a swarm.

    Peers train independently, and call ``step`` whenever they want to average.

    Snapshots for peers that download the state are taken on another thread, with ``lock`` held.
    Hold ``lock`` around the optimizer's step, or a snapshot may mix tensors from before and after
    the step.

    Args:
        optimizer: The optimizer whose tensors are averaged. The caller steps it.
        swarm: The swarm to average in.
        parameters: Whether to average the parameters that require gradients.
        gradients: Whether to average their gradients.
        statistics: The entries of the optimizer's state to average, such as ``"exp_avg"``.
        extra_tensors: Other tensors to average, as a list or a map by name. By default the model's
            buffers are averaged, exactly.
        codec: The codec for parameters and gradients. A policy is asked about the statistics and
            extra tensors too.
        state_codec: The codec for the parameters that other peers download. A policy is asked about
            every tensor.
        key: Peers with the same key average together. A key that is already in use on this peer
            gets a number, as in ``"averager 2"``.
        **options: ``min_group_size``, ``quorum``, ``matchmaking_time``, ``timeout``,
            ``reply_codec``, ``part_bytes``, ``reply``, ``group_size``, ``alpha`` and ``note``, as
            in ``Swarm.average``.

    Attributes:
        optimizer: The optimizer that was passed in.
        lock: A reentrant lock that is held while the averager reads or writes the tensors.
        steps: The number of rounds that this peer's state has been through.

    Raises:
        TypeError: An argument has the wrong type, an option is unknown, or a parameter is a
            DTensor.
        ValueError: The optimizer keeps no such statistic, or an extra tensor has the name of a
            parameter.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        swarm: Swarm,
        *,
        parameters: bool = True,
        gradients: bool = False,
        statistics: Sequence[str] = (),
        extra_tensors: ExtraTensors | None = None,
        codec: Policy = "none",
        state_codec: Policy = "none",
        key: str = "averager",
        **options: Any,
    ) -> None:
        check_options(options, _ROUND_OPTIONS, type(self))
        self.optimizer = optimizer
        self.lock = threading.RLock()
        self.steps = 0
        """The number of rounds that this peer's state has been through."""
        self._swarm, self._options = swarm, options
        self._codec = with_exact_internals(for_roles(codec, "parameter", "gradient"))
        if (reply := options.get("reply_codec")) is not None:
            options["reply_codec"] = with_exact_internals(reply)
        # With reply="difference", a small mean would be rounded to zero in bfloat16.
        self._zero_rows = ZeroRows([self._codec, options.get("reply_codec")], dtype=torch.float32)
        self._parameters = named_tensors.optimizer_parameters(optimizer)
        refuse_dtensors(self._parameters.values(), "TrainingAverager")
        models = find_models(list(self._parameters.values()))
        self._buffers = AveragedBuffers(self._parameters, models, extra_tensors)
        # The parameters in every download. The others are sent exactly, and only if they differ.
        self._downloadable = self._trained()
        self._untrained = UntrainedParameters(self._parameters, self._downloadable, models)
        self._averages_parameters, self._averages_gradients = parameters, gradients
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        self._in_flight: tuple[PendingRound, RoundTensors] | None = None
        get_statistics(optimizer, self._statistics)
        self._claim = KeyClaim(swarm, key, self._parameters.values(), self.close)
        self._key = self._claim.key
        contents = versioning.fingerprint(
            {"parameters": self._downloadable, "untrained": self._untrained.digests()}
        )
        # The lineage ranks the peers' initial weights. It is reset to 0 after the first round.
        self._lineage = versioning.for_new_peer(swarm, self._key, contents).lineage
        self._report()
        self._transfer = StateTransfer(swarm, self._key, self._untrained)
        self._transfer.offer(self._shared_state, state_codec, self.lock)
        # The tensors that a module's load_state_dict has set since the last round began.
        self._loaded_in_round: set[torch.Tensor] = set()
        self._hooks = [
            nn.Module.register_load_state_dict_post_hook(module, Hook(self._on_load, weak=True))
            for module in nn.ModuleList(models).modules()
        ]

    def step(self, weight: float = 1.0) -> RoundReport:
        """Run one round, and write the means into this peer's tensors.

        Args:
            weight: This peer's weight in the mean, such as its number of samples.

        Returns:
            The round's report.

        Raises:
            ValueError: A round is already running.
            TimeoutError: No group formed in time.
            thinwire.Error: The round failed. After any error, every tensor is unchanged.
        """
        self._start_round(weight, overlapped=False)
        return self.finish()

    def start(self, weight: float = 1.0) -> None:
        """Begin a round in the background.

        Training may go on. ``finish`` adds how far the parameters have moved meanwhile to their
        means.

        Args:
            weight: This peer's weight in the mean, such as its number of samples.

        Raises:
            ValueError: A round is already running.
        """
        self._start_round(weight, overlapped=True)

    def done(self) -> bool:
        """Check on the round that ``start`` began, without waiting.

        Returns:
            Whether that round has ended, or no round is running.
        """
        return self._in_flight is None or self._in_flight[0].done()

    def finish(self) -> RoundReport:
        """Wait for the round that ``start`` began, and write the means into this peer's tensors.

        A tensor that a module's ``load_state_dict`` has set during the round keeps its loaded
        value.

        Returns:
            The round's report.

        Raises:
            ValueError: No round is running.
            TimeoutError: No group formed in time.
            thinwire.Error: The round failed. After any error, every tensor is unchanged.
        """
        if self._in_flight is None:
            raise ValueError("no round is running: call start() first")
        (pending, tensors), self._in_flight = self._in_flight, None
        try:
            report = pending.wait()
        finally:
            pending.cancel()
        with self.lock:
            if report.weight > 0:
                restore_zeros(tensors)
                self._buffers.apply_change_flags(tensors)
                for name, x in (self._parameters | self._buffers.tensors()).items():
                    if x in self._loaded_in_round:
                        tensors.discard(name)
                tensors.write_back()
                if self._averages_gradients:
                    tensors.write_gradients(self._trained())
            self._lineage = 0
            self.steps += 1
            self._report()
        return report

    def download_state(self) -> bool:
        """Download the state of the peer with the most rounds, unless this peer has had more.

        Before any round, the source is the founder (the peer whose ``Swarm`` was made without
        ``peers=``), or else the peer that came first. So every peer may call this method when it
        joins.

        Returns:
            Whether this peer's state has been replaced.

        Raises:
            ValueError: A round is running.
            MismatchError: The state is for another model. Nothing has been overwritten.
            thinwire.Error: The download failed from every peer that offers the state.
        """
        if self._in_flight is not None:
            raise ValueError("a round is running: call finish() first")
        # Just after a round, its other members may still report the previous version.
        newer_than = None if self.steps else self._version()
        try:
            download = self._transfer.fetch(
                lambda: self._swarm.download_state(key=self._key, newer_than=newer_than)
            )
        finally:
            self._report()
        if download is None or download.version.step < self.steps:
            return False
        state = download.metadata
        named_tensors.check_shapes(self._downloadable, state["parameters"])
        self._buffers.check_shapes(state["extras"])
        with self.lock:
            self._untrained.load(state)
            self._untrained.replaced.clear()
            self.optimizer.load_state_dict(state["optimizer"])
            named_tensors.overwrite(self._downloadable, state["parameters"])
            self._buffers.overwrite(state["extras"])
            _, self.steps, self._lineage = download.version
            self._report()
        return True

    def close(self) -> None:
        """Cancel a running round, and stop offering state. The swarm stays open."""
        if self._in_flight is not None:
            self._in_flight[0].cancel()
        self._in_flight = None
        self._claim.release()
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> "TrainingAverager":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_round(self, weight: float, *, overlapped: bool) -> None:
        if self._in_flight is not None:
            raise ValueError("a round is running: call finish() first")
        tensors = RoundTensors(overlapped=overlapped)
        with self.lock:
            self._loaded_in_round.clear()
            if self._averages_parameters:
                tensors.add_copies(self._trained(), "parameter")
            if self._averages_gradients:
                tensors.add(self._gradients(), "gradient")
            tensors.add_copies(get_statistics(self.optimizer, self._statistics), "optimizer")
            # These peers share no replicated state, so they cannot agree on buffers to leave out.
            self._buffers.add_to(tensors, include_large=True)
            if self._averages_gradients:
                tensors.add_numbers("used", [p.grad is not None for p in self._trained().values()])
        self._zero_rows.add_flags(tensors)
        pending = tensors.average(self._swarm, weight, self._codec, key=self._key, **self._options)
        self._in_flight = pending, tensors

    def _on_load(self, module: nn.Module, _: object) -> None:
        self._loaded_in_round.update(
            module.parameters(recurse=False), module.buffers(recurse=False)
        )

    def _trained(self) -> named_tensors.NamedTensors:
        return {name: p for name, p in self._parameters.items() if p.requires_grad}

    def _gradients(self) -> named_tensors.NamedTensors:
        return {
            f"{name}.grad": upcast_copy(torch.zeros_like(p) if p.grad is None else p.grad)
            for name, p in self._trained().items()
        }

    def _shared_state(self) -> dict[str, Any]:
        """The state that other peers download."""
        return {
            "parameters": self._downloadable,
            "untrained": self._untrained.digests(),
            "extras": self._buffers.tensors(),
            "optimizer": self.optimizer.state_dict(),
        }

    def _version(self) -> Version:
        return Version(self.steps, self.steps, self._lineage)

    def _report(self) -> None:
        self._swarm.report_progress(self._key, Progress(self._version()))
