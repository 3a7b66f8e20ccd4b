"""Timing across ranks, where the slowest one sets the time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from thinwire._bench.report import Event, Section
from thinwire._bench.timing import Sample, take_turns
from thinwire._collective.group import Group


@dataclass
class Turns:
    group: Group
    rounds: int
    tell: Callable[[Event], None]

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

        self.tell({"event": "begin", "what": what, "rounds": self.rounds + 1})
        samples = take_turns(
            {name: partial(turn, call) for name, call in contenders.items()},
            self.rounds,
            before=line_up,
            warm_up=1,
            after_round=lambda: self.tell({"event": "round"}),
        )
        rows = {}
        for name, own in samples.items():
            slowest = self.group.all_reduce(np.array(own.seconds) * 1e3 / calls, "max")
            sample = Sample(slowest.tolist(), [])
            rows[name] = {"name": name, "ms": sample.median, "spread_ms": sample.spread}
            rows[name]["turns_ms"] = sample.seconds
        return rows

    def report(self, section: Section) -> None:
        hosts = len(set(self.group.hosts))
        about = {"ranks": self.group.size, "hosts": hosts, "engine": self.group.engine}
        self.tell({"event": "section", "section": about | section})
