"""Optimus-CC's techniques (Song et al., ASPLOS 2023), for ``torch.distributed.pipelining``."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from thinwire._base import state_dicts
from thinwire._codec.policies import Policy, checked
from thinwire._collective import join
from thinwire._collective.group import Group
from thinwire._errors import MismatchError
from thinwire.torch import _compat
from thinwire.torch._buffers import Buffers
from thinwire.torch._distributed.rendezvous import timeout_of
from thinwire.torch._pipeline.links import Direction, Links
from thinwire.torch._reducer import (
    GradientReducer,
    Parameter,
    check_scaler,
    is_finite,
    is_small,
    parameters_of,
)
from thinwire.torch._replicas import pack, unpack
from thinwire.torch._tensors import plain


class PipelineStats(TypedDict):
    """Totals for this rank."""

    forward_sends: int
    backward_sends: int
    compressed_forward_sends: int
    compressed_backward_sends: int
    bytes_sent_to_stages: int
    bytes_sent_to_replicas: int
    bytes_sent_for_tied: int


class _Replicas(GradientReducer):
    def __init__(
        self,
        model: torch.nn.Module,
        describe: Callable[[], list[Parameter]],
        group: Group,
        scaler: GradScaler | None,
    ) -> None:
        super().__init__(describe(), group, scaler)
        self._model, self._describe = model, describe
        self._described = list(model.parameters())

    def average(self) -> None:
        weights = list(self._model.parameters())  # Loading with assign=True replaces them.
        if list(map(id, weights)) != list(map(id, self._described)):
            self.parameters, self._described = self._describe(), weights
        used = _used_anywhere(self.group, [parameter.tensor for parameter in self.parameters])
        work = [
            (p, _gradient_of(p.tensor), None) for p in itertools.compress(self.parameters, used)
        ]
        if work:
            self._reduce(work)
            with self._waiting():
                self._finish_reductions()


class _Tied(NamedTuple):
    names: list[str]
    holders: Group | None


class PipelineCompression:
    """What ``compress_pipeline`` returns."""

    def __init__(
        self, job: Group, model: torch.nn.Module, links: Links, replicas: _Replicas, tied: _Tied
    ) -> None:
        self.group = job
        self._model, self._links, self._replicas, self._tied = model, links, replicas, tied

    def average_gradients(self) -> None:
        """Average over the replicas, and add up the two ends' gradients of tied weights.

        Call it between the schedule's step and the optimizer's. A missing gradient counts as zeros,
        and stays missing if no rank has one. With a scaler, an overflow on any stage shows on all.

        Raises:
            Error: A rank is lost, has timed out, or has other parameters.
        """
        copies, sums = self._replicas.group.size, []
        if (holders := self._tied.holders) is not None:
            tied = list(map(self._model.get_parameter, self._tied.names))
            # One sum over all holders, in place of a mean over replicas and a sum over the ends.
            for weight in itertools.compress(tied, _used_anywhere(holders, tied)):
                sums.append(holders.all_reduce(_gradient_of(weight), async_op=True))
        if copies > 1:
            self._replicas.average()
        for work in sums:
            work.wait().div_(copies)
        self._end_step()

    def _end_step(self) -> None:
        """A step that the optimizer skips must leave no trace in any residual."""
        scaled, finite = self._replicas._scaler is not None, True
        weights = [weight for weight in self._model.parameters() if weight.grad is not None]
        if scaled or self._replicas._has_residuals():
            finite = all(is_finite(_gradient_of(weight)) for weight in weights)
        if scaled and not (finite := bool(self.group.all_reduce(np.array(finite), "min"))):
            for weight in weights:
                _gradient_of(weight).fill_(math.nan)
        self._replicas._end_step(keep=finite)
        self._links.end_step(keep=finite)

    def stats(self) -> PipelineStats:
        sends, holders = self._links.sends, self._tied.holders
        links = self._links.group, self._links.zero_masks.group
        return PipelineStats(
            forward_sends=sends["forward", True] + sends["forward", False],
            backward_sends=sends["backward", True] + sends["backward", False],
            compressed_forward_sends=sends["forward", True],
            compressed_backward_sends=sends["backward", True],
            bytes_sent_to_stages=sum(group.stats()["bytes_sent"] for group in links),
            bytes_sent_to_replicas=self._replicas.group.stats()["bytes_sent"],
            bytes_sent_for_tied=holders.stats()["bytes_sent"] if holders else 0,
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's codec state, for ``torch.save`` or ``torch.distributed.checkpoint``.

        Returns:
            A dictionary that loads with ``torch.load(weights_only=True)``. Take it between steps.
        """
        links = state_dicts.pack("Links", *self._links.streams.mark().save())
        parts = {"links": state_dicts.as_tensors(links), "replicas": self._replicas.state_dict()}
        return state_dicts.head("PipelineCompression") | parts

    def load_state_dict(self, state: Mapping[str, Any], *, residuals: bool = True) -> None:
        """Replace all codec state, or raise and change nothing.

        Args:
            state: What ``state_dict`` returned on this rank.
            residuals: ``False`` starts the residuals from zero.

        Raises:
            ValueError: The state is another stage's, or has another rank's residuals.
            DecodeError: The state is damaged, or does not come from ``compress_pipeline``.
        """
        state_dicts.check_head(state, "PipelineCompression")
        links = self._links.streams
        before = links.mark()
        links.load(*state_dicts.unpack(state["links"], "Links"), residuals)
        try:
            self._replicas.load(state["replicas"], residuals)
        except BaseException:
            links.rewind(before)
            raise


def compress_pipeline(
    stage: Any,
    *,
    forward_codec: Policy = "none",
    backward_codec: Policy = "eden2",
    epilogue_only: bool = False,
    replicas: dist.ProcessGroup | None = None,
    gradient_codec: Policy = "none",
    compressed_stages: int | None = None,
    exact: Callable[[str, torch.Tensor], bool] | None = is_small,
    tied: torch.Tensor | Sequence[torch.Tensor] = (),
    group: Group | None = None,
    scaler: GradScaler | None = None,
) -> PipelineCompression:
    """Make a ``PipelineStage``, or a list of this rank's, send through codecs.

    Call it once on every rank of the job, before the first step. ``forward_codec`` is for
    activations and ``backward_codec`` for their gradients. With ``epilogue_only``, that applies
    only to the last ones of each step, which 1F1B cannot hide behind computing.

    ``replicas`` is the process group of the ranks that hold this same stage. The handle's
    ``average_gradients`` goes through ``gradient_codec`` on the first ``compressed_stages`` stages,
    by default all, and is exact on the others. ``tied`` is a weight, such as an embedding, that the
    first and last stages share: each passes its copy. All copies of a weight are made equal here,
    and so are the buffers of replicas.

    ``exact``, ``group`` and ``scaler`` are as for ``compress``, but the group is the whole job's.
    """
    stages = _checked_stages(stage)
    links_codecs: dict[Direction, Policy] = {
        "forward": checked(forward_codec),
        "backward": checked(backward_codec),
    }
    gradients = checked(gradient_codec)
    check_scaler(scaler)
    if replicas is None and gradients != checked("none"):
        raise ValueError(
            "gradient_codec= is for the average over replicas: pass their process group too"
        )
    model = (
        stages[0].submod
        if stage is stages[0]
        else torch.nn.ModuleDict({str(s.stage_index): s.submod for s in stages})
    )
    tied = [tied] if isinstance(tied, torch.Tensor) else list(tied)
    _check_weights(stages, model, tied, replicas)
    limit = stages[0].num_stages if compressed_stages is None else operator.index(compressed_stages)
    if limit < 0:
        raise ValueError(f"compressed_stages must be from 0 up, not {limit}")
    names = {id(weight): name for name, weight in model.named_parameters()}
    tied_names = [names[id(weight)] for weight in tied]

    def describe() -> list[Parameter]:
        late = {id(p) for s in stages if s.stage_index >= limit for p in s.submod.parameters()}
        shared = {id(model.get_parameter(name)) for name in tied_names}

        def stays_exact(name: str, weight: torch.Tensor) -> bool:
            return id(weight) in late or (exact is not None and exact(name, weight))

        codecs = gradients, "none", "none"
        found = parameters_of(model, codecs, stays_exact, takes_complex=True)
        return [parameter for parameter in found if id(parameter.tensor) not in shared]

    parameters = describe()
    if group is not None and not (isinstance(group, Group) and group.size == dist.get_world_size()):
        raise ValueError("group must come from thinwire.init(), and have all ranks of the job")

    job = group or join.init(timeout_of(dist.group.WORLD))
    pipeline = dist.get_process_group_ranks(stages[0].group or dist.group.WORLD)
    copies = [dist.get_rank()] if replicas is None else dist.get_process_group_ranks(replicas)
    along, across = _split(job, pipeline), _split(job, copies)
    holders = _holders(job, across, stages, min(pipeline), len(tied))
    for parameter in parameters:
        across.broadcast(plain(parameter.tensor))
    for buffer in Buffers(model).tensors():
        unpack(across.broadcast(pack([buffer])), [buffer])
    for weight in tied:
        assert holders is not None
        holders.broadcast(plain(weight))

    links = Links(along, pipeline, links_codecs, scaler, epilogue_only=epilogue_only)
    for each in stages:
        links.attach(each)
    return PipelineCompression(
        job, model, links, _Replicas(model, describe, across, scaler), _Tied(tied_names, holders)
    )


def _checked_stages(given: Any) -> list[Any]:
    if _compat.VERSION < (2, 8):  # Its sends and receives refuse a group that it did not make.
        raise ValueError(f"compress_pipeline needs PyTorch 2.8 or later, not {torch.__version__}")
    stages = list(given) if isinstance(given, list | tuple) else [given]
    if not stages or not all(map(_compat.is_pipeline_stage, stages)):
        raise TypeError(f"expected a PipelineStage or a list of them, not {type(given).__name__}")
    if any(map(_compat.has_wrapped_operations, stages)):
        raise ValueError("this stage is already compressed")
    return stages


def _check_weights(
    stages: list[Any],
    model: torch.nn.Module,
    tied: list[torch.Tensor],
    replicas: dist.ProcessGroup | None,
) -> None:
    if not {id(weight) for weight in tied} <= {id(weight) for weight in model.parameters()}:
        raise ValueError("a tied weight must be a parameter of this rank's stage")
    if tied and stages[0].num_stages > 1 and sum(s.is_first or s.is_last for s in stages) != 1:
        raise ValueError("tied= is for the first and the last stage, on different ranks")
    if replicas is not None and not isinstance(replicas, dist.ProcessGroup):
        raise TypeError("replicas must be a process group that this rank belongs to")
    wrapped = any(isinstance(s.submod, DistributedDataParallel) for s in stages)
    if wrapped and (replicas is not None or tied):
        raise ValueError(
            "DDP averages this stage already: unwrap it, or pass neither replicas nor tied"
        )


def _split(job: Group, ranks: list[int]) -> Group:
    group = job.split(min(ranks), ranks.index(dist.get_rank()))
    assert group is not None
    if group.size != len(ranks):
        raise MismatchError(f"ranks {ranks} disagree about their pipeline or its replicas")
    return group


def _holders(
    job: Group, across: Group, stages: list[Any], pipeline: int, count: int
) -> Group | None:
    """The ends of this pipeline and its replicas. Another tensor-parallel slice has others."""
    family = int(across.all_reduce(np.array(pipeline), "min"))
    is_end = any(stage.is_first or stage.is_last for stage in stages)
    everyone = job.all_gather(np.array([family, is_end, count]))
    if len(counts := {int(n) for of, end, n in everyone if of == family and end}) > 1:
        raise MismatchError(
            f"the first and last stages pass different numbers of tied weights: {sorted(counts)}"
        )
    is_first = any(stage.is_first for stage in stages)
    return job.split(family if count else None, across.rank + (0 if is_first else across.size))


def _used_anywhere(group: Group, weights: Sequence[torch.Tensor]) -> list[bool]:
    """An optimizer skips a weight with no gradient, but decays one whose gradient is zeros."""
    own = np.array([weight.requires_grad and weight.grad is not None for weight in weights], bool)
    return list(map(bool, group.all_reduce(own, "max", key="used")))


def _gradient_of(weight: torch.Tensor) -> torch.Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    elif weight.grad.is_sparse:
        weight.grad = weight.grad.to_dense()
    elif weight.grad.is_conj():
        weight.grad = weight.grad.resolve_conj()
    return plain(weight.grad)
