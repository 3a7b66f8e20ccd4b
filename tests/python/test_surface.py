"""Pins the public API line by line. Programs depend on each line, so lines may only be added.

``python tests/python/test_surface.py`` rewrites surface.txt. A C++ header appears there as a
digest of its declarations, so review the header's own diff when the digest changes.
"""

import argparse
import dataclasses
import hashlib
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

import thinwire as tw
from commands import run_command
from ranks import Job
from stores import with_store
from thinwire._cli import make_parser
from thinwire.torch.decentralized import _mixing

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
# Only the library constructs these classes, so their constructors may change.
HANDLES = {
    "Group",
    "Work",
    "Window",
    "PendingRound",
    "Compression",
    "SwarmCompression",
    "PipelineCompression",
}


def public_modules(package=tw):
    yield package
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not module.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{module.name}"))


def signature_of(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # Functions of the C++ extension have no signature.
        return ""
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))


def members_of(kind):
    """Yields the names of a class's fields, methods and attributes set in ``__init__``."""
    for base in kind.__mro__:
        if not base.__module__.startswith("thinwire"):
            continue
        yield from vars(base).get("__annotations__", ())
        yield from (name for name in vars(base) if name == "__enter__" or name[0] != "_")
        if inspect.isfunction(
            constructor := vars(base).get("__init__")
        ) and not dataclasses.is_dataclass(base):
            yield from re.findall(
                r"self\.([a-z]\w*)(?=(?:, self\.\w+)*(?::[^=\n]+)? = )",
                inspect.getsource(constructor),
            )


def options_of(kind):
    """Returns the ``**options`` that a class passes on to its bases or to a swarm's round."""
    hint = inspect.signature(kind).parameters["options"].annotation
    if typed := re.fullmatch(r"Unpack\[(\w+)\]", str(hint)):
        return getattr(_mixing, typed[1]).__annotations__
    module = inspect.getmodule(kind)
    return getattr(module, "_ROUND_OPTIONS", getattr(module, "ROUND_OPTIONS", ()))


def describe(path, thing):
    """Yields the lines of surface.txt for one public name."""
    if not inspect.isclass(thing) or not thing.__module__.startswith("thinwire"):
        yield path + (signature_of(thing) if inspect.isfunction(thing) else "")
        return
    has_constructor = inspect.isfunction(thing.__init__) or issubclass(thing, tuple)
    yield path + (signature_of(thing) if has_constructor and thing.__name__ not in HANDLES else "")
    if issubclass(thing, Exception):
        yield from (f"{path} is a {base.__module__}.{base.__name__}" for base in thing.__bases__)
    if has_constructor and "options" in inspect.signature(thing).parameters:
        yield from (f"{path}(**{name})" for name in options_of(thing))
    for name in sorted(
        {name for name in members_of(thing) if name == "__enter__" or name[0] != "_"}
    ):
        member = getattr(thing, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{path}.{name}{signature_of(member) if is_method else ''}"


def python_lines():
    for module in public_modules():
        yield f"import {module.__name__}"
        for name in getattr(module, "__all__", ()):
            if not inspect.ismodule(thing := getattr(module, name)):
                yield from describe(f"{module.__name__}.{name}", thing)


def known_names(call, *arguments, **options):
    """Returns the valid names that the call's error lists when it refuses the name ``x``."""
    with pytest.raises(ValueError, match="'x'") as refusal:
        call(*arguments, **options)
    known = re.search(r"unknown .* 'x'.* \(known: (.*)\)", str(refusal.value))
    return known[1].split(", ") if known else []


def codec_lines():
    for name in [*tw.codec_names(), "int8+ef"]:
        yield f"codec {name}"
        for option in known_names(tw.Codec, f"{name}:x=x"):
            words = known_names(tw.Codec, f"{name}:{option}=x")
            yield from (f"codec {name}:{option}={word}" for word in words or ["NUMBER"])


def optimizer_lines(store):
    lines = []
    for name in known_names(store.set_optimizer, "x"):
        lines.append(f"optimizer {name}")
        lines += [f"optimizer {name}({key})" for key in known_names(store.set_optimizer, name, x=1)]
    return lines


def command_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from command_lines(command)
        elif action.dest != "help":
            takes = {None: "", 0: " (a flag)"}.get(action.nargs, f" {action.nargs}")
            if action.default and action.default is not argparse.SUPPRESS:
                takes += f" (default: {action.default})"
            yield f"{parser.prog} {' '.join(action.option_strings) or action.metavar}{takes}"


def keys_in(value):
    """Returns the path of every leaf in a JSON value, such as ``[].progress.step``."""
    if isinstance(value, list):
        return {f"[]{path}" for item in value for path in keys_in(item)} or {"[]"}
    if isinstance(value, dict):
        return {f".{key}{path}" for key, item in value.items() for path in keys_in(item)} or {""}
    return {""}


def json_lines():
    secret = tw.make_secret()
    with tw.Swarm("test", secret) as peer:
        for command, ranks, options in [
            ("info", 1, ""),
            ("codecs", 1, "--codec int8 --each"),
            ("status", 1, f"test {peer.address}"),
            ("bench", 2, "--size 4KiB --codec int8 --rounds 1"),
            ("bench training", 2, "--codec auto --rounds 1"),
            ("bench lowrank", 1, "--shape 96x96 --matrix-rank 4 --rounds 1"),
        ]:
            with Job(ranks) as job:
                for rank in range(ranks):
                    job.start(
                        rank, run_command, f"{command} {options} --json", THINWIRE_SECRET=secret
                    )
                paths = sorted(keys_in(json.loads(job.result(0)[0])))
            yield from (f"thinwire {command} --json prints {path}" for path in paths)


def variable_lines():
    sources = [*(ROOT / "src").rglob("*.cpp"), *(ROOT / "python/thinwire").rglob("*.py")]
    names = re.findall(r'"(THINWIRE_\w+)"', "".join(path.read_text() for path in sources))
    return [f"${name}" for name in sorted(set(names))]


def header_lines():
    for header in sorted((ROOT / "include").rglob("*.h")):
        words = re.findall(r"\w+|\S", re.sub(r"//.*|#include.*", "", header.read_text()))
        digest = hashlib.sha256(" ".join(words).encode()).hexdigest()[:12]
        yield f"#include <{header.relative_to(ROOT / 'include')}> {digest}"


def surface():
    [optimizers] = with_store(1, optimizer_lines)
    return [
        *python_lines(),
        *codec_lines(),
        *optimizers,
        *command_lines(make_parser()),
        *json_lines(),
        *variable_lines(),
        *header_lines(),
    ]


def test_the_surface_is_as_pinned():
    now, pinned = set(surface()), set(PINNED.read_text().splitlines())
    assert sorted(pinned - now) == [], "programs that use these may break"
    assert sorted(now - pinned) == [], "if these are meant to be public, pin them"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
