"""``thinwire demo``: the same training run over a slow link, without and with Thinwire."""

import argparse
import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinwire._base.units import describe_rate, parse_rate
from thinwire._bench import runner
from thinwire._bench.demo import SLOW_LINK_RUNS, measure, measure_fine_tune, measure_slow_link
from thinwire._cli.options import add_plot_option, argument_type, positive_int, require_torch
from thinwire._cli.text import print_plot_path, print_table
from thinwire._core import Codec
from thinwire._launch.hosts import Hosts, HostsUnavailableError
from thinwire.demo import text

HELP = "train a transformer over a slow link, without and with Thinwire"
DESCRIPTION = """Trains a byte-level transformer twice over a capped link, with plain DDP and with
Thinwire, and compares step time, bytes sent and validation loss. With --model, it fine-tunes that
pretrained model under Hugging Face's Trainer. With --seconds, local steps race three other methods
over a link that no codec can hide."""

_DEFAULTS = {"link": 100 * 10**6, "codec": Codec("eden2"), "steps": 60}
_MODEL_DEFAULTS = {"link": 300 * 10**6, "codec": Codec("auto"), "steps": 10}
_SLOW_LINK = 25 * 10**5
_UNCAPPED = 0


@dataclass
class Run:
    """The measurements of one training run."""

    name: str
    seconds: list[float] = field(default_factory=list)
    sent: list[float] = field(default_factory=list)
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Pairs of training time in seconds and validation loss."""

    @property
    def step_time(self) -> float:
        """The mean, without the first step, which includes the start."""
        return statistics.mean(self.seconds[1:] or self.seconds)

    @property
    def loss(self) -> float:
        return self.curve[-1][1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--ranks", type=positive_int, default=2, metavar="N", help="default: 2")
    add(
        "--link",
        type=argument_type(_parse_link),
        metavar="RATE",
        help=_LINK_HELP,
    )
    add("--codec", type=argument_type(Codec), help="default: eden2, or auto with --model")
    add("--steps", type=positive_int, help="of each run (default: 60, or 10 with --model)")
    add("--seconds", type=positive_int, help="race for so long, in place of a number of steps")
    add("--model", metavar="NAME", help="a causal language model's hub id or folder")
    add("--text", type=argument_type(text.load), metavar="FILE", help=_TEXT_HELP)
    add_plot_option(parser, "loss against wall time", "thinwire-demo.png")


_LINK_HELP = """the cap on each host's link, or none (default: 100mbit, 300mbit with --model, and
2.5mbit with --seconds)"""
_TEXT_HELP = "what to learn from (default: the language reference that comes with Python)"


def _parse_link(rate: str) -> int:
    return _UNCAPPED if rate == "none" else parse_rate(rate)


def main(arguments: argparse.Namespace) -> int:
    if arguments.ranks < 2:
        arguments.parser.error("the demo needs at least 2 ranks")
    if arguments.seconds and (arguments.model or arguments.codec or arguments.steps):
        arguments.parser.error("--seconds goes without --model, --codec and --steps")
    require_torch()
    if arguments.seconds:
        return _race_on_slow_link(arguments)
    for name, default in (_MODEL_DEFAULTS if arguments.model else _DEFAULTS).items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
    if not arguments.model:
        return _race(arguments, "Training a transformer of 3.3M parameters", measure)
    if not all(map(importlib.util.find_spec, ("accelerate", "transformers"))):
        raise ValueError("--model needs transformers: pip install 'thinwire[transformers]'")
    from thinwire.demo import _pretrained

    with tempfile.TemporaryDirectory() as folder:
        corpus = text.decode(arguments.text or text.load())
        count = _pretrained.prepare(arguments.model, corpus, folder)
        what = f"Fine-tuning {arguments.model}, of {count / 1e6:.3g}M parameters"
        return _race(arguments, what, measure_fine_tune, folder)


def _make_hosts(arguments: argparse.Namespace) -> tuple[Hosts | None, str]:
    """Returns the hosts, or None for loopback, and a description of their link."""
    try:
        if arguments.link:
            return Hosts(arguments.ranks, arguments.link), describe_rate(arguments.link)
    except HostsUnavailableError as error:
        print(f"The link cannot be capped here: {error}.")
        print("Running uncapped: expect fewer bytes, but little gain in speed.")
    return None, "loopback, uncapped"


def _race(arguments: argparse.Namespace, what: str, job: Callable[..., None], *extra: str) -> int:
    hosts, link = _make_hosts(arguments)
    title = f"{arguments.ranks} ranks, {arguments.steps} steps, {link}"
    print(f"{what}: {title}", flush=True)

    runs = plain, compressed = Run("plain DDP"), Run(f"Thinwire {arguments.codec}")
    _train(
        runs, arguments, hosts, (job, arguments.text, arguments.codec.name, arguments.steps, *extra)
    )
    _print_table(runs)
    print(
        f"{compressed.name}: {plain.step_time / compressed.step_time:.1f} x the speed, "
        f"{sum(compressed.sent) / sum(plain.sent):.1%} of the bytes, "
        f"loss {compressed.loss / plain.loss - 1:+.2%}."
    )
    _plot(runs, title, arguments.plot)
    return 0


def _race_on_slow_link(arguments: argparse.Namespace) -> int:
    arguments.link = _SLOW_LINK if arguments.link is None else arguments.link
    hosts, link = _make_hosts(arguments)
    title = f"{arguments.ranks} ranks, {arguments.seconds} s or more each, {link}"
    print(f"Training a transformer of 3.3M parameters: {title}", flush=True)

    runs = [Run(name) for name in SLOW_LINK_RUNS]
    _train(runs, arguments, hosts, (measure_slow_link, arguments.text, arguments.seconds))
    _print_table(runs)
    print("Steps taken:", ", ".join(f"{run.name} {len(run.seconds)}" for run in runs) + ".")
    _plot(runs, title, arguments.plot)
    return 0


def _train(
    runs: Sequence[Run], arguments: argparse.Namespace, hosts: Hosts | None, job: Sequence[Any]
) -> None:
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[loss]}"),
    )
    with progress.Progress(*columns, refresh_per_second=2) as bars:
        tasks = [bars.add_task(run.name, total=arguments.steps, loss="") for run in runs]

        def record(event: runner.Event) -> None:
            run, task = runs[event["run"]], tasks[event["run"]]
            if "loss" not in event:
                run.seconds.append(event["seconds"])
                run.sent.append(event["sent"])
                bars.advance(task)
                return
            run.curve.append((sum(run.seconds), event["loss"]))
            bars.update(task, loss=f"loss {run.loss:.3f}")
            if not bars.console.is_terminal:  # A log file cannot show a progress bar.
                print(f"{run.name}: step {len(run.seconds)}, loss {run.loss:.3f}", flush=True)

        runner.run(
            *job,
            hosts=hosts,
            ranks=arguments.ranks,
            backend="gloo",
            cores="default",
            on_event=record,
        )


def _print_table(runs: Sequence[Run]) -> None:
    rows = [
        (
            run.name,
            f"{run.step_time * 1e3:.0f} ms",
            f"{statistics.mean(run.sent[1:] or run.sent) / 1e6:.2f} MB",
            f"{sum(run.seconds):.1f} s",
            f"{run.loss:.4f}",
        )
        for run in runs
    ]
    print_table(("", "step time", "bytes sent per step", "training time", "validation loss"), rows)


def _plot(runs: Sequence[Run], title: str, path: Path | None) -> None:
    if path is None:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for run in runs:
        axes.plot(*zip(*run.curve, strict=True), marker="o", markersize=3, label=run.name)
    axes.set(title=title, xlabel="wall time spent training (s)", ylabel="validation loss")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
    print_plot_path(path)
