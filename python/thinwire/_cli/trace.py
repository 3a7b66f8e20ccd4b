"""``thinwire trace``: the ranks' timelines in one file."""

import argparse
import json
import re
from pathlib import Path

from thinwire import trace
from thinwire._cli.text import printable

HELP = "merge the ranks' timelines into one file for Perfetto"
DESCRIPTION = "Merges the files of `thinwire run --trace PREFIX`, or of THINWIRE_TRACE."

_SLACK = 1.0
"""Seconds by which the clocks of a job may differ."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="PREFIX", help="or the files themselves")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("timeline.json"), help="(default: timeline.json)"
    )


def main(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    try:
        paths = [path for source in arguments.sources for path in _files_of(source)]
        if output.exists() and any(output.samefile(path) for path in paths):
            raise ValueError(f"{output} is one of the files to merge: choose another with -o")
        events = trace.merge(paths)
        output.write_text(json.dumps({"traceEvents": events}, separators=(",", ":")))
    except (ValueError, OSError) as error:
        arguments.parser.exit(2, f"thinwire trace: {printable(error)}\n")
    spans = sum(event["ph"] == "X" for event in events)
    print(f"{printable(output)} has {spans:,} spans of {len(paths)} rank{'s' * (len(paths) != 1)}.")
    print("Open it at https://ui.perfetto.dev")
    return 0


def _files_of(source: str) -> list[Path]:
    if Path(source).is_file():
        return [Path(source)]
    first = Path(f"{source}0")
    if not (found := [path for path in first.parent.glob("*") if _is_of(path, first.name[:-1])]):
        raise ValueError(f"there is no file {source}, nor any like {source}0.json")
    latest = max(_from_head(path, "started") or 0 for path in found) / 1e6
    stale = [path for path in found if path.stat().st_mtime < latest - _SLACK]
    for path in stale:
        print(f"Leaving out {printable(path)}, which is from an earlier run.")
    return sorted(set(found) - set(stale), key=lambda path: (len(path.name), path.name))


def _is_of(path: Path, prefix: str) -> bool:
    """run10.json may be rank 10 of "run", or rank 0 of "run1"."""
    match = re.fullmatch(re.escape(prefix) + r"(\d+)\.json", path.name)
    return match is not None and _from_head(path, "rank") in (None, int(match[1]))


def _from_head(path: Path, field: str) -> int | None:
    with path.open("rb") as file:
        found = re.search(rb'"%b":(\d+)' % field.encode(), file.read(200))
    return int(found[1]) if found else None
