"""Runs clang-tidy on the given files, except those that have passed it before in the same form.

A file's form is its compile command and the text of all that it includes, which Ninja recorded in
the last build. Paths count from the checkout, so that a fresh clone finds the same results.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "thinwire" / "clang-tidy"


def includes_by_object():
    listing = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True)
    records = [record.splitlines() for record in listing.strip().split("\n\n")]
    return {
        title.partition(":")[0]: [BUILD / line.strip() for line in lines]
        for title, *lines in records
        if title.endswith("(VALID)")
    }


@functools.cache
def digest_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def keys_by_source():
    """A source that this build does not compile has no key, and is checked every time."""
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    includes, keys = includes_by_object(), {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = entry["command"].split()
        if files := includes.get(words[words.index("-o") + 1]):
            form = [version, entry["command"].replace(str(ROOT), "")]
            form += map(digest_of, [ROOT / ".clang-tidy", *files])
            keys[Path(entry["file"])] = hashlib.sha256("\n".join(form).encode()).hexdigest()
    return keys


def passes(source, key):
    if key and (PASSED / key).exists():
        return True
    done = subprocess.run(["clang-tidy", "-p", BUILD, "--quiet", source], capture_output=True)
    if done.returncode != 0:
        print((done.stdout + done.stderr).decode(), flush=True)
    elif key:
        (PASSED / key).touch()
    return done.returncode == 0


if __name__ == "__main__":
    PASSED.mkdir(parents=True, exist_ok=True)
    sources = [Path(name).resolve() for name in sys.argv[1:]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, sources, map(keys_by_source().get, sources)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(not all(results))
