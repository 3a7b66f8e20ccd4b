"""Compares the cost model's forecasts with measured all-reduces, and extrapolates to many hosts."""

from functools import partial

import numpy as np

import thinwire as tw
from harness import verdict
from thinwire._bench.runner import capped_hosts, run
from thinwire._bench.timing import time_interleaved
from thinwire._collective.link_probe import LinkProbe
from thinwire._core import CostModel, Load

CODECS = ("none", "int8", "eden3")
MEASURED = {"100mbit": (2, 4, 8), "1gbit": (4, 8, 2)}
VALUES = 1 << 23
PROJECTED_HOSTS = (2, 64, 1024)
PROJECTED_VALUES = 125_000_000


def forecast_ms(model: CostModel, count: int, codec: str) -> float:
    return 1e3 * float(model.seconds([Load(count, "float32", tw.Codec(codec))]))


def check(group: tw.Group, link: str) -> None:
    model = LinkProbe(group).measure()
    x = np.random.default_rng(group.rank).standard_normal(VALUES, np.float32)
    out, rounds = x.copy(), 3 if link == "100mbit" else 9
    calls = {codec: partial(group.all_reduce, x, codec=codec, out=out) for codec in CODECS}
    samples = time_interleaved(calls, rounds, before=group.barrier, finish=group.barrier, warm_up=1)
    print(f"All-reduce of 32 MiB, {group.size} hosts at {link}")
    for codec, sample in samples.items():
        forecast = forecast_ms(model, VALUES, codec)
        error_percent = 100 * (forecast / (1e3 * sample.median) - 1)
        # The model assumes that each host has its own cores. Here that holds only in these cases.
        max_error = 15 if link == "100mbit" or group.size == 2 else None
        print(
            f"  {codec:6}{sample.format()}  forecast {forecast:7.1f} ms, {error_percent:+3.0f}%",
            end="  ",
        )
        print(verdict(abs(error_percent), at_most=max_error), flush=True)
    if (group.size, link) == (2, "1gbit"):
        project(model)


def project(pair: CostModel) -> None:
    print(f"A projection, not a measurement: {PROJECTED_VALUES:,} values, in ms")
    for hosts in PROJECTED_HOSTS:
        model = CostModel(hosts, hosts)
        model.bytes_per_second, model.work_per_byte = pair.bytes_per_second, pair.work_per_byte
        model.coding = pair.coding
        # Assumes that a host serves its peers one at a time.
        model.latency = pair.latency * (hosts - 1)
        times = (f"{c} {forecast_ms(model, PROJECTED_VALUES, c):6.0f}" for c in CODECS)
        print(f"  {hosts:5} hosts  {'  '.join(times)}  of which latency {model.latency * 1e3:.1f}")


if __name__ == "__main__":
    for link, counts in MEASURED.items():
        for hosts in counts:
            run(check, link, hosts=capped_hosts(link, hosts))
