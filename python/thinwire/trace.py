"""A timeline of what the library does, for Perfetto or Chrome.

``THINWIRE_TRACE=PREFIX``, or ``thinwire run --trace PREFIX``, makes rank r write
``PREFIX<r>.json``. ``thinwire trace PREFIX`` merges those files into one.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from thinwire import _core
from thinwire._base.arguments import as_int
from thinwire._core import trace as _trace
from thinwire._errors import DecodeError

__all__ = ["enabled", "flush", "merge", "span", "start", "stop"]

Event = dict[str, Any]

_VERSION = 1
_FIRST_TRACK = 10_000
"""Above every rank, as Perfetto numbers processes and threads together."""


def start(prefix: str | os.PathLike[str], *, rank: int | None = None) -> None:
    """Record this process into ``<prefix><rank>.json``. The rank defaults to the launcher's."""
    rank = _core.launched_rank() if rank is None else rank
    _trace.start(os.fsencode(prefix), as_int(rank))


def flush() -> None:
    """Write the spans that have ended. The file is then valid JSON, as it is after exit."""
    _trace.flush()


def stop() -> None:
    _trace.stop()


def enabled() -> bool:
    return _trace.enabled()


class span:
    """Opens a span, which ends with ``close()`` or its ``with`` block, if tracing is on."""

    def __init__(self, name: str, *, lane: str = "user") -> None:
        self._core = _trace.Span(_encodable(name), _encodable(lane))

    def close(self) -> None:
        self._core.close()

    def __enter__(self) -> "span":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def merge(paths: Iterable[str | os.PathLike[str]]) -> list[Event]:
    """The ranks' events, on one clock. Each rank is a process, and each lane's thread a track."""
    merged: list[Event] = []
    ranks: dict[int, Path] = {}
    tracks = _FIRST_TRACK
    for path in map(Path, paths):
        try:
            rank, events = _read(path, tracks)
        except DecodeError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not one rank's whole trace") from error
        if rank in ranks:
            raise ValueError(f"{ranks[rank]} and {path} are both of rank {rank}")
        ranks[rank] = path
        tracks = max((event.get("tid", 0) for event in events), default=0) or tracks
        merged += events
    spans = [event for event in merged if event["ph"] == "X"]
    origin = min((event["ts"] for event in spans), default=0)
    for event in spans:
        event["ts"] = (event["ts"] - origin) / 1000
    spans.sort(key=lambda event: (event["ts"], -event["dur"]))
    return [event for event in merged if event["ph"] == "M"] + spans


def _read(path: Path, tracks_before: int) -> tuple[int, list[Event]]:
    """Times are whole nanoseconds of the wall clock, which a float could not hold."""
    head, *events = json.loads(path.read_bytes())
    if (version := head["args"]["version"]) != _VERSION:
        raise DecodeError(f"{path} has version {version!r}, and this Thinwire reads {_VERSION}")
    rank, offset = int(head["args"]["rank"]), int(head["args"]["clock_offset"]) * 1000
    pid = rank + 1  # Perfetto keeps 0 for the kernel.
    found: list[Event] = [_name("process_name", f"rank {rank}", pid=pid)]
    lanes: dict[int, str] = {}
    tracks: dict[tuple[int, int], int] = {}
    begun: Event = {}
    for event in events:
        place = event["pid"], event["tid"]
        if event["ph"] == "B":
            begun = event
        elif event["ph"] == "E":
            began = round(begun["ts"] * 1000)
            times = {"ts": offset + began, "dur": (round(event["ts"] * 1000) - began) / 1000}
            found.append(
                {"name": event["name"], "ph": "X", "pid": pid, "tid": tracks[place]} | times
            )
        elif event["name"] == "process_name":
            lanes[event["pid"]] = event["args"]["name"]
        else:
            tracks[place] = tracks_before + len(tracks) + 1
            label = f"{lanes[event['pid']]}: {event['args']['name']}"
            found.append(_name("thread_name", label, pid=pid, tid=tracks[place]))
    return rank, found


def _encodable(text: str) -> str:
    """A file's name may hold lone surrogates."""
    return text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text


def _name(kind: str, name: str, **place: int) -> Event:
    return {"name": kind, "ph": "M", **place, "args": {"name": name}}
