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
    def layer(in_channels: int, out_channels: int, *pooling: nn.Module) -> nn.Module:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        return nn.Sequential(convolution, *pooling, nn.GroupNorm(8, out_channels), nn.ReLU())

    return nn.Sequential(
        layer(1, 32, nn.MaxPool2d(2)),
        layer(32, 64, nn.MaxPool2d(2)),
        layer(64, 128, nn.MaxPool2d(2, ceil_mode=True)),
        layer(128, 256),
        layer(256, 256, nn.AvgPool2d(4)),
        nn.Flatten(),
        nn.Linear(256, 10),
    )


def batch_loss(model: nn.Module, part: str, indices: torch.Tensor) -> torch.Tensor:
    images, labels = load(part)
    return functional.cross_entropy(model(images[indices] / 127.5 - 1), labels[indices])


class Trainer:
    """Trains the network under DDP.

    Validation uses a moving average of the weights, because the loss of the raw weights fluctuates
    by much more than 1%.
    """

    def __init__(self, codec: str | None, seed: int, bucket_cap_mb: int | None = None) -> None:
        self._rng = torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
        self._count = len(load("train")[1])
        torch.manual_seed(seed)
        self._average = AveragedModel(local := network(), multi_avg_fn=get_ema_multi_avg_fn(0.97))
        self.model = DistributedDataParallel(local, bucket_cap_mb=bucket_cap_mb)
        if codec is not None:
            self.compression = thinwire.torch.compress(self.model, codec)
        self._optimizer = torch.optim.AdamW(local.parameters(), lr=1e-3)

    def step(self) -> None:
        indices = torch.randint(self._count, (BATCH,), generator=self._rng)
        self._optimizer.zero_grad()
        batch_loss(self.model, "train", indices).backward()
        self._optimizer.step()
        self._average.update_parameters(self.model.module)

    @torch.no_grad()
    def validation_loss(self, count: int) -> float:
        local = torch.arange(dist.get_rank(), count, dist.get_world_size())
        total = torch.zeros(())
        for indices in local.split(BATCH):
            total += batch_loss(self._average, "t10k", indices) * len(indices)
        dist.all_reduce(total)
        return total.item() / count
