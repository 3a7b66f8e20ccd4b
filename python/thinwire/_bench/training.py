"""The code that each rank runs for ``thinwire bench training``."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from thinwire._bench.context import BenchmarkContext
from thinwire._collective.group import Group

NO_COMMUNICATION, PLAIN_DDP = "no communication", "plain DDP"
BASELINES = (PLAIN_DDP, "tuned DDP", "fp16 hook", "tuned fp16 hook")
TUNED_DDP_OPTIONS: dict[str, Any] = {"bucket_cap_mb": 2, "gradient_as_bucket_view": True}
_STEPS_PER_SAMPLE = 4
_STEPS_TO_SETTLE = 32
"""After this many steps, ``auto`` has measured the link and seen the loss flatten."""


def measure(context: BenchmarkContext, codecs: list[str]) -> None:
    """Times a DDP step with each codec, with the PyTorch baselines and without communication."""
    # Only the ranks need PyTorch, which takes seconds to import.
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    from thinwire.demo._training import Trainer

    if context.gloo_error:
        sys.exit(f"thinwire bench: DDP has no Gloo: {context.gloo_error}")
    trainers = {codec: Trainer(codec) for codec in codecs}
    variants: dict[str, Callable[[], object]] = {
        NO_COMMUNICATION: partial(Trainer(None).step, communicate=False)
    }
    for name in BASELINES:
        baseline = Trainer(None, **TUNED_DDP_OPTIONS if "tuned" in name else {})
        if "fp16" in name:
            baseline.model.register_comm_hook(None, fp16_compress_hook)
        variants[name] = baseline.step
    for codec, trainer in trainers.items():
        variants[codec] = trainer.step
        for _ in range(_STEPS_TO_SETTLE if codec.startswith("auto") else 0):
            trainer.step()

    rows = context.time_variants("a DDP step", variants, calls=_STEPS_PER_SAMPLE)
    for codec, trainer in trainers.items():
        stats = trainer.compression.stats()
        rows[codec]["wait_ms"] = 1e3 * stats["wait_seconds"] / stats["steps"]
        decision = trainer.compression.decision
        rows[codec]["error"] = (
            decision.error_budget if decision else _measure_error(codec, context.group)
        )
        if decision:
            rows[codec] |= {"choice": decision.summary, "forecast_ms": 1e3 * decision.step_seconds}
            rows[codec]["explanation"] = str(decision)
    results = [row | {"peer": name not in trainers} for name, row in rows.items()]
    context.add_section("DDP step", {"what": "training", "results": results})


def _measure_error(codec: str, group: Group) -> float:
    """Returns the relative squared error of an all-reduce of normally distributed values."""
    import torch

    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(group.rank))
    exact, coded = group.all_reduce(x.clone()), group.all_reduce(x, codec=codec, key=codec)
    return float((coded - exact).square().sum() / exact.square().sum())
