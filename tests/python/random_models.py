"""Small random models, made of the kinds of parameter that a gradient exchange must cope with."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

BATCH, WIDTH = 6, 24


class Dense(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Narrow(nn.Sequential):
    """Layers whose dimensions shard unevenly. One dimension is smaller than the number of ranks."""

    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 7), nn.Linear(7, 1), nn.Linear(1, WIDTH, bias=False))


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(Dense(), nn.Tanh(), Dense())
        self[2].weight = self[0].weight


class Convolution(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1)

    def forward(self, x):
        return super().forward(x.view(BATCH, 4, 2, 3)).reshape(BATCH, WIDTH)


class ChannelsLast(Convolution):
    def __init__(self):
        super().__init__()
        self.to(memory_format=torch.channels_last)


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).t() / 5)

    def forward(self, x):
        return x @ self.weight


class Table(nn.Embedding):
    def __init__(self, sparse=False):
        super().__init__(40, WIDTH, padding_idx=0, sparse=sparse)

    def forward(self, x):
        rows = (x[:, 0] > 0) * 7 + torch.arange(BATCH, device=x.device)
        return x * super().forward(rows)


class SparseTable(Table):
    def __init__(self):
        super().__init__(sparse=True)


class Norm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH, eps=0.1)


class Shift(nn.Module):
    """Autograd gives both parameters, and the layers before them, the same gradient memory."""

    def __init__(self):
        super().__init__()
        self.left = nn.Parameter(torch.randn(BATCH * WIDTH) / 5)
        self.right = nn.Parameter(torch.randn(BATCH, WIDTH) / 5)

    def forward(self, x):
        return x + self.left.view(BATCH, WIDTH) + self.right


class ScalarAndEmpty(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.empty = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(0, 3))

    def forward(self, x):
        return x * self.gain + self.empty.sum()


class Complex(nn.Module):
    conjugates = True
    """If true, autograd produces a lazily conjugated gradient for ``gain``."""

    def __init__(self, dtype):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(WIDTH, dtype=dtype))
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=dtype) / 5)

    def forward(self, x):
        return ((x * (self.gain.conj() if self.conjugates else self.gain)) @ self.weight).real


class Block(nn.Module):
    """A residual branch in a dtype of its own, which a step may skip."""

    def __init__(self, layer, recompute):
        super().__init__()
        self.layer, self.recompute = layer, recompute

    def forward(self, x):
        if self.recompute is None or not torch.is_grad_enabled():
            return self._branch(x)
        return checkpoint(self._branch, x, use_reentrant=self.recompute == "reentrant")

    def _branch(self, x):
        return x + self.layer(x.to(next(self.layer.parameters()).dtype)).to(x.dtype).tanh()


class Model(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.first, self.blocks = Dense(), nn.ModuleList(blocks)

    def forward(self, x, skip=(), then=lambda loss: loss):
        x = self.first(x.to(self.first.weight.dtype))
        for index, block in enumerate(self.blocks):
            x = x if index in skip else block(x)
        return then(x.float().square().mean())


SHARDABLE = [Dense, Narrow, Tied, Convolution, Table, Norm, Shift, Complex]
EVERY_KIND = [*SHARDABLE, ChannelsLast, Transposed, SparseTable, ScalarAndEmpty]
DTYPES = [torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16]


def random_model(draw, kinds, dtypes, recomputing=(None,)):
    """Builds a model of two to five random blocks. ``draw`` is a ``random.Random``."""
    torch.manual_seed(draw.getrandbits(32))
    blocks = []
    for kind in draw.choices(kinds, k=draw.randint(2, 5)):
        if kind is Complex:
            layer = Complex(draw.choice([torch.complex64, torch.complex128]))
        else:
            layer = kind() if kind is SparseTable else kind().to(draw.choice(dtypes))
        blocks.append(Block(layer, None if kind is Norm else draw.choice(recomputing)))
    return Model(blocks)
