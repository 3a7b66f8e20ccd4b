"""Runs clang-tidy on the given files, skipping those that passed before and have not changed.

The cache key covers a file's compile command and the contents of everything it includes, as Ninja
recorded in the last build. Paths are relative to the checkout, so a fresh clone shares the cache.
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
CACHE_DIR = (
    Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "thinwire" / "clang-tidy"
)


def includes_by_object():
    listing = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True)
    records = [record.splitlines() for record in listing.strip().split("\n\n")]
    return {
        title.partition(":")[0]: [BUILD / line.strip() for line in lines]
        for title, *lines in records
        if title.endswith("(VALID)")
    }


@functools.cache
def file_digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def keys_by_source():
    """Returns the cache keys. A source outside this build has none, and is checked every time."""
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    includes, keys = includes_by_object(), {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = entry["command"].split()
        if files := includes.get(words[words.index("-o") + 1]):
            inputs = [version, entry["command"].replace(str(ROOT), "")]
            inputs += map(file_digest, [ROOT / ".clang-tidy", *files])
            keys[Path(entry["file"])] = hashlib.sha256("\n".join(inputs).encode()).hexdigest()
    return keys


def run_clang_tidy(source, key):
    if key and (CACHE_DIR / key).exists():
        return True
    done = subprocess.run(["clang-tidy", "-p", BUILD, "--quiet", source], capture_output=True)
    if done.returncode != 0:
        print((done.stdout + done.stderr).decode(), flush=True)
    elif key:
        (CACHE_DIR / key).touch()
    return done.returncode == 0


if __name__ == "__main__":
    CACHE_DIR.mkdir(parents=True, exist_ok=True)
    sources = [Path(name).resolve() for name in sys.argv[1:]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(run_clang_tidy, sources, map(keys_by_source().get, sources)))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(not all(results))
