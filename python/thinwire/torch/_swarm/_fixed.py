"""``Lockstep`` for a fixed group, where nobody is ever behind."""

import contextlib
from collections.abc import Mapping
from typing import Any

from thinwire import _state
from thinwire._errors import DecodeError
from thinwire._group import Group, Work
from thinwire._policy import Policy
from thinwire.swarm import Version
from thinwire.torch._swarm._lockstep import Outcome
from thinwire.torch._swarm._tensors import Copies, Named


class _Round:
    def __init__(self, works: list[Work]) -> None:
        self.works = works

    def done(self) -> bool:
        return all(work.done() for work in self.works)

    def cancel(self) -> None:
        """A collective cannot be called off, and it works on copies."""


class FixedGroup:
    def __init__(self, group: Group, key: str, initial: Named) -> None:
        self.lock = contextlib.nullcontext()
        self.version = Version()
        self._group, self._key = group, key
        for x in initial.values():
            group.broadcast(x.detach())

    def behind(self) -> bool:
        return False

    awaited = catch_up = behind

    def start(self, copies: Copies, weight: float, codec: Policy, *, final: bool = False) -> _Round:
        """All ranks have the same weight."""
        return _Round(
            [
                self._group.all_reduce(
                    x, "mean", codec, key=f"{self._key}/{name}", role=role, async_op=True
                )
                for (name, x), role in zip(copies.values.items(), copies.roles, strict=True)
            ]
            if weight > 0
            else []
        )

    def wait(self, running: _Round) -> Outcome:
        means = [work.wait() for work in running.works]
        usable = bool(means) and all(mean.isfinite().all() for mean in means)
        return Outcome(Version(step=self.version.step + 1), usable)

    def advance(self, version: Version) -> None:
        self.version = version

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.version.step, "codecs": _state.as_tensors(self._group.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any], residuals: bool) -> None:
        if "step" not in state:
            raise DecodeError("the state is that of a swarm, and this is a fixed group")
        self._group.load_state_dict(state["codecs"], residuals=residuals)
        self.version = Version(step=state["step"])

    def close(self) -> None:
        pass
