"""A rank's side of ``thinwire bench training``."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from thinwire._bench.turns import Turns
from thinwire._collective.group import Group
from thinwire._core import Codec

ALONE, PLAIN = "no communication", "plain DDP"
PEERS = (PLAIN, "tuned DDP", "fp16 hook", "tuned fp16 hook")
TUNING: dict[str, Any] = {"bucket_cap_mb": 2, "gradient_as_bucket_view": True}
_STEPS_IN_A_TURN = 4
_STEPS_TO_SETTLE = 6
"""By then ``auto`` has made its first choices."""


def measure(turns: Turns, codecs: list[str]) -> None:
    # Only the ranks need PyTorch, which takes seconds to import.
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    from thinwire.demo._training import Trainer

    if turns.gloo_obstacle:
        sys.exit(f"thinwire bench: DDP has no Gloo: {turns.gloo_obstacle}")
    ours = {codec: Trainer(codec) for codec in codecs}
    contenders: dict[str, Callable[[], object]] = {
        ALONE: partial(Trainer(None).step, communicate=False)
    }
    for name in PEERS:
        peer = Trainer(None, **TUNING if "tuned" in name else {})
        if "fp16" in name:
            peer.model.register_comm_hook(None, fp16_compress_hook)
        contenders[name] = peer.step
    for codec, trainer in ours.items():
        contenders[codec] = trainer.step
        for _ in range(_STEPS_TO_SETTLE if codec.startswith("auto") else 0):
            trainer.step()

    rows = turns.take("a DDP step", contenders, calls=_STEPS_IN_A_TURN)
    for codec, trainer in ours.items():
        stats = trainer.compression.stats()
        rows[codec]["wait_ms"] = 1e3 * stats["wait_seconds"] / stats["steps"]
        rows[codec]["error"] = _error_of(codec, turns.group)
        if decision := trainer.compression.decision:
            rows[codec] |= {"choice": decision.summary, "forecast_ms": 1e3 * decision.step_seconds}
            rows[codec]["explanation"] = str(decision)
    results = [row | {"peer": name not in ours} for name, row in rows.items()]
    turns.report("DDP step", {"what": "training", "results": results})


def _error_of(codec: str, group: Group) -> float:
    """That of an all-reduce of normal values, or for ``auto`` the most that it may make."""
    import torch

    if (budget := Codec(codec).error_budget) is not None:
        return budget
    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(group.rank))
    exact, coded = group.all_reduce(x.clone()), group.all_reduce(x, codec=codec, key=codec)
    return float((coded - exact).square().sum() / exact.square().sum())
