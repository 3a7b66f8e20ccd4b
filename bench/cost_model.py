"""The cost model's forecasts beside measured all-reduces, and what it projects for many hosts."""

from functools import partial

import numpy as np

import thinwire as tw
from harness import verdict
from thinwire._bench.runner import capped, run
from thinwire._bench.timing import take_turns
from thinwire._collective.link_probe import LinkProbe
from thinwire._core import CostModel, Load

CODECS = ("none", "int8", "eden3")
MEASURED = {"100mbit": (2, 4, 8), "1gbit": (4, 8, 2)}
VALUES = 1 << 23
PROJECTED_HOSTS = (2, 64, 1024)
PROJECTED_VALUES = 125_000_000


def milliseconds(model: CostModel, count: int, codec: str) -> float:
    return 1e3 * float(model.seconds([Load(count, "float32", tw.Codec(codec))]))


def check(group: tw.Group, link: str) -> None:
    model = LinkProbe(group).measure()
    x = np.random.default_rng(group.rank).standard_normal(VALUES, np.float32)
    out, rounds = x.copy(), 3 if link == "100mbit" else 9
    calls = {codec: partial(group.all_reduce, x, codec=codec, out=out) for codec in CODECS}
    samples = take_turns(calls, rounds, before=group.barrier, finish=group.barrier, warm_up=1)
    print(f"All-reduce of 32 MiB, {group.size} hosts at {link}")
    for codec, sample in samples.items():
        forecast = milliseconds(model, VALUES, codec)
        miss = 100 * (forecast / (1e3 * sample.median) - 1)
        # The model gives each host cores of its own, which here it has only in these cases.
        most = 15 if link == "100mbit" or group.size == 2 else None
        print(f"  {codec:6}{sample.show()}  forecast {forecast:7.1f} ms, {miss:+3.0f}%", end="  ")
        print(verdict(abs(miss), at_most=most), flush=True)
    if (group.size, link) == (2, "1gbit"):
        project(model)


def project(pair: CostModel) -> None:
    print(f"A projection, not a measurement: {PROJECTED_VALUES:,} values, in ms")
    for hosts in PROJECTED_HOSTS:
        model = CostModel(hosts, hosts)
        model.bytes_per_second, model.work_per_byte = pair.bytes_per_second, pair.work_per_byte
        model.coding = pair.coding
        model.latency = pair.latency * (hosts - 1)  # As if no two peers were ever served at once.
        times = (f"{c} {milliseconds(model, PROJECTED_VALUES, c):6.0f}" for c in CODECS)
        print(f"  {hosts:5} hosts  {'  '.join(times)}  of which latency {model.latency * 1e3:.1f}")


if __name__ == "__main__":
    for link, counts in MEASURED.items():
        for hosts in counts:
            run(check, link, hosts=capped(link, hosts))
