"""The options of ``Swarm.average`` that the optimizers pass on."""

import difflib
import inspect
from collections.abc import Iterable, Sequence

ROUND_OPTIONS = (
    "min_group_size",
    "quorum",
    "matchmaking_time",
    "timeout",
    "reply_codec",
    "part_bytes",
)
"""These leave all peers with one state."""


def check_options(given: Iterable[str], known: Sequence[str], taker: type) -> None:
    """Finds a misspelling at once, which ``**options`` would keep until the first round."""
    if unknown := [name for name in given if name not in known]:
        own = inspect.signature(taker).parameters
        [nearest] = difflib.get_close_matches(unknown[0], [*own, *known], n=1, cutoff=0)
        raise TypeError(
            f"unknown option {unknown[0]!r}: did you mean {nearest!r}? "
            f"(a round takes {', '.join(known)})"
        )
