"""The demo's training loop: ordinary DDP, plus one call of ``thinwire.torch.compress``."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import thinwire.torch
from thinwire._collective.group import Group
from thinwire.demo import text
from thinwire.demo.model import ByteTransformer

CONTEXT = 64
BATCH = 4


def split_into_windows(corpus: bytes | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns overlapping training windows, and disjoint validation windows from the last 10%."""
    data = torch.frombuffer(bytearray(corpus or text.load()), dtype=torch.uint8)
    split = len(data) * 9 // 10
    return data[:split].unfold(0, CONTEXT + 1, 1), data[split:].unfold(0, CONTEXT + 1, CONTEXT)


class Trainer:
    """Trains the demo's model. Equal seeds give the same initial weights and the same batches."""

    def __init__(
        self,
        codec: str | None,
        seed: int = 0,
        *,
        corpus: bytes | None = None,
        group: Group | None = None,
        sgd: bool = False,
        local_steps: int | Literal["auto"] = 1,
        sizes: Mapping[str, int] | None = None,
        **ddp_options: Any,
    ) -> None:
        self._training, self._validation = split_into_windows(corpus)
        self._rng = torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())

        torch.manual_seed(seed)
        self.model = DistributedDataParallel(ByteTransformer(CONTEXT, **sizes or {}), **ddp_options)
        self.optimizer = (
            torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
            if sgd
            else torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        )
        if codec is not None:
            self.compression = thinwire.torch.compress(
                self.model, codec, group=group, optimizer=self.optimizer, local_steps=local_steps
            )

    def step(self, *, communicate: bool = True) -> None:
        indices = torch.randint(len(self._training), (BATCH,), generator=self._rng)
        self.optimizer.zero_grad()
        with contextlib.nullcontext() if communicate else self.model.no_sync():
            self.model(self._training[indices].long()).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    @torch.no_grad()
    def validation_loss(self, windows: int) -> float:
        """Returns the mean loss on at most ``windows`` windows spread over the validation text."""
        chosen = self._validation[:: max(1, len(self._validation) // windows)][:windows]
        local = chosen[dist.get_rank() :: dist.get_world_size()]
        total = torch.zeros(())
        for start in range(0, len(local), 32):
            batch = local[start : start + 32]
            total += self.model.module(batch.long()) * len(batch)
        dist.all_reduce(total)
        return total.item() / len(chosen)

    def loss_after(self, steps: int, windows: int) -> float:
        """Trains for ``steps`` steps, and returns the validation loss."""
        for _ in range(steps):
            self.step()
        return self.validation_loss(windows)

    def replicas_identical(self) -> bool:
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().numpy().data)
        local = torch.tensor(list(digest.digest()))
        gathered = [torch.empty_like(local) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, local)
        return all(local.equal(other) for other in gathered)
