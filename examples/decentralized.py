"""Each rank sees only a few of the ten digits, and learns the rest from its neighbours.

pip install scikit-learn
thinwire run -n 4 examples/decentralized.py --codec int4
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn

import thinwire as tw
from thinwire.torch import decentralized

METHODS: dict[str, Callable[..., Any]] = {
    "alone": partial(decentralized.AdaptWithCombine, mix="none"),
    "gradient-all-reduce": decentralized.GradientAllReduce,
    "adapt-with-combine": decentralized.AdaptWithCombine,
    "adapt-then-combine": partial(decentralized.AdaptThenCombine, overlap=True),
    "exact-diffusion": decentralized.ExactDiffusion,
    "gradient-tracking": decentralized.GradientTracking,
    "window-put": decentralized.WindowPut,
    "pull-get": decentralized.PullGet,
    "push-sum": decentralized.PushSum,
    "push-diging": decentralized.PushDIGing,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
parser.add_argument("--codec", default="none")
parser.add_argument("--steps", type=int, default=600)
arguments = parser.parse_args()

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
held_out = torch.arange(len(labels)) % 5 == 0

with tw.init() as group:
    gossip = tw.Gossip(group, tw.topology.ring(group.size))
    training = torch.nonzero(~held_out).flatten()
    shard = training[labels[training].argsort(stable=True)].tensor_split(group.size)[group.rank]
    if group.rank == 0:
        print(
            f"Accuracy of the worst rank. Rank 0 sees the digits {labels[shard].unique().tolist()}"
        )

    for name in arguments.methods:
        torch.manual_seed(group.rank)
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        sgd = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = METHODS[name](sgd, model, gossip, codec=arguments.codec)
        sent = group.stats()["bytes_sent"]

        for _ in range(arguments.steps):
            batch = shard[torch.randint(len(shard), (32,))]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        optimizer.close()

        with torch.no_grad():
            accuracy = (model(images[held_out]).argmax(1) == labels[held_out]).float().mean()
        group.all_reduce(accuracy, "min")
        if group.rank == 0:
            megabytes = (group.stats()["bytes_sent"] - sent) / 1e6
            print(f"{name:20}{accuracy:7.1%}{megabytes:7.1f} MB sent")
