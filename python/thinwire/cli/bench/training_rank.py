"""A rank's side of ``thinwire bench training``."""

from collections.abc import Callable
from functools import partial

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from thinwire.cli.bench.training import ALONE, FP16_HOOK, PLAIN
from thinwire.cli.bench.turns import Turns
from thinwire.demo import text
from thinwire.demo.training import Trainer

_STEPS_IN_A_TURN = 4
_STEPS_TO_SETTLE = 6
"""By then ``auto`` has made its first choices."""


def measure(turns: Turns, codecs: list[str]) -> None:
    corpus = text.load()
    hooked = Trainer(corpus, None)
    hooked.model.register_comm_hook(None, fp16_compress_hook)
    ours = {codec: Trainer(corpus, codec) for codec in codecs}
    contenders: dict[str, Callable[[], object]] = {
        ALONE: partial(Trainer(corpus, None).step, communicate=False),
        PLAIN: Trainer(corpus, None).step,
        FP16_HOOK: hooked.step,
    }
    for codec, trainer in ours.items():
        contenders[codec] = trainer.step
        for _ in range(_STEPS_TO_SETTLE if codec.startswith("auto") else 0):
            trainer.step()

    rows = turns.take("a DDP step", contenders, calls=_STEPS_IN_A_TURN)
    for codec, trainer in ours.items():
        stats = trainer.compression.stats()
        rows[codec]["wait_ms"] = 1e3 * stats["wait_seconds"] / stats["steps"]
        if decision := trainer.compression.decision:
            rows[codec] |= {"choice": decision.summary, "forecast_ms": 1e3 * decision.step_seconds}
            rows[codec]["explanation"] = str(decision)
    results = [row | {"peer": name not in ours} for name, row in rows.items()]
    turns.report({"what": "training", "results": results})
