"""Maps loss against bytes for the choices behind local steps, on a model of 0.47M parameters.

Each run is simulated in one process. Plain DDP has the same weights and batches.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial

from harness import plot_path
from local_steps_model import Setting, simulate

INTERVALS = {100: 8, 400: 8, 4000: 32}
_published = partial(Setting, scales_step=False, lookahead=0)
_sparseloco = partial(_published, "top-k", unsent="set aside", divides_by_senders=True)
_diloco = partial(_published, "dense", bits=4, outer_rate=0.7, outer_momentum=0.6)
CURVES = {
    "low rank, as auto": [
        Setting(ratio=r, interval=h, delay=max(h // 4, 4), small_bits=8 if r < 1000 else 4)
        for r, h in INTERVALS.items()
    ],
    "top-k": [Setting("top-k", r, h, max(h // 4, 4)) for r, h in INTERVALS.items()],
    "dense EDEN": [
        Setting("dense", interval=h, delay=max(h // 4, 4), bits=1) for h in (8, 20, 190)
    ],
    "SparseLoCo": [_sparseloco(r, h, max(h // 4, 4)) for r, h in INTERVALS.items()],
    "DiLoCo with eden4": [_diloco(interval=h, delay=1) for h in (16, 64, 500)],
}
VARIATIONS = {
    "exact updates": Setting("exact"),
    "a lookahead of 9 steps": Setting(lookahead=9),
    "no lookahead": Setting(lookahead=0),
    "that, and late steps discarded": Setting(keeps_late_steps=False, lookahead=0),
    "that, and the unsent part set aside": Setting(unsent="set aside", lookahead=0),
    "an interval of 4": Setting(interval=4, delay=2),
    "an interval of 16": Setting(interval=16),
    "merged at once": Setting(delay=0),
    "no longer step": Setting(scales_step=False),
    "an outer rate of 1.4 instead": Setting(scales_step=False, outer_rate=1.4),
    "the same, reached after 300 steps": Setting(scales_step=False, outer_rate=1.4, outer_ramp=300),
    "an outer momentum of 0.3 instead": Setting(scales_step=False, outer_momentum=0.3),
    "top-k, divided by the senders instead": Setting(
        "top-k", scales_step=False, divides_by_senders=True
    ),
    "100 synchronous steps first": Setting(synchronous_steps=100),
    "exact small tensors": Setting(small_bits=32),
}
RANKS = {f"{ranks} ranks": Setting(ranks=ranks) for ranks in (8, 4)}


def plain(setting: Setting) -> Setting:
    return Setting("ddp", ranks=setting.ranks, steps=setting.steps, seed=setting.seed)


def plot(curves: dict[str, list[tuple[float, float]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, (label, points) in enumerate(curves.items()):
        axes.plot(*zip(*points, strict=True), "o-", label=label, lw=1.3 if number else 2.8)
    axes.axhline(0, color="black", ls=":", lw=1)
    axes.set(xscale="log", xlabel="times fewer bytes than plain DDP")
    axes.set(ylabel="loss over plain DDP's (%)")
    axes.set_xticks(ticks := [100, 300, 1000, 3000], map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(plot_path("local-steps"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="curves, variations or ranks")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    parts = {
        "ranks": {label: [setting] for label, setting in RANKS.items()},
        "curves": CURVES,
        "variations": {label: [setting] for label, setting in VARIATIONS.items()},
    }
    rows = {
        label: [replace(setting, seed=arguments.seed) for setting in settings]
        for part in arguments.parts or parts
        for label, settings in parts[part].items()
    }
    wanted = dict.fromkeys(it for row in rows.values() for own in row for it in (plain(own), own))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs, points = {setting: pool.submit(simulate, setting) for setting in wanted}, {}
        for label, row in rows.items():
            results = [(*runs[it].result(), runs[plain(it)].result()[0]) for it in row]
            points[label] = [(saving, 100 * (loss / base - 1)) for loss, saving, base in results]
            figures = (f"{gap:+.2f}% at {saving:.0f} x" for saving, gap in points[label])
            print(f"{label:40}{';  '.join(figures)}", flush=True)
    if CURVES.keys() <= points.keys():
        plot({label: points[label] for label in CURVES})
