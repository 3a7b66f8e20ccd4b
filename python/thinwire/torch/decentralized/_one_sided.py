"""Optimizers that use one-sided windows, so that no rank need wait for a slower rank."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim import Optimizer

from thinwire._base import state_dicts
from thinwire._gossip.gossip import Gossip
from thinwire._gossip.neighbors import Weights
from thinwire._gossip.window import Window
from thinwire.torch._reducer import Parameter
from thinwire.torch.decentralized._optimizer import DecentralizedOptimizer, Options
from thinwire.torch.decentralized._parameters import Models, upcast_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MIN_P_TO_PUSH = 0.5
"""Without the barrier, a rank pushes only while its push-sum weight ``p`` is at least this."""


class WindowOptimizer(DecentralizedOptimizer):
    """Keeps a window for each parameter that requires a gradient when the optimizer is created.

    The public subclasses document the arguments and attributes.
    """

    _push_sum: ClassVar[bool] = False  # Whether the windows carry a push-sum weight `p`.

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        gossip: Gossip,
        *,
        barrier: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(optimizer, model, gossip, **options)
        self.barrier = self._push_sum if barrier is None else barrier
        self.self_weight: float | None = None
        self.src: Mapping[int, float] | None = None
        self.dst: Weights | None = None
        if self._push_sum:
            self.self_weight = 1 / (len(gossip.destinations) + 1)
            self.dst = dict.fromkeys(gossip.destinations, self.self_weight)
        self._windows: dict[Parameter, Window] = {}
        shared = self._parameters + self._buffers
        # For each window, the source ranks whose slots have been written at least once.
        self._seen_sources: dict[Parameter, set[int]] = {p: set() for p in shared}
        self._source_count = len(gossip.sources)
        weakref.finalize(self, _drop_windows, self._windows.values()).atexit = False
        self._open_windows(shared)

    def _open_windows(self, shared: list[Parameter]) -> None:
        for parameter in shared:
            name, tensor = self._keys.prefix + parameter.name, self._window_tensor(parameter)
            self._windows[parameter] = self.gossip.window(
                name, tensor, self._push_sum, self._push_sum
            )

    def close(self) -> None:
        """Remove the hooks from the models, and free the windows.

        This is a collective, which waits until every rank has taken its last step. If the optimizer
        is only dropped, its windows are freed at once, and a slower neighbour gets an error.

        Raises:
            PeerLostError: Another rank has been lost.
        """
        super().close()
        for window in self._windows.values():
            window.free()

    def _window_tensor(self, parameter: Parameter) -> torch.Tensor:
        """The tensor that the parameter's window exposes. By default it shares the memory."""
        return parameter.tensor.detach()

    def _active_windows(self) -> dict[Parameter, Window]:
        """The windows of the parameters that now require gradients, and of the buffers."""
        if windowless := [p.name for p in self._parameters if p not in self._windows]:
            raise ValueError(
                f"{windowless[0]!r} was frozen and has no window: close() this, and wrap anew"
            )
        for parameter, window in () if self._push_sum else self._windows.items():
            _keep_aliased(parameter, window.tensor)
        return {
            parameter: self._windows[parameter] for parameter in self._parameters + self._buffers
        }

    def _wait_and_barrier(self) -> None:
        self._wait()
        if self.barrier:
            self.gossip.group.barrier()

    def _apply_mixed(self) -> None:
        """Replaces each window's tensor by the weighted sum of itself and its slots."""
        for parameter, window in self._active_windows().items():
            weights = self._weights_for(window, self._seen_sources[parameter])
            self._works.append(window.update(*weights, require_mutex=True, async_op=True))
        self._wait()

    def _weights_for(
        self, window: Window, seen: set[int]
    ) -> tuple[float | None, Mapping[int, float] | None]:
        """The weights for ``window.update``. Adds the sources that have written to ``seen``.

        A slot that was never written holds stale initial values, so its weight goes to this rank's
        own tensor.
        """
        own, others = self.self_weight, self.src
        if len(seen) == self._source_count:
            return own, others
        seen.update(source for source, writes in window.versions.items() if writes)
        if own is None or others is None:
            own, others = self.gossip._graph.receive_weights(self.gossip.group.rank)
        unseen_weight = sum(weight for source, weight in others.items() if source not in seen)
        return own + unseen_weight, {source: others[source] for source in others if source in seen}

    def _complete_communication(self) -> None:
        self._wait_and_barrier()

    def _finish_step(self, communicates: bool) -> None:
        super()._finish_step(communicates)
        if communicates:
            # The barrier keeps every rank's next message out of this step.
            self._wait_and_barrier()

    @contextlib.contextmanager
    def _between_barriers(self) -> Iterator[None]:
        """Surrounds code that needs all ranks' windows to have no message in flight."""
        self._wait()
        self.gossip.group.barrier()
        try:
            yield
        finally:
            self.gossip.group.barrier()

    def _save_comm_state(self) -> dict[str, Any]:
        with self._between_barriers():
            return {
                p.name: state_dicts.as_tensors(window.state_dict())
                | {"heard": sorted(self._seen_sources[p])}
                for p, window in self._windows.items()
            }

    def _load_comm_state(self, state: Mapping[str, Any], residuals: bool) -> None:
        if not residuals:
            raise ValueError("windows hold values in flight: load the wrapped optimizer's state")
        with self._between_barriers():
            for parameter, window in self._windows.items():
                if parameter in self._buffers and parameter.name not in state:
                    continue  # The state was saved without buffers.
                window.load_state_dict(state.get(parameter.name, {}))
                self._seen_sources[parameter] = set(state[parameter.name]["heard"])


class WindowPut(WindowOptimizer):
    """Asynchronous decentralized SGD in which each rank puts its parameters to its neighbours.

    The put overlaps with the backward pass. ``step`` mixes whatever has arrived, and then steps the
    wrapped optimizer.

    Saving and loading the state are collectives. End with ``close``, so that slower ranks can
    finish. ``barrier``, ``self_weight``, ``src`` and ``dst`` may be set between steps.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        barrier: Whether a barrier keeps all ranks in step, so that runs repeat exactly. It is off
            by default.
        **options: ``codec``, ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and
            ``sync_buffers``, as described in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: This rank's own weight in the mix. The default, ``None``, is the topology's.
        src: The weights of the ranks to mix with. Set it together with ``self_weight``.
        dst: The ranks to send to, with or without weights.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, or ``local_steps`` is below 1.
    """

    def _start_communication(self) -> None:
        for parameter, window in self._active_windows().items():
            codec = parameter.weight.reselect()
            self._works.append(window.put(dst=self.dst, codec=codec, async_op=True))


class PullGet(WindowOptimizer):
    """Asynchronous decentralized SGD in which each rank gets its neighbours' parameters.

    The get overlaps with the backward pass. ``step`` mixes the results, and then steps the wrapped
    optimizer.

    Saving and loading the state are collectives. End with ``close``, so that slower ranks can
    finish. ``barrier``, ``self_weight``, ``src`` and ``dst`` may be set between steps.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        barrier: Whether a barrier keeps all ranks in step, so that runs repeat exactly. It is off
            by default.
        **options: ``codec``, ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and
            ``sync_buffers``, as described in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: This rank's own weight in the mix. The default, ``None``, is the topology's.
        src: The weights of the ranks to mix with. Set it together with ``self_weight``.
        dst: Not used by this method.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, or ``local_steps`` is below 1.
    """

    def _start_communication(self) -> None:
        sources, windows = None if self.src is None else list(self.src), self._active_windows()
        if self.rounds == 0:  # Before the first round, a neighbour may still be loading weights.
            self.gossip.group.barrier()
        for parameter, window in windows.items():
            codec = parameter.weight.reselect()
            self._works.append(window.get(sources, codec=codec, require_mutex=True, async_op=True))

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._apply_mixed()
        readers = self.gossip.destinations
        with contextlib.ExitStack() as locks:  # The locks keep readers from seeing half a step.
            for window in self._active_windows().values():
                locks.enter_context(window.mutex(readers, for_self=True))
            if finite:
                self.optimizer.step()


class PushSum(WindowOptimizer):
    """Stochastic gradient push (Assran et al., 2019), for any strongly connected topology.

    Each rank has a numerator ``u`` and a scalar weight ``p``, and the model holds ``u / p``. Shares
    of both are pushed during the backward pass. ``step`` collects the shares that have arrived, and
    then applies the wrapped optimizer's step to ``u``.

    Without the barrier, slower ranks accumulate most of ``p``. So a rank whose ``p`` is below 1/2
    stops pushing, and no step on the model is magnified by ``1 / p``.

    Saving and loading the state are collectives. End with ``close``, so that slower ranks can
    finish. ``barrier``, ``self_weight``, ``src`` and ``dst`` may be set between steps.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        barrier: Whether a barrier keeps all ranks in step, so that runs repeat exactly. It is on by
            default.
        **options: ``codec``, ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and
            ``sync_buffers``, as described in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: The share that this rank keeps. By default all shares are equal.
        dst: The share that each destination gets.
        src: Not used by this method.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, or ``local_steps`` is below 1.
    """

    _push_sum = True
    _sent: Mapping[Parameter, torch.Tensor] = {}
    """The parameters as they were pushed. Values that the user has written since are kept."""

    def close(self) -> None:
        """Collect the shares that are still in flight, remove the hooks, and free the windows.

        This is a collective, which waits until every rank has taken its last step.

        Raises:
            PeerLostError: Another rank has been lost.
        """
        self._wait()
        self.gossip.group.barrier()
        with torch.no_grad():
            if not self._started:
                self._read_model()
            self._collect()
            self._step_and_debias(None)
        super().close()

    def _window_tensor(self, parameter: Parameter) -> torch.Tensor:
        return parameter.tensor.detach().to(upcast_dtype(parameter.tensor), copy=True)

    def _numerator(self, window: Window) -> torch.Tensor:
        u: torch.Tensor = window.tensor
        return u

    def _read_model(self) -> None:
        """Recomputes ``u`` from the model, which the user may have changed."""
        for parameter, window in self._active_windows().items():
            self._numerator(window).copy_(parameter.tensor).mul_(window.p)

    def _push(self) -> None:
        kept = 1 if self.self_weight is None else self.self_weight
        for parameter, window in self._active_windows().items():
            if self.barrier or window.p >= _MIN_P_TO_PUSH:
                codec = parameter.weight.reselect()
                self._works.append(
                    window.accumulate(None, kept, self.dst, codec=codec, async_op=True)
                )

    def _collect(self) -> None:
        windows = self._active_windows().values()
        self._works += [window.collect(require_mutex=False, async_op=True) for window in windows]
        self._wait()

    def _step_and_debias(self, step: Callable[[], object] | None) -> None:
        """Adds to ``u`` what ``step`` does to the model, then sets the model to ``u / p``."""
        windows = self._active_windows()
        before = {parameter: parameter.tensor.clone() for parameter in windows}
        sent, self._sent = self._sent, {}
        if step:
            step()
        for parameter, window in windows.items():
            u, p = self._numerator(window), window.p
            u.add_(parameter.tensor - before[parameter], alpha=1 if self.barrier else min(p, 1))
            written = before[parameter] != sent.get(parameter, before[parameter])
            parameter.tensor.copy_(torch.where(written, parameter.tensor, u / p))

    def _start_communication(self) -> None:
        self._sent = {parameter: parameter.tensor.clone() for parameter in self._parameters}
        self._read_model()
        self._push()

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        self._collect() if communicates else self._read_model()
        self._step_and_debias(self.optimizer.step if finite else None)


class PushDIGing(PushSum):
    """Push-DIGing (Nedic, Olshevsky and Shi, 2017), for any strongly connected topology.

    This is gradient tracking with push-sum. As in ``PushSum``, the model holds ``u / p``. ``step``
    descends along ``y``, which tracks the mean gradient, and then pushes ``u``, ``y`` and ``p``
    together.

    Saving and loading the state are collectives. End with ``close``, so that slower ranks can
    finish. ``barrier``, ``self_weight``, ``src`` and ``dst`` may be set between steps.

    Args:
        optimizer: The optimizer to wrap. The two share their parameter groups and state.
        model: The module that holds its parameters, or a list of modules.
        gossip: The ranks and their topology.
        barrier: Whether a barrier keeps all ranks in step, so that runs repeat exactly. It is on by
            default.
        **options: ``codec``, ``exact``, ``local_steps``, ``prefix``, ``init_sync`` and
            ``sync_buffers``, as described in ``thinwire.torch.decentralized``.

    Attributes:
        rounds: The number of steps in which this rank has communicated.
        self_weight: The share that this rank keeps. By default all shares are equal.
        dst: The share that each destination gets.
        src: Not used by this method.

    Raises:
        TypeError: An argument has the wrong type, or an option is unknown.
        ValueError: The optimizer is L-BFGS on several ranks or has a parameter that is in no model,
            two models have a parameter of the same name, or ``local_steps`` is below 1.
    """

    _counts_forward_passes = False

    def _open_windows(self, shared: list[Parameter]) -> None:
        super()._open_windows(shared)
        self._last_gradients = self._add_state("gradient")
        self._trackers = {p: self._windows[p].tensor[1] for p in self._parameters}
        self._saved_tensors |= {
            f"{p.name}#tracker": tracker for p, tracker in self._trackers.items()
        }

    def _window_tensor(self, parameter: Parameter) -> torch.Tensor:
        """Stacks ``u`` and the tracker ``y``, so that one push sends both."""
        u = super()._window_tensor(parameter)
        return torch.stack([u, torch.zeros_like(u)])

    def _numerator(self, window: Window) -> torch.Tensor:
        return super()._numerator(window)[0]

    def _start_communication(self) -> None:
        pass

    def _complete_communication(self) -> None:
        pass

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        self._read_model()
        if finite:
            self._step_and_debias(
                lambda: self._step_on_trackers(self._trackers, self._last_gradients)
            )
        if communicates:
            self._push()
            self._wait_and_barrier()
            self._collect()
            self._step_and_debias(None)


def _keep_aliased(parameter: Parameter, shared: torch.Tensor) -> None:
    """Makes the parameter share its window's memory again, after an assignment to its ``data``."""
    tensor = parameter.tensor
    if tensor.data_ptr() == shared.data_ptr():
        return
    if (tensor.dtype, tensor.device, tensor.shape) != (shared.dtype, shared.device, shared.shape):
        raise ValueError(
            f"{parameter.name!r} no longer fits its window: close() this, and wrap anew"
        )
    tensor.data = shared.copy_(tensor.detach())


def _drop_windows(windows: Iterable[Window]) -> None:
    """Releases the windows without a collective, when their optimizer is garbage-collected."""
    for window in windows:
        window._drop()
