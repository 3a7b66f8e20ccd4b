"""``thinwire trace``: merges the ranks' timelines into one file."""

import argparse
import json
import re
from pathlib import Path

from thinwire import trace
from thinwire._cli.text import printable

HELP = "merge the ranks' timelines into one file for Perfetto"
DESCRIPTION = "Merges the files of `thinwire run --trace PREFIX`, or of THINWIRE_TRACE."

_MAX_CLOCK_SKEW = 1.0
"""The allowed difference between the ranks' clocks, in seconds."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="PREFIX", help="or the files themselves")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("timeline.json"), help="(default: timeline.json)"
    )


def main(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    try:
        paths = [path for source in arguments.sources for path in _find_files(source)]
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


def _find_files(source: str) -> list[Path]:
    """Returns the trace files for a path or a prefix, skipping files left by an earlier run."""
    if Path(source).is_file():
        return [Path(source)]
    first = Path(f"{source}0")
    if not (
        found := [
            path for path in first.parent.glob("*") if _belongs_to_prefix(path, first.name[:-1])
        ]
    ):
        raise ValueError(f"there is no file {source}, nor any like {source}0.json")
    latest = max(_read_header_field(path, "started") or 0 for path in found) / 1e6
    stale = [path for path in found if path.stat().st_mtime < latest - _MAX_CLOCK_SKEW]
    for path in stale:
        print(f"Leaving out {printable(path)}, which is from an earlier run.")
    return sorted(set(found) - set(stale), key=lambda path: (len(path.name), path.name))


def _belongs_to_prefix(path: Path, prefix: str) -> bool:
    """Returns whether ``path`` is a trace file with this prefix.

    The name alone is ambiguous: run10.json may be rank 10 of "run", or rank 0 of "run1".
    """
    match = re.fullmatch(re.escape(prefix) + r"(\d+)\.json", path.name)
    return match is not None and _read_header_field(path, "rank") in (None, int(match[1]))


def _read_header_field(path: Path, field: str) -> int | None:
    with path.open("rb") as file:
        found = re.search(rb'"%b":(\d+)' % field.encode(), file.read(200))
    return int(found[1]) if found else None
