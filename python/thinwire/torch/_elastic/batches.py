"""Gives each host samples of its own, although all have the same data and the same seed.

The epochs of a dataset, one after another, form a *stream* that is the same on all hosts. Rounds
hand out ranges of positions in it, which a host keeps in its ``Stock``.
"""

import functools
import random
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data


class Stock:
    """A host's positions in the stream. It is equal on all of the host's ranks."""

    def __init__(self) -> None:
        self.ranges: deque[range] = deque()
        self.taken = 0
        """How many granted positions have been used."""
        self.is_used = False
        # A loader may be read before the host's ranks have a seed. They must then skip alike.
        self.random, self._spare = random.Random(0), secrets.randbits(48)

    def seed(self, host_seed: int) -> None:
        self.random = random.Random(host_seed)
        self._spare = self.random.getrandbits(48)

    def take(self) -> int:
        """The next position. If none has been granted, it is from a far part of the stream."""
        if not self.ranges:
            self._spare += 1
            return self._spare
        position = self.ranges[0].start
        self.discard_before(position + 1)
        return position

    def discard_before(self, position: int) -> bool:
        """Uses up the earlier positions, and returns whether there were any."""
        before = self.taken
        while self.ranges and (first := self.ranges[0]).start < position:
            rest = range(position, first.stop)
            self.taken += len(first) - len(rest)
            self.ranges.popleft()
            self.ranges.extendleft([rest] if rest else [])
        return self.taken > before


def share_out(loader: Any, stock: Stock, run_seed: int, rank: int, ranks: int) -> Any:
    """Makes ``loader`` yield this host's batches, and returns it or a wrapper around it."""
    stock.is_used = True
    batch_sampler = getattr(loader, "batch_sampler", None)
    # Accelerate's loaders divide the batches among a host's ranks by themselves.
    batch_sampler = getattr(batch_sampler, "batch_sampler", batch_sampler)
    is_stream = isinstance(getattr(loader, "dataset", None), data.IterableDataset)
    if is_stream or not isinstance(batch_sampler, data.BatchSampler):
        return _SkippingLoader(loader, stock, samples_per_batch(loader, ranks))
    if not isinstance(batch_sampler.sampler, _StreamSampler):
        place = (0, 1) if hasattr(loader, "total_batch_size") else (rank, ranks)
        batch_sampler.sampler = _StreamSampler(batch_sampler.sampler, stock, run_seed, *place)
    batch_sampler.sampler.stock = stock
    return loader


def samples_per_batch(loader: Any, ranks: int) -> int:
    """On all of the host's ranks together, or one for each if the loader does not say."""
    batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    try:
        return int(getattr(loader, "total_batch_size", None) or (batch_size or 1) * ranks)
    except TypeError:  # Accelerate multiplies a batch size of None.
        return ranks


class _StreamSampler(data.Sampler[Any]):
    """Replaces a sampler, and keeps its length and the kind of order that it draws."""

    def __init__(self, sampler: Any, stock: Stock, seed: int, rank: int, ranks: int) -> None:
        self._sampler, self.stock, self._seed = sampler, stock, seed
        self._rank, self._ranks = rank, ranks
        self._order = functools.lru_cache(maxsize=3)(self._draw_order)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        size = len(self._order(0)) if type(self._sampler) is data.DistributedSampler else len(self)
        for _ in range(len(self)):
            position = [self.stock.take() for _ in range(self._ranks)][self._rank]
            order = self._order(position // size)
            yield order[position % len(order)]

    def _draw_order(self, epoch: int) -> Sequence[Any]:
        sampler, seed = self._sampler, random.Random(f"{self._seed} {epoch}").getrandbits(31)
        if type(sampler) is data.DistributedSampler:  # It would give only this rank's part.
            kind = data.RandomSampler if sampler.shuffle else data.SequentialSampler
            sampler = kind(sampler.dataset)  # type: ignore[arg-type]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seed)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(seed)
            return list(sampler)


class _SkippingLoader:
    """For data that can only be read in order: every host reads it all, and keeps its batches."""

    def __init__(self, loader: Iterable[Any], stock: Stock, batch_size: int) -> None:
        self._loader, self._stock, self._batch_size = loader, stock, batch_size
        self._position = 0
        self._size: int | None = None
        """The batches in a pass over the data, once one has ended."""
        self._batches = self._own_batches()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        """An epoch has as many batches as the loader has, which takes several passes over it."""
        for count, batch in enumerate(self._batches, 1):
            yield batch
            if self._size is not None and count >= self._size:
                return

    def _own_batches(self) -> Iterator[Any]:
        while self._size != 0:
            count = 0
            for count, batch in enumerate(self._loader, 1):  # noqa: B007
                if self._is_own_turn():
                    yield batch
            self._size = count

    def _is_own_turn(self) -> bool:
        self._position += self._batch_size
        if self._stock.ranges:
            return self._stock.discard_before(self._position)
        return self._stock.random.random() < 0.5  # Two hosts then differ in half of their batches.
