"""The handle that ``compress`` returns."""

import warnings
import weakref
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler

from thinwire._base import state_dicts
from thinwire._base.arguments import as_codec
from thinwire._collective.group import Group
from thinwire._core import Codec
from thinwire._errors import DecodeError
from thinwire.torch import _attach, _model_sync
from thinwire.torch._auto.decision import Decision
from thinwire.torch._report import Totals


class CompressionStats(TypedDict):
    """This rank's totals, as ``Compression.stats`` returns them.

    Attributes:
        steps: The number of steps in which gradients were averaged.
        gradient_bytes: The size of the gradients that were averaged, before compression.
        bytes_sent: The bytes sent by the handle's group and by any groups split off for FSDP2.
        bytes_received: The bytes that those groups have received.
        bytes_sent_to_other_hosts: The part of ``bytes_sent`` that left this host.
        bytes_sent_by_pytorch: An estimate of the model's traffic that is left to PyTorch: FSDP2's
            all-gathers, and DDP's sparse and delayed gradients. It is not part of ``bytes_sent``.
        bytes_without_thinwire: An estimate of what PyTorch alone would have sent.
        wait_seconds: How long training was blocked on communication, which is the part of the
            communication that did not overlap with computation.
    """

    steps: int
    gradient_bytes: int
    bytes_sent: int
    bytes_received: int
    bytes_sent_to_other_hosts: int
    bytes_sent_by_pytorch: int
    bytes_without_thinwire: int
    wait_seconds: float


class Compression:
    """The handle that ``compress`` returns, with the statistics and the codec state.

    The model stays compressed even if the handle is dropped. A trainer has no distributed model
    until its training begins. Until then ``pin`` and ``load_state_dict`` are put off, and ``group``
    raises ``RuntimeError``.
    """

    def __init__(self, settings: _attach.Settings) -> None:
        self._settings, self._totals = settings, Totals()
        self._attached: _attach.Attached | None = None
        self._pending_pin: dict[str, Codec] | None = None
        self._pending_state: tuple[Mapping[str, Any], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one inside a copied trainer, has compressed nothing yet."""
        return vars(self) | {"_attached": None, "_totals": Totals()}

    def _attach_to(self, model: nn.Module, scaler: GradScaler | None) -> None:
        """A collective that compresses ``model`` in place of any earlier one.

        A pin is kept, and so is all state if ``model`` is a new wrapper around the same module.
        """
        if earlier := self._attached:
            if earlier.module() is getattr(model, "module", model):
                self._pending_state = self.state_dict(), True
            self._pending_pin, self._attached = earlier.tuner.pinned, None
            earlier.close()
        self._attached = _attach.attach(model, self._settings, scaler, self._totals)
        if self._pending_state is not None:
            (state, residuals), self._pending_state = self._pending_state, None
            self.load_state_dict(state, residuals=residuals)
        if self._pending_pin is not None:
            self.pin(self._pending_pin)

    def _summarize_when_done(self) -> None:
        """Prints the summary when the model has been collected, or the interpreter exits."""
        weakref.finalize(self._active.model(), self._totals.summarize)

    @property
    def _active(self) -> _attach.Attached:
        if self._attached is None:
            raise RuntimeError(
                "no model is compressed yet: the trainer has not begun training on several ranks"
            )
        return self._attached

    @property
    def group(self) -> Group:
        """The group that averages the gradients."""
        return self._active.reducer.group

    @property
    def codecs(self) -> dict[str, Codec]:
        """The codec most recently used for each parameter's gradient, by parameter name."""
        if (attached := self._attached) is None:
            return {}
        return {p.name: p.gradient.codec for p in attached.reducer.parameters} | attached.tuner.used

    @property
    def decision(self) -> Decision | None:
        """The latest choice of ``auto``, or ``None`` before the first. Print it for the reasons."""
        return self._attached.tuner.decision if self._attached else None

    def observe_loss(self, loss: torch.Tensor) -> None:
        """Tell ``auto`` a training loss, from which it judges how much error the run can bear.

        Call this method before each backward pass. There is no need under a trainer, Accelerate or
        Fabric, or if a DDP model's output has the loss. Without a loss, ``auto`` stays cautious.

        Args:
            loss: This rank's loss on one batch, before any loss scaling.

        Raises:
            TypeError: ``loss`` is not a tensor.
        """
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"the loss must be a tensor, not {type(loss).__name__}")
        if self._attached:
            self._attached.tuner.observe_loss(loss)

    def sync(self) -> None:
        """Give all ranks rank 0's weights and buffers, bit for bit. Call this on every rank.

        The ranks compare hashes, and send only the tensors that differ.

        Raises:
            MismatchError: The ranks' models have different shapes.
            PeerLostError: Another rank has been lost.
        """
        if self._attached and (module := self._attached.module()) is not None:
            tensors = _model_sync.replicated_tensors(module, self._attached.ignored)
            _model_sync.broadcast_differing(tensors, self.group)

    def pin(self, codecs: Mapping[str, Codec | str] | None = None) -> dict[str, str]:
        """Stop ``auto`` from measuring and choosing, so that no later result depends on timing.

        Call this method on every rank, between the same two steps.

        Args:
            codecs: The codecs to use, by parameter name, such as the result of an earlier ``pin``.
                By default ``auto`` keeps its latest choice.

        Returns:
            The name of each pinned codec, by parameter name.

        Raises:
            TypeError: ``codecs`` is not a mapping.
            ValueError: ``codecs`` has an unknown parameter or codec, or it is omitted and ``auto``
                has not chosen yet.
        """
        parsed = None if codecs is None else self._parse_pinned_codecs(codecs)
        if self._attached:
            pinned = self._attached.tuner.pin(parsed)
        elif parsed is None:
            raise ValueError("auto has chosen nothing yet: train first, or pass the codecs to pin")
        else:
            pinned = self._pending_pin = parsed
        return {name: codec.name for name, codec in pinned.items()}

    def _parse_pinned_codecs(self, codecs: Mapping[str, Codec | str]) -> dict[str, Codec]:
        if not isinstance(codecs, Mapping):
            raise TypeError(f"expected codecs by parameter name, not {type(codecs).__name__}")
        if self._attached:
            self._attached.reducer.check_names(codecs, "the pinned codecs are")
        return {name: as_codec(codec) for name, codec in codecs.items()}

    def stats(self) -> CompressionStats:
        """Report this rank's steps, traffic and waiting time.

        Returns:
            The totals so far.
        """
        totals = self._totals
        traffic = [group.stats() for group in totals.groups]
        return CompressionStats(
            steps=totals.steps,
            gradient_bytes=totals.gradient_bytes,
            bytes_sent=sum(stats["bytes_sent"] for stats in traffic),
            bytes_received=sum(stats["bytes_received"] for stats in traffic),
            bytes_sent_to_other_hosts=sum(stats["bytes_sent_to_other_hosts"] for stats in traffic),
            bytes_sent_by_pytorch=totals.bytes_sent_by_pytorch,
            bytes_without_thinwire=totals.bytes_without_thinwire
            + totals.start_bytes_without_thinwire,
            wait_seconds=totals.wait_seconds,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the codec state, for ``torch.save`` or ``torch.distributed.checkpoint``.

        Returns:
            The state by parameter name, in a dictionary that loads with
            ``torch.load(weights_only=True)``. Without error feedback, any rank's state can be
            loaded on all ranks. With error feedback, each rank must save its own.
        """
        if self._attached is None:
            pending = self._pending_state
            return dict(pending[0]) if pending else state_dicts.pack("Compression", 0, {})
        reducer = self._attached.reducer
        saved = reducer.committed_state().save()
        of_auto = self._state_of_auto()
        state = dcp_state = (
            state_dicts.as_tensors(state_dicts.pack("Compression", *saved)) | of_auto
        )
        in_subgroup = dist.is_initialized() and self.group.size < dist.get_world_size()
        if in_subgroup or reducer.may_keep_residuals():
            dcp_state = (
                state_dicts.as_tensors(state_dicts.pack_counts("Compression", *saved)) | of_auto
            )
        return state_dicts.with_dcp_entry(state, dcp_state)

    def _state_of_auto(self) -> dict[str, Any]:
        """A new handle has neither key, so torch.distributed.checkpoint does not ask for them."""
        tuner = self._active.tuner
        if tuner.pinned is not None:
            return {"pinned": self.pin()}
        return {"trend": tuner.trend.state()} if tuner.is_adaptive else {}

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace all codec state.

        If the state has pinned codecs, ``auto`` is pinned to them again. If a pinned codec now
        exceeds its error budget, this method warns and does not pin any.

        Args:
            state: What ``state_dict`` returned.
            residuals: With ``False`` the residuals start from zero, and any rank's state is
                accepted.

        Raises:
            ValueError: The state is another model's, or has another rank's residuals.
            DecodeError: The state is damaged, or does not come from ``compress``.
        """
        if self._attached is None:
            state_dicts.check_header(state, "Compression")
            self._pending_state = state, residuals
            return
        reducer, tuner = self._attached.reducer, self._attached.tuner
        state = state_dicts.without_dcp_entry(state, "Compression")
        pinned = self._parse_pinned_codecs(state.get("pinned", {}))
        match trend := state.get("trend"):
            case None | (int(), float()):
                reducer.load(state, residuals)
            case _:
                raise DecodeError('the state is damaged: its entry "trend" has another form')
        if trend:
            tuner.trend.load(*trend)
        for parameter in reducer.parameters:
            codec, requested = pinned.get(parameter.name), parameter.gradient.codec
            if codec and not tuner.is_within_budget(codec, requested):
                warnings.warn(
                    f"the state pins {codec} for {parameter.name!r}, which on {self.group.size} "
                    f"ranks errs by more than {requested} allows: auto will choose afresh",
                    stacklevel=2,
                )
                return
        if pinned:
            tuner.pin(pinned)
