"""Methods over windows, in which no rank need wait for a slower one."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim import Optimizer

from thinwire import _state
from thinwire._gossip import Gossip
from thinwire._weights import Weights
from thinwire._window import Window
from thinwire.torch._exchange import Parameter
from thinwire.torch.decentralized._unbiased import track
from thinwire.torch.decentralized._wrapper import Models, Options, Wrapper, wide

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Windowed(Wrapper):
    """It has a window for each parameter that is trained when it is made.

    ``self_weight``, ``src``, ``dst`` and ``barrier``, which makes all ranks meet before each step
    that communicates, may be set between steps. End with ``free``, for the sake of slower ranks.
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
        weakref.finalize(self, _drop, self._windows.values()).atexit = False
        for parameter in self._parameters:
            name, tensor = self._prefix + parameter.name, self._shared_form(parameter)
            self._windows[parameter] = gossip.window(name, tensor, self._push_sum, self._push_sum)

    def free(self) -> None:
        """A collective that ends its windows, once every rank has taken its last step."""
        self._passes.remove()
        self._wait()
        for window in self._windows.values():
            window.free()

    def _shared_form(self, parameter: Parameter) -> torch.Tensor:
        return parameter.tensor.detach()

    def _trained(self) -> dict[Parameter, Window]:
        if late := [p.name for p in self._parameters if p not in self._windows]:
            raise ValueError(f"{late[0]!r} was frozen and has no window: wrap the optimizer anew")
        return {parameter: self._windows[parameter] for parameter in self._parameters}

    def _meet(self) -> None:
        self._wait()
        if self.barrier:
            self.gossip.group.barrier()

    def _update(self) -> None:
        self._works += [
            window.update(self.self_weight, self.src, require_mutex=True, async_op=True)
            for window in self._trained().values()
        ]
        self._wait()

    def _complete(self) -> None:
        self._meet()

    def _save_links(self) -> dict[str, Any]:
        return {p.name: _state.as_tensors(w.state_dict()) for p, w in self._windows.items()}

    def _load_links(self, state: Mapping[str, Any]) -> None:
        for parameter, window in self._windows.items():
            window.load_state_dict(state.get(parameter.name, {}))


class WindowPut(Windowed):
    """Puts ``x`` beside the backward pass. The step mixes what has come, and then descends."""

    def _start(self) -> None:
        for parameter, window in self._trained().items():
            codec = parameter.weight.renew()
            self._works.append(window.put(dst=self.dst, codec=codec, async_op=True))

    def _step(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._update()
        if finite:
            self.optimizer.step()


class PullGet(Windowed):
    """Gets the sources' ``x`` beside the backward pass. The step mixes those, and then descends."""

    def _start(self) -> None:
        sources = None if self.src is None else list(self.src)
        for parameter, window in self._trained().items():
            codec = parameter.weight.renew()
            self._works.append(window.get(sources, codec=codec, require_mutex=True, async_op=True))

    def _step(self, communicates: bool, finite: bool) -> None:
        if communicates:
            self._update()
        readers = self.gossip.destinations
        with contextlib.ExitStack() as locks:  # So that none sees half a step.
            for window in self._trained().values():
                locks.enter_context(window.mutex(readers, for_self=True))
            if finite:
                self.optimizer.step()


class PushSum(Windowed):
    """Stochastic gradient push (Assran et al., 2019), for any strongly connected topology.

    The model holds ``u / p``. Shares of both are pushed beside the backward pass, and the step
    collects those that have come, and then descends in ``u``. ``barrier`` is on by default.
    """

    _push_sum = True

    def free(self) -> None:
        """It first collects what is still on its way."""
        self._wait()
        self.gossip.group.barrier()
        with torch.no_grad():
            if not self._started:
                self._load()
            self._collect()
            self._descend(None)
        super().free()

    def _shared_form(self, parameter: Parameter) -> torch.Tensor:
        return parameter.tensor.detach().to(wide(parameter.tensor), copy=True)

    def _numerator(self, window: Window) -> torch.Tensor:
        u: torch.Tensor = window.tensor
        return u

    def _load(self) -> None:
        """From the model, which the user may have written since."""
        for parameter, window in self._trained().items():
            self._numerator(window).copy_(parameter.tensor).mul_(window.p)

    def _push(self) -> None:
        for parameter, window in self._trained().items():
            kept, codec = (
                1 if self.self_weight is None else self.self_weight,
                parameter.weight.renew(),
            )
            self._works.append(window.accumulate(None, kept, self.dst, codec=codec, async_op=True))

    def _collect(self) -> None:
        windows = self._trained().values()
        self._works += [window.collect(require_mutex=False, async_op=True) for window in windows]
        self._wait()

    def _descend(self, step: Callable[[], object] | None) -> None:
        """Adds to ``u`` what the step does to the model, which then holds ``u / p`` again."""
        windows = self._trained()
        before = {parameter: parameter.tensor.clone() for parameter in windows if step}
        if step:
            step()
        for parameter, window in windows.items():
            u = self._numerator(window)
            if step:
                u.sub_(before[parameter].sub_(parameter.tensor))
            parameter.tensor.copy_(u / window.p)

    def _start(self) -> None:
        self._load()
        self._push()

    def _step(self, communicates: bool, finite: bool) -> None:
        self._collect() if communicates else self._load()
        self._descend(self.optimizer.step if finite else None)


class PushDIGing(PushSum):
    """Nedic, Olshevsky and Shi (2017): gradient tracking for any strongly connected topology.

    The step descends along the tracker ``y``, and then pushes ``u``, ``y`` and ``p`` together.
    """

    _counts_forward = False

    def __init__(
        self,
        optimizer: Optimizer,
        model: Models,
        gossip: Gossip,
        *,
        barrier: bool | None = None,
        **options: "Unpack[Options]",
    ) -> None:
        super().__init__(optimizer, model, gossip, barrier=barrier, **options)
        self._last = self._remember("gradient")
        self._memory |= {f"{p.name}#tracker": w.tensor[1] for p, w in self._windows.items()}

    def _shared_form(self, parameter: Parameter) -> torch.Tensor:
        u = super()._shared_form(parameter)
        return torch.stack([u, torch.zeros_like(u)])

    def _numerator(self, window: Window) -> torch.Tensor:
        return super()._numerator(window)[0]

    def _start(self) -> None:
        pass

    def _step(self, communicates: bool, finite: bool) -> None:
        self._load()
        if finite:
            trackers = {parameter: w.tensor[1] for parameter, w in self._trained().items()}
            track(trackers, self._last)
            self._descend(lambda: self._step_along(trackers))
        if communicates:
            self._push()
            self._meet()
            self._collect()
            self._descend(None)


def _drop(windows: Iterable[Window]) -> None:
    for window in windows:
        window._drop()
