"""One rank of the demo. Rank 0 reports to the command, a line of JSON at a time."""

import gc
import json
import os
import sys
import time

import torch.distributed as dist

from thinwire._launch.hosts import interface_bytes_sent
from thinwire.demo import text
from thinwire.demo._training import Trainer

_POINTS_ON_THE_CURVE = 10


def report(**event: object) -> None:
    if dist.get_rank() == 0:
        print(json.dumps(event), flush=True)


def train(run: int, trainer: Trainer, steps: int) -> None:
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    sharing = dist.get_world_size() if interface == "lo" else 1
    report(run=run, loss=trainer.validation_loss(64))
    for step in range(1, steps + 1):
        sent, started = interface_bytes_sent(interface), time.perf_counter()
        trainer.step()
        seconds = time.perf_counter() - started
        report(run=run, seconds=seconds, sent=(interface_bytes_sent(interface) - sent) / sharing)
        if step == steps or step % max(1, steps // _POINTS_ON_THE_CURVE) == 0:
            report(run=run, loss=trainer.validation_loss(256 if step == steps else 64))


def main(steps: str, codec: str, path: str | None = None) -> None:
    dist.init_process_group("gloo")
    corpus = text.load(path)
    for run, choice in enumerate((None, codec)):
        train(run, Trainer(corpus, choice), int(steps))
    gc.collect()  # A live model keeps Gloo's threads, which can crash an exiting interpreter.
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
