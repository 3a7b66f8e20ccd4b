"""The MXNet baseline of store_round.py. The ranks are MXNet's workers, servers and scheduler."""

import json
import os
import sys
import time
from collections.abc import Callable

KIND, WORKERS, SETUP = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ.update(
    DMLC_ROLE="worker" if RANK < WORKERS else "server" if RANK < SIZE - 1 else "scheduler",
    DMLC_PS_ROOT_URI=f"{os.environ['MASTER_ADDR'].rpartition('.')[0]}.{SIZE}",
    DMLC_PS_ROOT_PORT=os.environ["MASTER_PORT"],
    DMLC_INTERFACE=os.environ["GLOO_SOCKET_IFNAME"],
    DMLC_NUM_WORKER=str(WORKERS),
    DMLC_NUM_SERVER=str(SIZE - WORKERS - 1),
)

import mxnet as mx  # noqa: E402  (In a server or the scheduler, this never returns.)
import numpy as np  # noqa: E402

store = mx.kv.create("dist_sync")
if KIND == "2-bit":
    store.set_gradient_compression({"type": "2bit", "threshold": 0.5})
rng = np.random.default_rng(RANK)
gradient = mx.nd.array(rng.standard_normal(SETUP["values"], np.float32))
out, pushed = mx.nd.zeros(gradient.shape), gradient.copy()
store.init(0, out)
shape = (SETUP["table"], SETUP["width"])
if KIND == "plain":
    store.init(1, mx.nd.ones(shape).tostype("row_sparse"))
store.set_optimizer(mx.optimizer.SGD(learning_rate=0.1, lazy_update=True))
values = rng.standard_normal((SETUP["rows"], SETUP["width"]), np.float32)
rows = mx.nd.sparse.zeros("row_sparse", shape)


def push_then_pull() -> None:
    store.push(0, pushed)
    store.pull(0, out=pushed)  # MXNet receives into this buffer anyway, so this saves a copy.


def sparse() -> None:
    store.push(1, batch)
    store.row_sparse_pull(1, out=rows, row_ids=ids)


calls: dict[str, Callable[[], object]] = {"2-bit": push_then_pull}
if KIND == "plain":
    calls = {
        "dense": push_then_pull,
        "dense, by pushpull": lambda: store.pushpull(0, pushed),
        "sparse": sparse,
    }
seconds: dict[str, list[float]] = {name: [] for name in calls}
for _ in range(3 + SETUP["rounds"]):
    for name, call in calls.items():
        ids = mx.nd.array(np.sort(rng.choice(shape[0], len(values), False)), dtype="int64")
        batch = mx.nd.sparse.row_sparse_array((values, ids), shape=shape)
        gradient.copyto(pushed)
        mx.nd.waitall()
        store._barrier()
        started = time.perf_counter()
        call()
        mx.nd.waitall()
        seconds[name].append(time.perf_counter() - started)
print(json.dumps({name: times[3:] for name, times in seconds.items()}))
