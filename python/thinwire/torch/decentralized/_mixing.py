"""The base of the optimizers that mix synchronously with their neighbours."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import torch
from torch.optim import Optimizer

from thinwire._base.arguments import check_choice
from thinwire._collective.group import Group
from thinwire._core import Codec
from thinwire._gossip.gossip import Gossip
from thinwire._gossip.neighbors import Weights
from thinwire.topology import Round
from thinwire.torch._loads import LoadDetector
from thinwire.torch._reducer import Parameter
from thinwire.torch.decentralized._buckets import make_buckets
from thinwire.torch.decentralized._optimizer import DecentralizedOptimizer, Options
from thinwire.torch.decentralized._parameters import Models, Tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

Mix: TypeAlias = Literal["gossip", "hierarchical", "global", "none"]


class MixOptions(Options, total=False):
    mix: Mix
    schedule: Callable[[int], Round] | None
    rate: float | None


class MixingOptimizer(DecentralizedOptimizer):
    """Mixes tensors in buckets, by gossip or by an all-reduce.

    The public subclasses document the arguments and attributes.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        gossip: Gossip,
        *,
        mix: Mix = "gossip",
        schedule: Callable[[int], Round] | None = None,
        rate: float | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        self.mix = mix
        super().__init__(optimizer, model, gossip, **options)
        self.schedule = schedule
        self.rate = rate
        self.self_weight: float | None = None
        self.src: Mapping[int, float] | None = None
        self.dst: Weights | None = None
        self.check = False
        self._references: dict[str, torch.Tensor] = {}
        """For ``mix="global"`` with a lossy codec: each tensor's last mean, equal on all ranks."""
        self._lossy_means: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        """For each lossy global mean in flight: its name, the mean change, and the output."""
        self._load_detector = LoadDetector(
            [parameter.tensor for parameter in self._all_parameters].copy
        )
        self._loaded = False
        """Whether this rank has loaded weights since the last global mean."""

    @property
    def mix(self) -> Mix:
        """How the ranks mix. It may be set between steps.

        ``"gossip"`` is ``Gossip.average``, ``"hierarchical"`` is ``Gossip.hierarchical_average``,
        ``"global"`` is the mean of all ranks, and ``"none"`` does not mix. Setting any other value
        raises ``ValueError``.
        """
        return self._mix

    @mix.setter
    def mix(self, kind: Mix) -> None:
        check_choice("mix", kind, get_args(Mix))
        self._mix = kind

    def _count_pass(self, model: int) -> None:
        if not (self._pass_counted or self._load_detector.before_training):
            self._loaded |= self._load_detector.detect()
        super()._count_pass(model)

    def _ensure_started(self) -> None:
        if not self._started:
            self._drop_references_after_load()
            self._start_mixing({buffer: buffer.tensor for buffer in self._buffers})
        super()._ensure_started()

    def _finish_step(self, communicates: bool) -> None:
        super()._finish_step(communicates and self.mix != "none")
        if self._references:
            self._load_detector.count_step()
            self._load_detector.mark()

    def _drop_references_after_load(self) -> None:
        """Makes the next global mean exact if any rank has loaded weights.

        A load is a large change, which a lossy codec would damage.
        """
        if (
            self.mix == "global"
            and self._references
            and self._replicas.gather_flags(self._loaded).any()
        ):
            self._references, self._loaded = {}, False

    def _start_mixing(self, xs: Tensors, kind: str = "", outs: Tensors | None = None) -> None:
        """Starts mixing ``xs``, in place unless there are ``outs``.

        ``kind`` is a suffix for the keys, which distinguishes tensors such as trackers from the
        parameters' values.
        """
        for bucket in make_buckets(list(xs)):
            targets = [(outs or xs)[parameter] for parameter in bucket]
            self._mix_bucket(bucket, [xs[parameter] for parameter in bucket], kind, targets)

    def _mix_bucket(
        self,
        bucket: list[Parameter],
        xs: list[torch.Tensor],
        kind: str,
        outs: Sequence[torch.Tensor],
    ) -> None:
        keys = [f"{self._keys.prefix}{parameter.name}{kind}" for parameter in bucket]
        codecs = {key: p.weight.reselect() for key, p in zip(keys, bucket, strict=True)}
        if self.mix == "none":
            for x, out in zip(xs, outs, strict=True):
                out.copy_(x)
        elif self.mix == "global":
            for x, out, key in zip(xs, outs, keys, strict=True):
                self._start_global_mean(x, out, key, codecs[key])
        else:
            average = (
                self.gossip.average if self.mix == "gossip" else self.gossip.hierarchical_average
            )
            work = average(
                xs,
                **self._weights(),
                check=self.check,
                codec=lambda info: codecs[str(info.key)],
                key=keys,
                rate=self.rate,
                out=outs,
                async_op=True,
            )
            self._works.append(work)

    def _start_global_mean(
        self, x: torch.Tensor, out: torch.Tensor, key: str, codec: Codec
    ) -> None:
        """Starts the all-reduce of ``x``.

        A lossy codec encodes only the change since the last mean, and the first mean is exact.
        """
        if codec.name not in ("none", "lossless"):
            name = key.removeprefix(self._keys.prefix)
            reference = self._references.get(name)
            x, codec = (
                (x.clone(), Codec("none")) if reference is None else (x - reference.to(x), codec)
            )
            self._lossy_means.append((name, x, out))
            out = x
        self._works.append(self.gossip.group.all_reduce(x, "mean", codec, None, key, True, out=out))

    @torch.no_grad()
    def _wait(self) -> None:
        means, self._lossy_means = self._lossy_means, []
        super()._wait()
        for name, change, out in means:
            reference = self._references.get(name)
            out.copy_(change if reference is None else change + reference.to(change))
            self._references[name] = out.nan_to_num(0, 0, 0)

    def _weights(self) -> Mapping[str, Any]:
        """The ``self_weight``, ``src`` and ``dst`` arguments for this round's gossip."""
        own = {"self_weight": self.self_weight, "src": self.src, "dst": self.dst}
        return self.schedule(self.rounds) if self.schedule else own

    def _stream_owners(self) -> dict[str, Gossip | Group]:
        return {"gossip": self.gossip, "group": self.gossip.group}

    def _save_comm_state(self) -> dict[str, Any]:
        state = {name: self._keys.save(owner) for name, owner in self._stream_owners().items()}
        return state | {"references": dict(self._references)} if self._references else state

    def _load_comm_state(self, state: Mapping[str, Any], residuals: bool) -> None:
        for name, owner in self._stream_owners().items():
            self._keys.load(owner, state[name], residuals)
        saved = state.get("references", {}) if residuals else {}
        self._references = {name: tensor.clone() for name, tensor in saved.items()}
        # The weights that are loaded with this state match its references.
        self._load_detector.reset()
        self._loaded = False

    def _reset_comm_state(self) -> None:
        self._references = {}
        for owner in self._stream_owners().values():
            self._keys.reset(owner)
