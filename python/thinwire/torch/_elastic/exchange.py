"""Moves values between a host's model and its mirror, at a moment when the model is at rest."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from thinwire.torch._elastic.mirror import Mirror, MirroredSlice, Write
from thinwire.torch._elastic.model import HostModel
from thinwire.torch._local.lookahead import Lookahead


class Visit(NamedTuple):
    """A slice to read into the mirror, after any write. All of a host's ranks make the visit."""

    name: str
    tensor_name: str
    rows: tuple[int, int] | None
    write: tuple[torch.Tensor, bool] | None
    looks_ahead: bool


def plan_visits(
    mirror: Mirror, wanted: Iterable[MirroredSlice], *, looks_ahead: bool, takes_all: bool
) -> list[Visit]:
    """Takes the mirror's pending writes, and adds the ``wanted`` slices.

    Without ``takes_all``, what ``sync`` has set aside stays in the mirror.
    """
    wanted, visits = set(wanted), []
    for part in mirror.slices.values():
        write = part.take_write(with_change=takes_all or not part.replaces_model)
        if write or part in wanted:
            rows = part.rows and (part.rows.start, part.rows.stop)
            is_ahead = looks_ahead and part in wanted
            visits.append(Visit(part.name, part.parameter_name, rows, write, is_ahead))
    return visits


def make_visits(
    visits: Sequence[Visit], model: HostModel, mirror: Mirror | None, ahead: Lookahead, step: int
) -> None:
    """A collective among the host's ranks. Only one of them has the ``mirror``."""
    for name, group in itertools.groupby(visits, lambda visit: visit.tensor_name):
        own = list(group)
        with model.whole(name, writes=any(visit.write for visit in own)) as whole:
            for visit in own:
                span = visit.rows and slice(*visit.rows)
                rows, write = whole[span or ...], visit.write and Write(*visit.write)
                exact = model.write(name, rows, write) if write else rows
                if mirror is None:
                    continue
                part = mirror.slices[visit.name]
                if exact.dtype != rows.dtype:
                    part.keep_remainder((exact - rows).cpu())
                if visit.looks_ahead and (parameter := model.lookahead_source(name)) is not None:
                    rows = rows.to(
                        part.shared.dtype, memory_format=torch.contiguous_format, copy=True
                    )
                    ahead.add_to(rows, parameter, span)
                part.values().copy_(rows)
                part.read_at = step
                if write and write.replaces:
                    part.sent_at = step
