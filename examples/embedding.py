"""Learns which items users like, with a table of two million rows that no worker holds.

thinwire run -n 2 --servers 2 examples/embedding.py --codec int8
"""

import argparse

import torch
from torch import nn

import thinwire as tw
from thinwire.torch import StoreEmbedding, StoreTrainer

USERS, ITEMS, WIDTH, BATCH, KINDS = 1_000_000, 1_000_000, 16, 2048, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mode", choices=("sync", "async"), default="sync")
parser.add_argument("--codec", default="none")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--checkpoint", help="a file for the store's state, written every 100 steps")
arguments = parser.parse_args()


def sample_batch() -> tuple[torch.Tensor, torch.Tensor]:
    """Samples (user, item) pairs and labels. A user likes the items of the same kind.

    A few ids are common and most are rare.
    """
    users, items = (USERS ** torch.rand(2, BATCH)).long()
    return torch.stack([users, USERS + items], 1), (users % KINDS == items % KINDS).float()


with tw.init() as group:
    store = tw.ParameterStore(group, arguments.mode)
    table = StoreEmbedding(store, "table", USERS + ITEMS, WIDTH, std=0.01, codec=arguments.codec)
    model = nn.Sequential(
        table, nn.Flatten(), nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    trainer = StoreTrainer(model, optimizer, store, codec=arguments.codec)
    if arguments.checkpoint:
        store.save_every(arguments.checkpoint, 100)

    torch.manual_seed(group.rank)
    for step in range(arguments.steps + 1):
        pairs, liked = sample_batch()
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(pairs).flatten(), liked)
        loss.backward()
        trainer.step(group.size)
        if group.rank == 0 and step % 100 == 0:
            megabytes = store.stats()["bytes_sent"] / 1e6
            print(f"step {step:4}  loss {loss.item():.3f}  {megabytes:.1f} MB sent")
