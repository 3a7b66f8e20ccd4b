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
from thinwire.torch._swarm import _tensors, _versions
from thinwire.torch._swarm._buffers import AveragedBuffers
from thinwire.torch._swarm._copies import Copies
from thinwire.torch._swarm._keys import Claim
from thinwire.torch._swarm._lockstep import ROUND_OPTIONS
from thinwire.torch._swarm._policies import only_for, sparing_internals
from thinwire.torch._swarm._statistics import statistics_of
from thinwire.torch._swarm._tensors import Extras
from thinwire.torch._swarm._transfer import StateTransfer
from thinwire.torch._swarm._untrained import UntrainedParameters
from thinwire.torch._swarm._zero_rows import ZeroRows, restore_zeros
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
        extra_tensors: Extras | None = None,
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
        self._codec = sparing_internals(only_for(codec, "parameter", "gradient"))
        if (reply := options.get("reply_codec")) is not None:
            options["reply_codec"] = sparing_internals(reply)
        # With reply="difference", a small mean would be rounded to zero in bfloat16.
        self._zeros = ZeroRows([self._codec, options.get("reply_codec")], dtype=torch.float32)
        self._parameters = _tensors.parameters_of(optimizer)
        refuse_dtensors(self._parameters.values(), "TrainingAverager")
        models = models_of(list(self._parameters.values()))
        self._buffers = AveragedBuffers(self._parameters, models, extra_tensors)
        self._downloaded = self._trained()  # The others are sent exactly, and only if they differ.
        self._untrained = UntrainedParameters(self._parameters, self._downloaded, models)
        self._averages_parameters, self._averages_gradients = parameters, gradients
        self._statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        self._running: tuple[PendingRound, Copies] | None = None
        statistics_of(optimizer, self._statistics)
        self._claim = Claim(swarm, key, self._parameters.values(), self.close)
        self._key = self._claim.key
        contents = _versions.fingerprint(
            {"parameters": self._downloaded, "untrained": self._untrained.digests()}
        )
        self._lineage = _versions.on_entry(swarm, self._key, contents).lineage
        self._report()
        self._transfer = StateTransfer(swarm, self._key, self._untrained)
        self._transfer.offer(self._state, state_codec, self.lock)
        self._loaded: set[torch.Tensor] = set()  # Since the last round began.
        self._hooks = [
            nn.Module.register_load_state_dict_post_hook(module, Hook(self._on_load, weak=True))
            for module in nn.ModuleList(models).modules()
        ]

    def step(self, weight: float = 1.0) -> RoundReport:
        """One round. After an error, every tensor is as it was."""
        self._start(weight, moving=False)
        return self.finish()

    def start(self, weight: float = 1.0) -> None:
        """Begin a round in the background. ``finish`` keeps what training does meanwhile."""
        self._start(weight, moving=True)

    def done(self) -> bool:
        """Whether ``finish`` would not have to wait."""
        return self._running is None or self._running[0].done()

    def finish(self) -> RoundReport:
        if self._running is None:
            raise ValueError("no round is running: call start() first")
        (running, copies), self._running = self._running, None
        try:
            report = running.wait()
        finally:
            running.cancel()
        with self.lock:
            if report.weight > 0:
                restore_zeros(copies)
                self._buffers.take_flags(copies)
                for name, x in (self._parameters | self._buffers.tensors()).items():
                    if x in self._loaded:
                        copies.discard(name)
                copies.write_back()
                if self._averages_gradients:
                    self._set_gradients(copies)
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
        if self._running is not None:
            raise ValueError("a round is running: call finish() first")
        # Just after a round, the reports of its other members may still show the one before.
        floor = None if self.steps else self._version()
        try:
            download = self._transfer.fetch(
                lambda: self._swarm.download_state(key=self._key, newer_than=floor)
            )
        finally:
            self._report()
        if download is None or download.version.step < self.steps:
            return False
        state = download.metadata
        _tensors.check_fit(self._downloaded, state["parameters"])
        self._buffers.check_fit(state["extras"])
        with self.lock:
            self._untrained.take(state)
            self._untrained.replaced.clear()
            self.optimizer.load_state_dict(state["optimizer"])
            _tensors.overwrite(self._downloaded, state["parameters"])
            self._buffers.overwrite(state["extras"])
            _, self.steps, self._lineage = download.version
            self._report()
        return True

    def close(self) -> None:
        """Cancel a running round, and stop offering state. The swarm stays open."""
        if self._running is not None:
            self._running[0].cancel()
        self._running = None
        self._claim.release()
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> "TrainingAverager":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, weight: float, *, moving: bool) -> None:
        if self._running is not None:
            raise ValueError("a round is running: call finish() first")
        copies = Copies(moving=moving)
        with self.lock:
            self._loaded.clear()
            if self._averages_parameters:
                copies.copy(self._trained(), "parameter")
            if self._averages_gradients:
                copies.add(self._gradients(), "gradient")
            copies.copy(statistics_of(self.optimizer, self._statistics), "optimizer")
            # Peers that are not in lockstep cannot agree on which buffers to leave out.
            self._buffers.add_to(copies, large_too=True)
            if self._averages_gradients:
                copies.add_numbers("used", [p.grad is not None for p in self._trained().values()])
        self._zeros.add_flags(copies)
        running = copies.average(self._swarm, weight, self._codec, key=self._key, **self._options)
        self._running = running, copies

    def _on_load(self, module: nn.Module, _: object) -> None:
        self._loaded.update(module.parameters(recurse=False), module.buffers(recurse=False))

    def _trained(self) -> _tensors.Named:
        return {name: p for name, p in self._parameters.items() if p.requires_grad}

    def _gradients(self) -> _tensors.Named:
        return {
            f"{name}.grad": widened(torch.zeros_like(p) if p.grad is None else p.grad)
            for name, p in self._trained().items()
        }

    def _set_gradients(self, copies: Copies) -> None:
        """A parameter that no peer had a gradient for gets none, so the optimizer skips it."""
        for name in copies.names_set_in("used", self._trained()):
            parameter = self._parameters[name]
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            plain(parameter.grad).copy_(copies.values[f"{name}.grad"])

    def _state(self) -> dict[str, Any]:
        return {
            "parameters": self._downloaded,
            "untrained": self._untrained.digests(),
            "extras": self._buffers.tensors(),
            "optimizer": self.optimizer.state_dict(),
        }

    def _version(self) -> Version:
        return Version(self.steps, self.steps, self._lineage)

    def _report(self) -> None:
        self._swarm.report_progress(self._key, Progress(self._version()))
