"""Timing across ranks, where the slowest one sets the time."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from thinwire._bench.report import Section, title
from thinwire._bench.runner import Event
from thinwire._bench.timing import Sample, take_turns
from thinwire._collective.group import Group


def is_installed_everywhere(group: Group, module: str) -> bool:
    return bool(group.all_reduce(np.array(importlib.util.find_spec(module) is not None), "min"))


@dataclass
class Turns:
    group: Group
    rounds: int
    where: Section
    """The link's description and its cap."""
    tell: Callable[[Event], None]
    """Takes progress: an event as a comparison begins, and an empty one after each round."""
    gloo_obstacle: str | None
    """Why Gloo cannot be used, or None if ``torch.distributed`` is initialised with it."""
    sections: list[Section] = field(default_factory=list)

    def take(
        self,
        what: str,
        contenders: Mapping[str, Callable[[], object]],
        reset: Callable[[], object] = lambda: None,
        calls: int = 1,
    ) -> dict[str, dict[str, Any]]:
        """The figures for one call of each. A turn is so many ``calls`` in a row."""

        def line_up() -> None:
            reset()
            self.group.barrier()

        def turn(call: Callable[[], object]) -> None:
            call()
            for _ in range(calls - 1):
                reset()  # Or sums of sums would overflow.
                call()

        self.tell({"what": what, "link": self.where["link"], "rounds": self.rounds + 1})
        samples = take_turns(
            {name: partial(turn, call) for name, call in contenders.items()},
            self.rounds,
            before=line_up,
            warm_up=1,
            after_round=lambda: self.tell({}),
        )
        rows = {}
        for name, own in samples.items():
            slowest = self.group.all_reduce(np.array(own.seconds) * 1e3 / calls, "max")
            sample = Sample(slowest.tolist())
            rows[name] = {"name": name, "ms": sample.median, "spread_ms": sample.spread}
            rows[name]["turns_ms"] = sample.seconds
        return rows

    def report(self, subject: str, figures: Section) -> None:
        group = self.group
        about = {"ranks": group.size, "hosts": group.host_count, "engine": group.engine}
        section = self.where | about | figures
        self.sections.append(section | {"title": title(subject, section)})
