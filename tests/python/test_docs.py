"""Runs the manual's programs, and checks its names, messages and links.

A fence with a title is a whole program, and its first line is the command that runs it. Any other
Python fence is a fragment.
"""

import ast
import contextlib
import os
import pkgutil
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ranks import DEADLINE, free_port, in_processes
from test_surface import public_modules
from test_transformers import save_tiny_model

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def fences(page, language):
    """Returns the title and the text of each fence of that language."""
    pattern = rf'^```{language}(?: title="(.*?)")?\n(.*?)^```$'
    return re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)


PROGRAMS = {
    f"{page.stem}/{title}": text
    for page in PAGES
    for title, text in fences(page, "python")
    if title
}


def run_shells(folder, *scripts):
    """Runs the scripts side by side as a user's shells would, and returns their outputs."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with contextlib.ExitStack() as stack:
        shells = []
        for script in scripts:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            shell = subprocess.Popen(
                ["bash", "-ec", script],
                cwd=folder,
                env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            stack.callback(stop, shell)
            shells.append((shell, log))
        outputs = []
        for shell, log in shells:
            status = shell.wait(2 * DEADLINE)
            log.seek(0)
            outputs.append(log.read())
            assert status == 0, outputs[-1]
        return outputs


def stop(shell):
    if shell.poll() is None:
        os.killpg(shell.pid, signal.SIGTERM)
        shell.wait()


@pytest.mark.timeout(3 * DEADLINE)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs(name, tmp_path):
    (tmp_path / Path(name).name).write_text(PROGRAMS[name])
    [output] = run_shells(tmp_path, PROGRAMS[name].splitlines()[0].removeprefix("# "))
    assert output.strip()
    for promised in re.findall(r"^ *print\(.*\)  # (\[.*\])$", PROGRAMS[name], re.MULTILINE):
        assert promised in output


def test_each_guide_has_a_program():
    guides = "pytorch slow-links swarm model-parallel gossip store codecs collectives cluster"
    assert {name.split("/")[0] for name in PROGRAMS} >= set(guides.split())


def save_model(_, folder):
    save_tiny_model(folder)


@pytest.mark.timeout(6 * DEADLINE)
@pytest.mark.usefixtures("namespaces")
def test_the_tutorial_works(tmp_path):
    """A tiny model stands in for the pretrained one, and loopback for the two machines."""
    page = ROOT / "docs/tutorial.md"
    [(_, script)] = fences(page, "python")
    in_processes(1, save_model, tmp_path)
    (tmp_path / "fine_tune.py").write_text(script.replace("distilbert/distilgpt2", "model"))
    _, info, alone, capped, resumed, secret, variables, launch = (
        text for _, text in fences(page, "sh")
    )

    def train(*scripts):
        output = run_shells(tmp_path, *scripts)[0]
        [loss] = re.findall(r"held-out loss (\S+)", output)
        assert float(loss) < 4.85  # That is the loss of guessing among the model's 128 letters.
        return output

    assert "nothing to compress" in train(info + alone)
    assert "20 steps sent" in train(capped)
    assert "10 steps sent" in train(resumed)
    run_shells(tmp_path, secret)
    commands = (variables + launch).replace("eth0", "lo")
    commands = commands.replace("10.0.0.1", f"127.0.0.1 --master-port {free_port()}")
    run_shells(tmp_path, "mkdir second; cp -r fine_tune.py secret.txt model second")
    second = "cd second\n" + commands.replace("NODE=0", "NODE=1")
    assert "20 steps sent" in train(commands, second)


def names_in(text):
    """Returns the dotted names of Thinwire that ``text`` uses."""
    found = re.findall(r"(?<![\w./\"-])(?:tw|thinwire)((?:\.[A-Za-z_]\w*)+)", text)
    files = (".pt", ".rank", ".h", ".json")
    return {f"thinwire{name}" for name in found if not name.endswith(files)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_uses_only_names_that_exist(page):
    for _, text in fences(page, "python"):
        ast.parse(text)
    for name in names_in(page.read_text()) - {"thinwire.progress"}:  # That is a logger.
        pkgutil.resolve_name(name)


def test_a_wrong_name_is_noticed():
    [name] = names_in("Call `tw.Group.all_reduse(x)`.")
    with pytest.raises(AttributeError):
        pkgutil.resolve_name(name)


def test_troubleshooting_quotes_real_messages():
    suffixes = (".py", ".cpp", ".h", ".cu", ".cmake")
    files = [path for name in ("python", "src", "cmake") for path in (ROOT / name).rglob("*")]
    source = "".join(path.read_text() for path in files if path.suffix in suffixes)
    source = re.sub(r'",?\s+f?"', "", source)  # Joins the literals of a wrapped message.
    messages = fences(ROOT / "docs/troubleshooting.md", "text")
    pieces = [piece.strip() for _, message in messages for piece in message.split("...")]
    assert len(messages) > 20
    assert [piece for piece in pieces if piece not in source] == []


@pytest.mark.timeout(3 * DEADLINE)
def test_the_site_builds_with_no_broken_link_and_has_the_whole_api(tmp_path):
    run_shells(ROOT, f"mkdocs build --strict --site-dir {tmp_path}")
    anchors = set(re.findall(r'id="([\w.]+)"', (tmp_path / "docs/api.html").read_text()))
    public = {
        f"{module.__name__}.{name}"
        for module in public_modules()
        for name in getattr(module, "__all__", ())
        if not module.__name__.startswith("thinwire.demo")
    }
    assert public - anchors == set()
    assert "all_reduce" in (tmp_path / "search/search_index.json").read_text()
