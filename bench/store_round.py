"""The parameter store: its share of a link, its bytes, and its rounds beside MXNet's.

MXNet needs an old NumPy, so it runs from .venv-mxnet, which `./run bench store_round` makes. The
two take turns as whole jobs.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import harness
import thinwire as tw
from harness import take_turns, verdict
from thinwire._bench.timing import Sample
from thinwire._launch.hosts import Hosts
from thinwire._base.units import parse_rate
from thinwire._launch.processes import launch

HERE = Path(__file__).parent
WORKERS = SERVERS = 2
SETUP = {"values": 2**23, "table": 1_000_000, "width": 64, "rows": 4096, "rounds": 10}
VALUES, WIDTH, ROWS = SETUP["values"], SETUP["width"], SETUP["rows"]


def dense_round(store: tw.ParameterStore, key: str, there: str, back: str) -> Callable[[], object]:
    gradient = np.random.default_rng(store.rank).standard_normal(VALUES, np.float32)
    store.init(key, out := np.zeros(VALUES, np.float32))
    return partial(store.pushpull, key, gradient, there, out=out, pull_codec=back)


def sparse_round(store: tw.ParameterStore, table: int) -> Callable[[], object]:
    draws = np.random.default_rng(store.rank)
    batches = [np.sort(draws.choice(table, ROWS, replace=False)) for _ in range(64)]
    values = draws.standard_normal((ROWS, WIDTH), np.float32)
    store.init_normal(table, (table, WIDTH))

    def run() -> None:
        batches.append(ids := batches.pop(0))
        store.push_rows(table, ids, values)
        store.pull_rows(table, ids)

    return run


def on_a_link(store: tw.ParameterStore) -> None:
    x = np.random.default_rng(0).standard_normal(VALUES, np.float32)
    store.init("w", x)
    calls: dict[str, Callable[[], object]] = {
        "push": lambda: store.push("w", x).wait(),
        "pull": partial(store.pull, "w", x.copy()),
        "pushpull": dense_round(store, "both", "none", "none"),
    }
    print(f"{x.nbytes >> 20} MiB between a worker and a server at 1 Gbit/s")
    for name, sample in take_turns(calls, 9).items():
        share = x.nbytes / sample.median / 125e6
        target = None if name == "pushpull" else 0.9
        print(
            f"  {name:9}{sample.show()}  {share:.3f} of the link each way  {verdict(share, target)}"
        )

    def bytes_of(there: str, back: str) -> int:
        run = dense_round(store, f"{there} {back}", there, back)
        run()  # The first pull of a coarse codec is exact.
        before, after = store.stats(), (run(), store.stats())[1]
        return sum(after.values()) - sum(before.values())  # type: ignore[arg-type]

    exact = bytes_of("none", "none")
    for there, back in (("threshold2", "none"), ("threshold2", "threshold2"), ("eden2", "eden2")):
        saving = exact / bytes_of(there, back)
        score = verdict(saving, None if back == "none" else 10)
        print(
            f"  A round trip with {there} out and {back} back: {saving:.1f} x fewer bytes  {score}"
        )


def by_table_size(store: tw.ParameterStore) -> None:
    calls = {f"{table:,}": sparse_round(store, table) for table in (10**5, 10**6, 10**7)}
    print(f"Pushing and pulling {ROWS} rows of {WIDTH}, by the rows in the table")
    for name, sample in take_turns(calls, 60, before=store.barrier).items():
        print(f"  {name:>10}{sample.show()} {sample.megabytes:6.2f} MB sent")


def for_comparison(store: tw.ParameterStore) -> None:
    calls = {
        "dense": dense_round(store, "dense", "none", "none"),
        "2-bit": dense_round(store, "2-bit", "threshold2", "none"),
        "sparse": sparse_round(store, SETUP["table"]),
    }
    samples = take_turns(calls, SETUP["rounds"], before=store.barrier, warm_up=3)
    print(json.dumps({name: sample.seconds for name, sample in samples.items()}))


def run_job(command: list[str], ranks: int, servers: int, link: str) -> list[str]:
    """What rank 0 prints. Every process has a host of its own."""
    lines: list[str] = []
    with Hosts(ranks + servers, parse_rate(link)) as hosts:
        status = launch(
            command,
            ranks,
            hosts=hosts,
            servers=servers,
            environment={"BENCH_RANK": "1"},
            on_output=lambda rank, line: lines.append(line.decode()) if rank == 0 else None,
        )
    return lines if status == 0 else sys.exit(status)


def compare() -> None:
    ours: defaultdict[str, Sample] = defaultdict(lambda: Sample([], []))
    theirs: defaultdict[str, Sample] = defaultdict(lambda: Sample([], []))
    peer = [str(HERE.parent / ".venv-mxnet/bin/python"), str(HERE / "store_round_mxnet.py")]
    jobs = [(ours, [sys.executable, __file__, "for_comparison"], WORKERS, SERVERS)] + [
        (theirs, [*peer, kind, str(WORKERS), json.dumps(SETUP)], WORKERS + SERVERS + 1, 0)
        for kind in ("plain", "2-bit")
    ]
    for samples, command, ranks, servers in jobs * 3:
        for name, seconds in json.loads(run_job(command, ranks, servers, "100gbit")[-1]).items():
            samples[name].seconds += seconds
    print(
        f"A round of SGD, {WORKERS} workers and {SERVERS} servers with no cap: MXNet, and Thinwire"
    )
    for name, sample in ours.items():
        best = min((s for n, s in theirs.items() if n.startswith(name)), key=lambda s: s.median)
        ratio = best.median / sample.median
        print(f"  {name:7}{best.show()}{sample.show()} {ratio:6.2f} x  {verdict(ratio, 2)}")


def main() -> None:
    if harness.is_rank():
        harness.share_the_machine()
        with tw.init() as group, tw.ParameterStore(group) as store:
            store.set_optimizer("sgd", lr=0.1)
            globals()[sys.argv[1]](store)
        return
    print(*run_job([sys.executable, __file__, "on_a_link"], 1, 1, "1gbit"), sep="", end="")
    command = [sys.executable, __file__, "by_table_size"]
    print(*run_job(command, WORKERS, SERVERS, "100gbit"), sep="", end="")
    compare()


if __name__ == "__main__":
    main()
