"""One rank's training state: how it is saved, loaded, and synchronised with the other ranks."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from thinwire._base import state_dicts
from thinwire._codec.policies import Policy, as_policy
from thinwire._gossip.gossip import Gossip
from thinwire.torch._delegating import DelegatingOptimizer
from thinwire.torch._reducer import Parameter
from thinwire.torch._replicas import Replicas
from thinwire.torch.decentralized._keys import StreamKeys
from thinwire.torch.decentralized._parameters import Exact, optimized_parameters, upcast_dtype
from thinwire.torch.decentralized._statistics import RunningStatistics


class RankState(DelegatingOptimizer):
    """The part of ``DecentralizedOptimizer`` that holds, saves and loads the state.

    The package's docstring describes the arguments.
    """

    # Whether communicating leaves all ranks with equal weights.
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
        """The number of steps in which this rank has communicated."""
        self._single_rank = gossip.group.size == 1
        self._all_parameters = optimized_parameters(optimizer, models, as_policy(codec), exact)
        # The algorithm's own state, such as trackers and corrections.
        self._saved_tensors: dict[str, torch.Tensor] = {}
        # Each model's passes since the last communication.
        self._pass_counts: Counter[int] = Counter()
        self._needs_init_sync, self._resumed = init_sync and not self._single_rank, False
        self._stepped_locally = False
        """Whether this rank has taken a step since it last communicated."""
        copies_buffers = sync_buffers and self._keeps_replicas_equal
        self._replicas = Replicas(models, optimizer, gossip.group, sync_buffers=copies_buffers)
        mixes_buffers = sync_buffers and not (self._single_rank or self._keeps_replicas_equal)
        self._statistics = RunningStatistics.of(models) if mixes_buffers else None
        self._buffers = [self._statistics.parameter] if self._statistics else []
        """Tensors that are mixed along with the parameters, and have no gradient."""
        self._keys = StreamKeys(
            gossip.group, prefix, [p.name for p in self._all_parameters + self._buffers]
        )

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, for a checkpoint.

        Each rank saves its own state, between steps. For an optimizer with windows, this is a
        collective.

        Returns:
            The wrapped optimizer's state dict, with this rank's own state under ``"thinwire"``. It
            loads with ``weights_only=True``.
        """
        own = state_dicts.make_header(state_dicts.kind_of(self)) | {
            "owner": [self.gossip.group.rank, self.gossip.group.size],
            "rounds": self.rounds,
            "passes": max(self._pass_counts.values(), default=0),
            "memory": dict(self._saved_tensors),
            "links": self._save_comm_state(),
        }
        return self.optimizer.state_dict() | {"thinwire": own}

    def load_state_dict(self, state_dict: dict[str, Any], *, residuals: bool = True) -> None:
        """Load what ``state_dict`` returned on this rank, or a plain optimizer's state.

        Args:
            state_dict: The state. Before the first step, one rank may load it for all ranks. An
                optimizer with windows needs each rank's own state, and loading that is a
                collective.
            residuals: Whether to load what suits only the rank that saved the state: codec state,
                trackers and corrections. With ``False`` these start from zero.

        Raises:
            ValueError: The state is for another model, or it is another rank's and ``residuals`` is
                true, or the optimizer has windows and ``residuals`` is false.
            DecodeError: The state is from another kind of optimizer.
        """
        if own := state_dict.get("thinwire"):
            state_dicts.check_header(own, state_dicts.kind_of(self))
            if own["memory"].keys() != self._saved_tensors.keys():
                raise ValueError("the state is that of another model")
            here = [self.gossip.group.rank, self.gossip.group.size]
            if residuals and self._saved_tensors and (owner := own.get("owner", here)) != here:
                raise ValueError(
                    f"the state belongs to rank {owner[0]} of {owner[1]}: load each rank's own, "
                    "or pass residuals=False on all ranks"
                )
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != "thinwire"})
        if own:
            self._read_statistics()
            self._load_comm_state(own["links"], residuals)
            # Trackers and corrections must cancel out over all ranks. Any remainder would act as a
            # constant gradient.
            for name, tensor in self._saved_tensors.items():
                tensor.copy_(own["memory"][name]) if residuals else tensor.zero_()
            self._resumed, self._stepped_locally = True, own["passes"] > 0
            self.rounds, self._pass_counts = own["rounds"], Counter({0: own["passes"]})

    def _save_comm_state(self) -> dict[str, Any]:
        """Returns the state of the communication: codec streams, or windows."""
        raise NotImplementedError

    def _load_comm_state(self, state: Mapping[str, Any], residuals: bool) -> None:
        raise NotImplementedError

    def _reset_comm_state(self) -> None:
        """Undoes ``_load_comm_state``, in algorithms where a single rank can call that."""

    def _add_state(self, kind: str) -> dict[Parameter, torch.Tensor]:
        """Creates zeros for each parameter, in at least fp32, which are saved with the state."""
        zeros = {
            p: torch.zeros_like(p.tensor, dtype=upcast_dtype(p.tensor))
            for p in self._all_parameters
        }
        self._saved_tensors |= {f"{p.name}#{kind}": tensor for p, tensor in zeros.items()}
        return zeros

    def _init_sync_once(self) -> None:
        """Makes the replicas equal. This runs at the first pass, so that it follows any loads."""
        if not self._needs_init_sync:
            return
        self._needs_init_sync = False
        written, resumed = self._replicas.gather_flags(self._replicas.is_written, self._resumed)
        # Only some ranks have resumed, and the others have no counterpart to this rank's state.
        if self._resumed and not resumed.all():
            self.rounds, self._pass_counts, self._stepped_locally = 0, Counter(), False
            self._reset_comm_state()
            for tensor in self._saved_tensors.values():
                tensor.zero_()
        may_differ = self._stepped_locally or not self._keeps_replicas_equal
        # Replicas that have all resumed from their own checkpoints may rightly differ.
        if not (resumed.all() and may_differ and written.all() == written.any()):
            self._replicas.synchronize()
        self._replicas.mark()
        self._read_statistics()

    def _read_statistics(self) -> None:
        if self._statistics:
            self._statistics.read()
