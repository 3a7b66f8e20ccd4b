"""Records a timeline of the library's work, for Perfetto or Chrome's trace viewer.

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
"""Track ids start above every rank, because Perfetto's processes and threads share one id space."""


def start(prefix: str | os.PathLike[str], *, rank: int | None = None) -> None:
    """Start recording this process into ``<prefix><rank>.json``, and end any earlier trace.

    Args:
        prefix: The start of the file's path.
        rank: The rank in the file's name. The default is the rank that the launcher assigned.

    Raises:
        ValueError: The file cannot be written.
    """
    rank = _core.launched_rank() if rank is None else rank
    _trace.start(os.fsencode(prefix), as_int(rank))


def flush() -> None:
    """Write the spans that have ended. The file is then valid JSON, as it is after exit."""
    _trace.flush()


def stop() -> None:
    """Stop recording and close the file. Does nothing if tracing is off."""
    _trace.stop()


def enabled() -> bool:
    """Check whether tracing is on.

    Returns:
        True if a trace is being recorded.
    """
    return _trace.enabled()


class span:
    """An interval in the timeline, from construction until ``close`` or the end of a ``with``.

    A span does nothing if tracing is off.

    Args:
        name: The span's label.
        lane: The name of the group of rows in which a trace viewer shows the span.
    """

    def __init__(self, name: str, *, lane: str = "user") -> None:
        self._core = _trace.Span(_encodable(name), _encodable(lane))

    def close(self) -> None:
        """End the span. Later calls do nothing."""
        self._core.close()

    def __enter__(self) -> "span":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def merge(paths: Iterable[str | os.PathLike[str]]) -> list[Event]:
    """Merge the ranks' trace files onto one clock.

    Args:
        paths: One file for each rank.

    Returns:
        Events in Chrome's trace format. Each rank is a process, and each thread of a lane is a
        track. Times are in microseconds from the start of the first span.

    Raises:
        OSError: A file cannot be read.
        DecodeError: A file has another format version.
        ValueError: A file is not one rank's complete trace, or two files have the same rank.
    """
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
    """Returns a file's rank and its events, with tracks numbered after ``tracks_before``.

    Start times are integer nanoseconds of the wall clock, which a float could not hold exactly.
    """
    header, *events = json.loads(path.read_bytes())
    if (version := header["args"]["version"]) != _VERSION:
        raise DecodeError(f"{path} has version {version!r}, and this Thinwire reads {_VERSION}")
    rank, offset = int(header["args"]["rank"]), int(header["args"]["clock_offset"]) * 1000
    pid = rank + 1  # Perfetto keeps 0 for the kernel.
    converted: list[Event] = [_metadata_event("process_name", f"rank {rank}", pid=pid)]
    lanes: dict[int, str] = {}
    tracks: dict[tuple[int, int], int] = {}
    begun: Event = {}
    for event in events:
        ids = event["pid"], event["tid"]
        if event["ph"] == "B":
            begun = event
        elif event["ph"] == "E":
            began = round(begun["ts"] * 1000)
            times = {"ts": offset + began, "dur": (round(event["ts"] * 1000) - began) / 1000}
            converted.append(
                {"name": event["name"], "ph": "X", "pid": pid, "tid": tracks[ids]} | times
            )
        elif event["name"] == "process_name":
            lanes[event["pid"]] = event["args"]["name"]
        else:
            tracks[ids] = tracks_before + len(tracks) + 1
            label = f"{lanes[event['pid']]}: {event['args']['name']}"
            converted.append(_metadata_event("thread_name", label, pid=pid, tid=tracks[ids]))
    return rank, converted


def _encodable(text: str) -> str:
    """Escapes lone surrogates, which a file name may contain and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text


def _metadata_event(kind: str, name: str, **ids: int) -> Event:
    return {"name": kind, "ph": "M", **ids, "args": {"name": name}}
