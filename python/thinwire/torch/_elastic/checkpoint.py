"""What a host saves beside its model and its optimizer."""

from collections.abc import Mapping
from typing import Any

from thinwire._errors import DecodeError
from thinwire.torch._elastic.grants import Grants
from thinwire.torch._elastic.run import Run
from thinwire.torch._elastic.tally import Tally


def save(run: Run, tally: Tally, grants: Grants, layout: int, peer_id: str) -> dict[str, Any]:
    parts = run.mirror.slices.values()
    return {
        "layout": layout,
        "peer": peer_id,
        "run": run.state(),
        "shared": [part.shared.clone() for part in parts],
        "unsent": [part.own_state() for part in parts],
        "unsent_steps": [tally.steps - part.sent_at for part in parts],
        "counts": [tally.step, tally.samples, tally.solo_steps],
        "stream_end": grants.stream_end,
    }


def restore(
    saved: Mapping[str, Any] | None,
    run: Run,
    tally: Tally,
    grants: Grants,
    layout: int,
    first_step: int,
) -> None:
    """With nothing saved, the model's weights count as ``first_step`` steps that it took alone."""
    if saved is None:
        tally.step_offset = tally.solo_steps = first_step
        tally.resumed_samples = grants.stream_end = first_step * tally.samples_per_step
        return
    if saved.get("layout") != layout:
        raise ValueError("the state is another model's, or was saved with other frozen parameters")
    try:
        run.load(saved["run"])
        own = zip(saved["shared"], saved["unsent"], saved["unsent_steps"], strict=True)
        for part, (shared, unsent, steps) in zip(run.mirror.slices.values(), own, strict=True):
            part.shared.copy_(shared)
            part.load_own_state(unsent)
            part.sent_at = -steps
        tally.step_offset, tally.resumed_samples, tally.solo_steps = saved["counts"]
        grants.stream_end, tally.earlier_id = saved["stream_end"], saved["peer"]
        tally.run_samples = run.counts.samples
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise DecodeError(f"the state is damaged ({error!r})") from None
