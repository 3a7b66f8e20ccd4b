"""Averages an optimizer's tensors on request."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from thinwire._base.arguments import check_options
from thinwire._codec.policies import Policy
from thinwire.swarm import PendingRound, Progress, RoundReport, Swarm, Version
from thinwire.torch._hooks import Hook
from thinwire.torch._model_search import models_of
from thinwire.torch._swarm import named_tensors, versioning
from thinwire.torch._swarm._lockstep import ROUND_OPTIONS
from thinwire.torch._swarm.averaged_buffers import AveragedBuffers
from thinwire.torch._swarm.key_claim import KeyClaim
from thinwire.torch._swarm.named_tensors import ExtraTensors
from thinwire.torch._swarm.optimizer_statistics import statistics_of
from thinwire.torch._swarm.policies import for_roles, with_exact_internals
from thinwire.torch._swarm.round_tensors import RoundTensors
from thinwire.torch._swarm.state_transfer import StateTransfer
from thinwire.torch._swarm.untrained_parameters import UntrainedParameters
from thinwire.torch._swarm.zero_rows import ZeroRows, restore_zeros
from thinwire.torch._tensors import plain, refuse_dtensors, widened

_ROUND_OPTIONS = (*ROUND_OPTIONS, "reply", "group_size", "alpha", "note")


class TrainingAverager:
    """Averages parameters, gradients, named optimizer ``statistics`` and ``extra_tensors``.

    Peers train on their own, and call ``step`` when they like. ``codec`` is for parameters and
    gradients, and ``state_codec`` for the parameters that others download. A policy in their place
    sees every tensor. Without ``extra_tensors``, the model's buffers are averaged exactly. The
    other ``options`` are those of ``Swarm.average``.

    Snapshots for others are taken on another thread, with ``lock`` held. Hold it around the
    optimizer's step, or a snapshot may have some tensors from before a step and some from after.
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
        """How many rounds are in this peer's state."""
        self._swarm, self._options = swarm, options
        self._codec = with_exact_internals(for_roles(codec, "parameter", "gradient"))
        if (reply := options.get("reply_codec")) is not None:
            options["reply_codec"] = with_exact_internals(reply)
        # With reply="difference", a small mean would be rounded to zero in bfloat16.
        self._zero_rows = ZeroRows([self._codec, options.get("reply_codec")], dtype=torch.float32)
        self._parameters = named_tensors.parameters_of(optimizer)
        refuse_dtensors(self._parameters.values(), "TrainingAverager")
        models = models_of(list(self._parameters.values()))
        self._buffers = AveragedBuffers(self._parameters, models, extra_tensors)
        self._downloadable = (
            self._trained()
        )  # The others are sent exactly, and only if they differ.
        self._untrained = UntrainedParameters(self._parameters, self._downloadable, models)
        self._averages_parameters, self._averages_gradients = parameters, gradients
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        self._in_flight: tuple[PendingRound, RoundTensors] | None = None
        statistics_of(optimizer, self._statistics)
        self._claim = KeyClaim(swarm, key, self._parameters.values(), self.close)
        self._key = self._claim.key
        contents = versioning.fingerprint(
            {"parameters": self._downloadable, "untrained": self._untrained.digests()}
        )
        self._lineage = versioning.for_new_peer(swarm, self._key, contents).lineage
        self._report()
        self._transfer = StateTransfer(swarm, self._key, self._untrained)
        self._transfer.offer(self._shared_state, state_codec, self.lock)
        self._loaded_in_round: set[torch.Tensor] = set()  # Since the last round began.
        self._hooks = [
            nn.Module.register_load_state_dict_post_hook(module, Hook(self._on_load, weak=True))
            for module in nn.ModuleList(models).modules()
        ]

    def step(self, weight: float = 1.0) -> RoundReport:
        """One round. After an error, every tensor is as it was."""
        self._start_round(weight, overlapped=False)
        return self.finish()

    def start(self, weight: float = 1.0) -> None:
        """Begin a round in the background. ``finish`` keeps what training does meanwhile."""
        self._start_round(weight, overlapped=True)

    def done(self) -> bool:
        """Whether ``finish`` would not have to wait."""
        return self._in_flight is None or self._in_flight[0].done()

    def finish(self) -> RoundReport:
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
                    self._set_gradients(tensors)
            self._lineage = 0
            self.steps += 1
            self._report()
        return report

    def download_state(self) -> bool:
        """Take over the state of the peer with the most rounds, unless this one is ahead of it.

        Before any round, the founder is ahead, or else the peer that came first. So every peer may
        call this on entry.

        Returns:
            Whether the state has been replaced.

        Raises:
            ValueError: A round is running.
            MismatchError: The state is for another model. Nothing has been overwritten.
            thinwire.Error: Every donor failed.
        """
        if self._in_flight is not None:
            raise ValueError("a round is running: call finish() first")
        # Just after a round, the reports of its other members may still show the one before.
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
            tensors.add_copies(statistics_of(self.optimizer, self._statistics), "optimizer")
            # Peers that are not in lockstep cannot agree on which buffers to leave out.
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
            f"{name}.grad": widened(torch.zeros_like(p) if p.grad is None else p.grad)
            for name, p in self._trained().items()
        }

    def _set_gradients(self, tensors: RoundTensors) -> None:
        """A parameter that no peer had a gradient for gets none, so the optimizer skips it."""
        for name in tensors.flagged_names("used", self._trained()):
            parameter = self._parameters[name]
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            plain(parameter.grad).copy_(tensors.values[f"{name}.grad"])

    def _shared_state(self) -> dict[str, Any]:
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
