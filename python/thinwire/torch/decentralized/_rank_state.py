"""One rank's training state: how it is saved, loaded, and aligned with the other ranks'."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from thinwire._base import state_dicts
from thinwire._codec.policies import Policy, checked
from thinwire._gossip.gossip import Gossip
from thinwire.torch._delegating import DelegatingOptimizer
from thinwire.torch._reducer import Parameter
from thinwire.torch._replicas import Replicas
from thinwire.torch.decentralized._keys import Keys
from thinwire.torch.decentralized._parameters import Exact, optimized_parameters, wide
from thinwire.torch.decentralized._statistics import RunningStatistics


class RankState(DelegatingOptimizer):
    """The part of ``Wrapper`` that holds its state. ``Wrapper`` documents the arguments."""

    _keeps_replicas_equal: ClassVar[bool] = False

    def __init__(
        self,
        optimizer: Optimizer,
        models: list[torch.nn.Module],
        gossip: Gossip,
        codec: Policy,
        exact: Exact,
        prefix: str,
        init_sync: bool,
        sync_buffers: bool,
    ) -> None:
        super().__init__(optimizer)
        self.gossip = gossip
        self.rounds = 0
        """How often it has communicated."""
        self._alone = gossip.group.size == 1
        self._all = optimized_parameters(optimizer, models, checked(codec), exact)
        self._memory: dict[str, torch.Tensor] = {}
        self._counts: Counter[int] = Counter()  # Of passes since it communicated, by model.
        self._must_sync, self._resumed = init_sync and not self._alone, False
        self._stepped_locally = False
        """Whether it has taken a step since it last communicated."""
        copies_buffers = sync_buffers and self._keeps_replicas_equal
        self._replicas = Replicas(models, optimizer, gossip.group, sync_buffers=copies_buffers)
        mixes_buffers = sync_buffers and not (self._alone or self._keeps_replicas_equal)
        self._statistics = RunningStatistics.of(models) if mixes_buffers else None
        self._buffers = [self._statistics.parameter] if self._statistics else []
        """What is mixed beside the parameters, and has no gradient."""
        self._keys = Keys(gossip.group, prefix, [p.name for p in self._all + self._buffers])

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, and this rank's own. Each rank saves its own, between steps."""
        own = state_dicts.head(state_dicts.kind_of(self)) | {
            "owner": [self.gossip.group.rank, self.gossip.group.size],
            "rounds": self.rounds,
            "passes": max(self._counts.values(), default=0),
            "memory": dict(self._memory),
            "links": self._save_links(),
        }
        return self.optimizer.state_dict() | {"thinwire": own}

    def load_state_dict(self, state_dict: dict[str, Any], *, residuals: bool = True) -> None:
        """Load what ``state_dict`` has returned on this rank, or a plain optimizer's state.

        Args:
            state_dict: Before the first step, one rank may load it for all. A method with windows
                needs each rank's own.
            residuals: Whether to keep what suits only the rank that saved it: codec state, trackers
                and corrections. Otherwise those start from zero.

        Raises:
            ValueError: The state is that of another model, or of another rank with ``residuals``.
            DecodeError: The state is that of another method.
        """
        if own := state_dict.get("thinwire"):
            state_dicts.check_head(own, state_dicts.kind_of(self))
            if own["memory"].keys() != self._memory.keys():
                raise ValueError("the state is that of another model")
            here = [self.gossip.group.rank, self.gossip.group.size]
            if residuals and self._memory and (owner := own.get("owner", here)) != here:
                raise ValueError(
                    f"the state belongs to rank {owner[0]} of {owner[1]}: load each rank's own, "
                    "or pass residuals=False on all ranks"
                )
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != "thinwire"})
        if own:
            self._read_statistics()
            self._load_links(own["links"], residuals)
            # Over all ranks these must cancel, and what does not acts as a constant gradient.
            for name, tensor in self._memory.items():
                tensor.copy_(own["memory"][name]) if residuals else tensor.zero_()
            self._resumed, self._stepped_locally = True, own["passes"] > 0
            self.rounds, self._counts = own["rounds"], Counter({0: own["passes"]})

    def _save_links(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_links(self, state: Mapping[str, Any], residuals: bool) -> None:
        raise NotImplementedError

    def _forget_links(self) -> None:
        """Undoes ``_load_links``, for a method in which one rank can call that by itself."""

    def _remember(self, kind: str) -> dict[Parameter, torch.Tensor]:
        """Zeros for each parameter, in at least fp32, which are saved with the state."""
        made = {p: torch.zeros_like(p.tensor, dtype=wide(p.tensor)) for p in self._all}
        self._memory |= {f"{p.name}#{kind}": tensor for p, tensor in made.items()}
        return made

    def _sync_once(self) -> None:
        """Makes the replicas equal. It waits for the first pass, so that loads come before it."""
        if not self._must_sync:
            return
        self._must_sync = False
        written, resumed = self._replicas.gather(self._replicas.written, self._resumed)
        if self._resumed and not resumed.all():  # The others have no counterpart to its state.
            self.rounds, self._counts, self._stepped_locally = 0, Counter(), False
            self._forget_links()
            for tensor in self._memory.values():
                tensor.zero_()
        may_differ = self._stepped_locally or not self._keeps_replicas_equal
        if not (resumed.all() and may_differ and written.all() == written.any()):
            self._replicas.align()
        self._replicas.mark()
        self._read_statistics()

    def _read_statistics(self) -> None:
        if self._statistics:
            self._statistics.read()
