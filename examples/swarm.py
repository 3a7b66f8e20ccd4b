"""Trains one language model among as many terminals as you like. Stop and start them at will.

export THINWIRE_SECRET=$(thinwire secret)    # the same in every terminal
python examples/swarm.py                     # in each of them
thinwire status example 127.0.0.1:4747       # to watch

Across machines, start `thinwire peer example` on one that all can reach, and give the others
--peers HOST:4747.
"""

import argparse
import hashlib
import logging

import torch

import thinwire as tw
from thinwire.demo import text
from thinwire.demo.model import ByteTransformer
from thinwire.torch import CollaborativeOptimizer, DiLoCo

CONTEXT, BATCH = 64, 16

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--peers", nargs="+", metavar="HOST:PORT")
parser.add_argument("--port", type=int, default=4747, help="the first of 8 to try on this machine")
parser.add_argument("--diloco", action="store_true", help="exchange only once in 32 steps")
parser.add_argument("--epochs", type=int, default=1000)
arguments = parser.parse_args()


def join() -> tw.Swarm:
    if arguments.peers:
        return tw.Swarm("example", peers=arguments.peers)
    # A peer whose own address is in its peer list starts the run if no other peer answers.
    addresses = [f"127.0.0.1:{arguments.port + offset}" for offset in range(8)]
    for address in addresses:
        try:
            return tw.Swarm("example", peers=addresses, listen=address)
        except tw.Error as error:
            if "cannot listen" not in str(error):
                raise
    return tw.Swarm("example", peers=addresses)


def train(swarm: tw.Swarm) -> None:
    windows = torch.frombuffer(bytearray(text.load()), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    model = ByteTransformer(CONTEXT, width=128, depth=2)
    inner = torch.optim.AdamW(model.parameters(), lr=2e-3)
    optimizer: DiLoCo | CollaborativeOptimizer
    if arguments.diloco:
        optimizer = DiLoCo(inner, swarm, sync_every=32, codec="eden4")
    else:
        optimizer = CollaborativeOptimizer(
            inner, swarm, target_batch_size=128, batch_size=BATCH, codec="eden4"
        )

    every = 1 if arguments.diloco else 5
    with optimizer:
        while optimizer.epoch < arguments.epochs:
            optimizer.zero_grad()
            loss = model(windows[torch.randint(len(windows), (BATCH,))].long())
            loss.backward()
            previous = optimizer.last_round
            optimizer.step()
            if (report := optimizer.last_round) is None or report is previous:
                continue
            if optimizer.epoch % every == 0 or optimizer.epoch == arguments.epochs:
                peers = len(report.contributors)
                weights = hashlib.sha256(model.head.weight.detach().numpy().data).hexdigest()[:8]
                print(
                    f"epoch {optimizer.epoch}: loss {loss:.3f}, peers {peers}, weights {weights}",
                    flush=True,
                )


logging.basicConfig(level=logging.INFO, format="%(message)s")
torch.set_num_threads(1)
torch.seed()
try:
    with join() as swarm:
        print(swarm, flush=True)
        train(swarm)
except (ValueError, tw.Error) as error:
    parser.exit(1, f"{error}\n")
except KeyboardInterrupt:
    pass
