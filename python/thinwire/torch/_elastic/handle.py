"""The handle that ``compress`` returns in a swarm."""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler

from thinwire._base import state_dicts
from thinwire._core import Codec
from thinwire._errors import Error
from thinwire.swarm import Swarm, SwarmStats
from thinwire.torch._attach import Settings
from thinwire.torch._auto.decision import Decision
from thinwire.torch._elastic import batches
from thinwire.torch._elastic.host import Host
from thinwire.torch._elastic.model import HostModel
from thinwire.torch._hooks import Hook
from thinwire.torch._local.step_hooks import StepHooks, innermost
from thinwire.torch._model_search import live_instances
from thinwire.torch._report import CompressionStats, ring_bytes
from thinwire.torch._swarm import versioning

_KIND = "SwarmCompression"
_Loader = TypeVar("_Loader")


class SwarmCompression:
    """The handle that ``compress`` returns if its ``group`` is a swarm.

    The host joins the run when a trainer begins. In a loop of your own it joins at the first
    forward pass with gradients, or when ``step`` is read or ``sync`` is called. So load any
    checkpoint before those. Call every method on all of the host's ranks, unless it says otherwise.

    Attributes:
        group: The swarm. On a host with several ranks, only the first rank's stays open.
    """

    def __init__(self, settings: Settings, swarm: Swarm) -> None:
        self._settings, self.group = settings, swarm
        self._stock, self._samples_per_step = batches.Stock(), 0
        self._saved: Mapping[str, Any] | None = None
        self._model: nn.Module | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._host: Host | None = None
        self._is_closed = False
        self._undo = contextlib.ExitStack()
        self._traffic = SwarmStats(rounds=0, bytes_sent=0, bytes_received=0)
        self._bytes_without_thinwire = 0

    def _use(self, model: nn.Module, optimizer: object, scaler: GradScaler | None = None) -> None:
        """Prepares to train ``model`` in place of any earlier one."""
        self.close()
        self._model, self._optimizer = model, innermost(optimizer)
        self._host, self._is_closed = None, False
        # It checks the model and the options now, and not at the first step.
        HostModel(model, self._optimizer).codecs(self._settings.codec, self._settings.exact)
        self._undo.enter_context(
            model.register_forward_pre_hook(Hook(self._on_forward), prepend=True)
        )
        self._hooks = StepHooks(self._optimizer, self._before_step, self._after_step)
        self._undo.callback(self._hooks.remove)
        self._scaler = self._settings.scaler or scaler

    def _join(self, first_step: int = 0) -> Host:
        if self._host is not None:
            return self._host
        if self._model is None or self._optimizer is None or self._is_closed:
            raise RuntimeError(
                "this host is not in the run: its trainer has not begun, or it is closed"
            )
        for scaler in [self._scaler] if self._scaler else live_instances(GradScaler):
            if scaler.is_enabled():
                self._hooks.watch(scaler)
        host = Host(
            HostModel(self._model, self._optimizer), self._optimizer, self.group, self._stock
        )
        host.tally.samples_per_step = self._samples_per_step or _place()[1]
        host.join(self._settings, self._saved, first_step)
        self._host, self._saved = host, None
        return host

    def _on_forward(self, *_: object) -> None:
        if self._host is None and torch.is_grad_enabled():
            self._join()

    def _before_step(self) -> None:
        self._join().before_step()

    def _after_step(self) -> None:
        host = self._join()
        host.after_step()
        self._bytes_without_thinwire += ring_bytes(host.gradient_bytes, host.hosts)

    @property
    def step(self) -> int:
        """The run's step, which is that of the host that is furthest on.

        Base the schedule and the end of training on it. On a slower host it skips values.
        """
        return self._join().position.step

    @property
    def samples(self) -> int:
        """How many samples all hosts together have trained on.

        Without a trainer or ``prepare``, each step counts one for each of the host's ranks.
        """
        return self._join().position.samples

    @property
    def decision(self) -> Decision | None:
        """The run's latest plan, or ``None`` until this host has had rounds with another."""
        return self._host.position.decision if self._host else None

    @property
    def codecs(self) -> dict[str, Codec]:
        """The codec of each tensor's updates in that plan, by name."""
        names = self.decision.codecs if self.decision else {}
        return {name: Codec(codec) for name, codec in names.items()}

    def prepare(self, loader: _Loader, *, batches_per_step: int = 1) -> _Loader:
        """Make a data loader yield other samples on this host than on the others.

        Together, the hosts then go through each epoch once. A trainer's loader needs no such call.

        Args:
            loader: The ``DataLoader`` of the training data, which is the same on every host.
            batches_per_step: How many batches are accumulated for each optimizer step.

        Returns:
            The loader to iterate over in its place.
        """
        rank, ranks = _place()
        self._samples_per_step = batches.samples_per_batch(loader, ranks) * batches_per_step
        if self._host is not None and not self._host.tally.steps:
            self._host.tally.samples_per_step = self._samples_per_step
        seed = versioning.digest(self.group.run_name)
        prepared: _Loader = batches.share_out(loader, self._stock, seed, rank, ranks)
        return prepared

    def sync(self) -> None:
        """Give every live host the same weights and buffers, bit for bit. Call this on all hosts.

        It waits for the hosts that still train or catch up, and up to 10 s for a host that has just
        vanished. It does not wait for a host that has taken no step for ten minutes. What is still
        unsent is kept for the next step.

        Raises:
            Error: The rounds with the other hosts have kept failing for five minutes.
        """
        if not self._is_closed:
            self._join().sync()

    def _sync_if_stepped(self) -> None:
        if self._host is not None and self._host.has_unsent_steps:
            self.sync()

    def _progress(self, *, in_epochs: bool) -> int:
        """The run's step, or how many of this host's steps would take the run's samples."""
        return self.samples // self._join().tally.samples_per_step if in_epochs else self.step

    def close(self) -> None:
        """Leave the run, without waiting for the others. The swarm stays open."""
        self._undo.close()
        if self._host is not None and not self._is_closed:
            self.stats()
            self._host.close()
        self._is_closed = True

    def stats(self) -> CompressionStats:
        """Report this host's steps, traffic and waiting time. Any rank may call this alone.

        Returns:
            The totals so far. The bytes are the whole swarm peer's, and 0 but on the first rank.
        """
        with contextlib.suppress(Error, ValueError):  # A closed swarm keeps its last figures.
            self._traffic = self.group.stats()
        host, sent = self._host, self._traffic["bytes_sent"]
        return CompressionStats(
            steps=host.tally.steps if host else 0,
            gradient_bytes=host.tally.steps * host.gradient_bytes if host else 0,
            bytes_sent=sent,
            bytes_received=self._traffic["bytes_received"],
            bytes_sent_to_other_hosts=sent,
            bytes_sent_by_pytorch=0,
            bytes_without_thinwire=self._bytes_without_thinwire,
            wait_seconds=host.wait_seconds if host else 0,
        )

    def _metrics(self) -> dict[str, float]:
        """The figures for a framework's logger."""
        stats = self.stats()
        return {
            "thinwire/hosts": self._host.hosts if self._host else 1,
            "thinwire/sent_mb": stats["bytes_sent"] / 1e6,
            "thinwire/wait_seconds": stats["wait_seconds"],
        }

    def state_dict(self) -> dict[str, Any]:
        """Return this host's place in the run, to save with the model and the optimizer.

        It waits for no other host or rank. Save the first rank's, and load that on all ranks.

        Returns:
            A dictionary that loads with ``torch.load(weights_only=True)``. It has an fp32 copy of
            the trained parameters, or two if they have 16 bits.
        """
        own = self._host.state() if self._host else self._saved
        return state_dicts.make_header(_KIND) | {"run_name": self.group.run_name, "host": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a checkpoint, before the host has joined the run.

        On joining, whichever host's state has had the most training prevails.

        Args:
            state: What ``state_dict`` returned, on this host or another.

        Raises:
            DecodeError: The state does not come from ``compress`` in a swarm.
            RuntimeError: The host has already joined.
        """
        state_dicts.check_header(state, _KIND)
        if self._host is not None and not self._is_closed:
            raise RuntimeError(
                "this host has already joined the run: load the checkpoint before the first "
                "forward pass, and before reading the handle's step"
            )
        self._saved = state["host"]


def _place() -> tuple[int, int]:
    """This rank, and how many the host has."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
