"""Times calls on all ranks and collects the results. The slowest rank determines each time."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from thinwire._bench.report import Section, format_title
from thinwire._bench.runner import Event
from thinwire._bench.timing import Sample, time_interleaved
from thinwire._collective.group import Group


def is_installed_everywhere(group: Group, module: str) -> bool:
    return bool(group.all_reduce(np.array(importlib.util.find_spec(module) is not None), "min"))


@dataclass
class BenchmarkContext:
    """One rank's state during a benchmark: its group, its settings and the results so far."""

    group: Group
    rounds: int
    link_info: Section
    """The link's description and its rate limit."""
    on_progress: Callable[[Event], None]
    """Receives an event when a comparison begins, and an empty event after each round."""
    gloo_error: str | None
    """Why Gloo cannot be used, or None if ``torch.distributed`` is initialised with it."""
    sections: list[Section] = field(default_factory=list)

    def time_variants(
        self,
        what: str,
        variants: Mapping[str, Callable[[], object]],
        reset: Callable[[], object] = lambda: None,
        calls: int = 1,
    ) -> dict[str, dict[str, Any]]:
        """Returns a row for each variant with its time per call.

        Each sample times ``calls`` consecutive calls.
        """

        def synchronize() -> None:
            reset()
            self.group.barrier()

        def call_repeatedly(call: Callable[[], object]) -> None:
            call()
            for _ in range(calls - 1):
                reset()  # Repeated in-place sums would otherwise overflow.
                call()

        self.on_progress({"what": what, "link": self.link_info["link"], "rounds": self.rounds + 1})
        samples = time_interleaved(
            {name: partial(call_repeatedly, call) for name, call in variants.items()},
            self.rounds,
            before=synchronize,
            warm_up=1,
            after_round=lambda: self.on_progress({}),
        )
        rows = {}
        for name, local in samples.items():
            slowest = self.group.all_reduce(np.array(local.seconds) * 1e3 / calls, "max")
            sample = Sample(slowest.tolist())  # This sample holds milliseconds, not seconds.
            rows[name] = {"name": name, "ms": sample.median, "spread_ms": sample.spread}
            rows[name]["turns_ms"] = sample.seconds
        return rows

    def add_section(self, subject: str, measurements: Section) -> None:
        group = self.group
        job_info = {"ranks": group.size, "hosts": group.host_count, "engine": group.engine}
        section = self.link_info | job_info | measurements
        self.sections.append(section | {"title": format_title(subject, section)})
