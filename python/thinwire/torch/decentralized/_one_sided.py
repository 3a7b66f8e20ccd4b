"""Methods over windows, in which no rank need wait for a slower one."""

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
from thinwire.torch.decentralized._parameters import Models, wide_dtype

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MIN_P_TO_PUSH = 0.5
"""Without the barrier, a rank with less p than this waits for more before it pushes again."""


class WindowOptimizer(DecentralizedOptimizer):
    """It has a window for each parameter that is trained when it is made.

    ``self_weight``, ``src``, ``dst`` and ``barrier``, which keeps all ranks in step, may be set
    between steps. Saving and loading its state are collectives. End with ``close``, for the sake of
    slower ranks.
    """

    _push_sum: ClassVar[bool] = False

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
        """A collective that ends its windows, once every rank has taken its last step."""
        super().close()
        for window in self._windows.values():
            window.free()

    def _window_tensor(self, parameter: Parameter) -> torch.Tensor:
        return parameter.tensor.detach()

    def _active_windows(self) -> dict[Parameter, Window]:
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

    def _mix_windows(self) -> None:
        for parameter, window in self._active_windows().items():
            weights = self._weights_for(window, self._seen_sources[parameter])
            self._works.append(window.update(*weights, require_mutex=True, async_op=True))
        self._wait()

    def _weights_for(
        self, window: Window, seen: set[int]
    ) -> tuple[float | None, Mapping[int, float] | None]:
        """A slot that was never written has the values of long ago, so the rank's own stand in."""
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
            self._wait_and_barrier()  # So that no rank's next message gets into this step.

    @contextlib.contextmanager
    def _between_barriers(self) -> Iterator[None]:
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
            raise ValueError("windows hold values under way: load the wrapped optimizer's state")
        with self._between_barriers():
            for parameter, window in self._windows.items():
                if parameter in self._buffers and parameter.name not in state:
                    continue  # It was saved without them.
                window.load_state_dict(state.get(parameter.name, {}))
                self._seen_sources[parameter] = set(state[parameter.name]["heard"])


class WindowPut(WindowOptimizer):
    """Puts ``x`` beside the backward pass. The step mixes what has come, and then descends."""

    def _start_communication(self) -> None:
        for parameter, window in self._active_windows().items():
            codec = parameter.weight.renew()
            self._works.append(window.put(dst=self.dst, codec=codec, async_op=True))

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._mix_windows()
        if finite:
            self.optimizer.step()


class PullGet(WindowOptimizer):
    """Gets the sources' ``x`` beside the backward pass. The step mixes those, and then descends."""

    def _start_communication(self) -> None:
        sources, windows = None if self.src is None else list(self.src), self._active_windows()
        if self.rounds == 0:  # Until then, a neighbour may still be loading its weights.
            self.gossip.group.barrier()
        for parameter, window in windows.items():
            codec = parameter.weight.renew()
            self._works.append(window.get(sources, codec=codec, require_mutex=True, async_op=True))

    def _update_parameters(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._mix_windows()
        readers = self.gossip.destinations
        with contextlib.ExitStack() as locks:  # So that none sees half a step.
            for window in self._active_windows().values():
                locks.enter_context(window.mutex(readers, for_self=True))
            if finite:
                self.optimizer.step()


class PushSum(WindowOptimizer):
    """Stochastic gradient push (Assran et al., 2019), for any strongly connected topology.

    The model holds ``u / p``. Shares of both are pushed beside the backward pass, and the step
    collects those that have come, and then descends in ``u``. ``barrier`` is on by default.

    Without it, slower ranks gather most of ``p``. So one that is short of it stops pushing, and no
    step on the model is magnified by ``1 / p``.
    """

    _push_sum = True
    _sent: Mapping[Parameter, torch.Tensor] = {}
    """The model as it was pushed. What the user has written to it since is kept."""

    def close(self) -> None:
        """It first collects what is still on its way."""
        self._wait()
        self.gossip.group.barrier()
        with torch.no_grad():
            if not self._started:
                self._read_model()
            self._collect()
            self._descend(None)
        super().close()

    def _window_tensor(self, parameter: Parameter) -> torch.Tensor:
        return parameter.tensor.detach().to(wide_dtype(parameter.tensor), copy=True)

    def _numerator(self, window: Window) -> torch.Tensor:
        u: torch.Tensor = window.tensor
        return u

    def _read_model(self) -> None:
        """From the model, which the user may have written since."""
        for parameter, window in self._active_windows().items():
            self._numerator(window).copy_(parameter.tensor).mul_(window.p)

    def _push(self) -> None:
        kept = 1 if self.self_weight is None else self.self_weight
        for parameter, window in self._active_windows().items():
            if self.barrier or window.p >= _MIN_P_TO_PUSH:
                codec = parameter.weight.renew()
                self._works.append(
                    window.accumulate(None, kept, self.dst, codec=codec, async_op=True)
                )

    def _collect(self) -> None:
        windows = self._active_windows().values()
        self._works += [window.collect(require_mutex=False, async_op=True) for window in windows]
        self._wait()

    def _descend(self, step: Callable[[], object] | None) -> None:
        """Adds to ``u`` what the step does to the model, which then holds ``u / p`` again."""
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
        self._descend(self.optimizer.step if finite else None)


class PushDIGing(PushSum):
    """Nedic, Olshevsky and Shi (2017): gradient tracking for any strongly connected topology.

    The step descends along the tracker ``y``, and then pushes ``u``, ``y`` and ``p`` together.
    """

    _counts_forward = False

    def _open_windows(self, shared: list[Parameter]) -> None:
        super()._open_windows(shared)
        self._last_gradients = self._add_state("gradient")
        self._trackers = {p: self._windows[p].tensor[1] for p in self._parameters}
        self._saved_tensors |= {
            f"{p.name}#tracker": tracker for p, tracker in self._trackers.items()
        }

    def _window_tensor(self, parameter: Parameter) -> torch.Tensor:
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
            self._descend(lambda: self._step_along(self._trackers, self._last_gradients))
        if communicates:
            self._push()
            self._wait_and_barrier()
            self._collect()
            self._descend(None)


def _keep_aliased(parameter: Parameter, shared: torch.Tensor) -> None:
    """An assignment to ``data`` would otherwise leave the window with the old memory."""
    tensor = parameter.tensor
    if tensor.data_ptr() == shared.data_ptr():
        return
    if (tensor.dtype, tensor.device, tensor.shape) != (shared.dtype, shared.device, shared.shape):
        raise ValueError(
            f"{parameter.name!r} no longer fits its window: close() this, and wrap anew"
        )
    tensor.data = shared.copy_(tensor.detach())


def _drop_windows(windows: Iterable[Window]) -> None:
    for window in windows:
        window._drop()
