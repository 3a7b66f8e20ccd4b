"""A convolutional network of a million parameters, trained on Fashion-MNIST under DDP.

The images and labels are Zalando Research's (Xiao, Rasul and Vollgraf, 2017), as Debian's package
``dataset-fashion-mnist`` has them.
"""

import gzip
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import thinwire.torch

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 32


@cache
def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def network() -> nn.Module:
    def layer(before: int, after: int, *then: nn.Module) -> nn.Module:
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return nn.Sequential(convolution, *then, nn.GroupNorm(8, after), nn.ReLU())

    return nn.Sequential(
        layer(1, 32, nn.MaxPool2d(2)),
        layer(32, 64, nn.MaxPool2d(2)),
        layer(64, 128, nn.MaxPool2d(2, ceil_mode=True)),
        layer(128, 256),
        layer(256, 256, nn.AvgPool2d(4)),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


def loss_of(model: nn.Module, part: str, picks: torch.Tensor) -> torch.Tensor:
    images, labels = load(part)
    return functional.cross_entropy(model(images[picks] / 127.5 - 1), labels[picks])


class Trainer:
    """It is judged by a moving average of its weights, as their own loss jumps by far over 1%."""

    def __init__(self, codec: str | None, seed: int, bucket_cap_mb: int | None = None) -> None:
        self._draws = torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
        self._count = len(load("train")[1])
        torch.manual_seed(seed)
        self._average = AveragedModel(own := network(), multi_avg_fn=get_ema_multi_avg_fn(0.97))
        self.model = DistributedDataParallel(own, bucket_cap_mb=bucket_cap_mb)
        if codec is not None:
            self.compression = thinwire.torch.compress(self.model, codec)
        self._optimizer = torch.optim.AdamW(own.parameters(), lr=1e-3)

    def step(self) -> None:
        picks = torch.randint(self._count, (BATCH,), generator=self._draws)
        self._optimizer.zero_grad()
        loss_of(self.model, "train", picks).backward()
        self._optimizer.step()
        self._average.update_parameters(self.model.module)

    @torch.no_grad()
    def validation_loss(self, count: int) -> float:
        own = torch.arange(dist.get_rank(), count, dist.get_world_size())
        total = torch.zeros(())
        for picks in own.split(BATCH):
            total += loss_of(self._average, "t10k", picks) * len(picks)
        dist.all_reduce(total)
        return total.item() / count
