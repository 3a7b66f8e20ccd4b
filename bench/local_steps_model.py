"""A model of local steps in one process and plain PyTorch, with more choices than the library has.

Bytes are counted, and not sent. EDEN is modelled by Gaussian noise of its own size.
"""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import torch

from swarm_training import load_library_text
from thinwire.demo.model import ByteTransformer

CONTEXT, BATCH, RATE, WIDTH, DEPTH = 64, 4, 2e-3, 128, 2
EDEN_ERRORS = {1: 0.571, 2: 0.133, 3: 0.036, 4: 0.0096, 8: 0, 32: 0}
LINK_SHARE = 0.85


@dataclass(frozen=True)
class Setting:
    """One training run. The defaults are the choices of ``auto``."""

    codec: Literal["ddp", "exact", "dense", "top-k", "low rank"] = "low rank"
    ratio: int = 400
    """The link ratio, from which the rank or the density follows."""
    interval: int = 8
    delay: int = 4
    """The steps after which a result is merged."""
    bits: int = 2
    """For dense updates, and for low-rank factors."""
    small_bits: int = 8
    scales_step: bool = True
    lookahead: int = 3
    """For how many steps the movement that momentum has yet to make is sent."""
    outer_rate: float = 1
    outer_ramp: int = 0
    """The steps over which the outer rate goes from 1 to its value."""
    outer_momentum: float = 0
    unsent: Literal["in the weights", "set aside"] = "in the weights"
    """Setting it aside, with a decay of 0.95, is SparseLoCo's error feedback."""
    keeps_late_steps: bool = True
    divides_by_senders: bool = False
    synchronous_steps: int = 0
    ranks: int = 2
    steps: int = 1000
    seed: int = 0


def noisy(x: torch.Tensor, bits: int) -> torch.Tensor:
    """What an unbiased codec makes of each row."""
    scale = (EDEN_ERRORS[bits] * x.square().mean(-1, keepdim=True)).sqrt()
    return x + scale * torch.randn_like(x)


class Exchange:
    """One parameter's copies on all ranks, and its round in flight."""

    def __init__(self, parameters: list[torch.Tensor], setting: Setting, first_step: int) -> None:
        self.parameters, self.setting, self.first_step = parameters, setting, first_step
        self.copies = copies = [p.data for p in parameters]
        self.shared, self.is_small = copies[0].clone(), copies[0].dim() < 2
        self.errors = torch.zeros(len(copies), *self.shared.shape)
        self.momentum = torch.zeros_like(self.shared)
        self.budget = self.sent = 0.0  # In bits.
        self.basis: torch.Tensor | None = None
        self.by_rows = True
        self.pending: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None

    def send(self, ahead: torch.Tensor | float = 0) -> None:
        local = torch.stack(self.copies)
        unsent = local - self.shared + 0.95 * self.errors + ahead
        mean, own = self.compress(unsent)
        if self.setting.unsent == "set aside":
            self.errors, own = unsent - own, local - self.shared
        self.pending = mean, own, local

    def compress(self, unsent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the mean, and the part of each rank's progress that has gone into it."""
        setting, count = self.setting, self.shared.numel()
        if self.is_small or setting.codec == "exact":
            bits = setting.small_bits if self.is_small else 32
            self.sent += count * bits
            return noisy(unsent, bits).mean(0), unsent
        if setting.codec == "dense":
            self.sent += count * (setting.bits + 0.125)
            own = noisy(unsent, setting.bits) / (1 + EDEN_ERRORS[setting.bits])
            return own.mean(0), own
        self.sent += self.budget
        return self.top_k(unsent) if setting.codec == "top-k" else self.low_rank(unsent)

    def top_k(self, unsent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Sends signs and entropy-coded positions, to every other rank."""
        bits, density = self.budget / self.shared.numel() * 2 / len(unsent), 0.01
        for _ in range(10):
            density = bits / (math.log2(1 / density) + 2.5)
        blocks = unsent.view(len(unsent), -1, 4096)
        chosen = blocks.abs().topk(max(round(density * 4096), 1), sorted=False).indices
        kept = blocks.gather(2, chosen)
        levels = kept.sign() * kept.abs().mean(2, keepdim=True)
        own = torch.zeros_like(blocks).scatter_(2, chosen, levels).view_as(unsent)
        if self.setting.divides_by_senders:
            return own.sum(0) / (own != 0).sum(0).clamp(min=1), own
        return own.mean(0), own

    def low_rank(self, unsent: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        bits, shape = self.setting.bits, self.shared.shape
        rank = min(max(round(self.budget / (bits + 0.125) / (sum(shape) / 2)), 1), min(shape))
        matrices = unsent if self.by_rows else unsent.mT
        if self.basis is None:
            self.basis = torch.linalg.qr(torch.randn(matrices.shape[2], rank)).Q
        factors = matrices @ self.basis
        factor = noisy(factors.mT, bits).mean(0)
        factor = (noisy(factor, bits) if len(unsent) > 2 else factor).T
        mean, own = factor @ self.basis.T, factors @ self.basis.T
        self.basis, self.by_rows = torch.linalg.qr(factor).Q, not self.by_rows
        return (mean.T, own.mT) if self.by_rows else (mean, own)

    def merge(self, step: int) -> None:
        if self.pending is None:
            return
        (mean, own, at_start), self.pending, setting = self.pending, None, self.setting
        self.momentum.mul_(setting.outer_momentum).add_(mean)
        rate = 1 + (setting.outer_rate - 1) * min((step + 1) / (setting.outer_ramp + 1), 1)
        change = rate * (mean + setting.outer_momentum * self.momentum)
        self.shared += change
        for x, part, earlier in zip(self.copies, own, at_start, strict=True):
            x.copy_((x if setting.keeps_late_steps else earlier) + change - part)


def make_exchanges(models: list[ByteTransformer], setting: Setting) -> list[Exchange]:
    """Staggers the parameters' rounds, and shares the link among them as ``auto`` does."""
    total, before, exchanges = sum(p.numel() for p in models[0].parameters()), 0, []
    for copies in zip(*(model.parameters() for model in models), strict=True):
        first_step = before * setting.interval // total
        exchanges.append(Exchange(list(copies), setting, first_step))
        before += copies[0].numel()
    small = sum(it.shared.numel() for it in exchanges if it.is_small) * setting.small_bits
    share = min(LINK_SHARE, 1 - 1 / max(setting.delay, 4))
    budget = share * 32 * total * setting.interval / setting.ratio - small
    shares = {
        it: math.sqrt(it.shared.numel() * sum(it.shared.shape))
        if setting.codec == "low rank"
        else it.shared.numel()
        for it in exchanges
        if not it.is_small
    }
    for exchange, part in shares.items():
        exchange.budget = max(budget, small / 4) * part / sum(shares.values())
    return exchanges


def correlation_of(models: list[ByteTransformer], step: int) -> float:
    """Estimates the correlation between the ranks' gradients from a sample of their signs."""
    matrices = [[p.grad for p in model.blocks.parameters() if p.dim() > 1] for model in models]
    signs = torch.stack(
        [
            torch.cat([x.view(-1)[step % 997 :: 997] for x in own if x is not None])
            for own in matrices
        ]
    ).sign()
    agreement = (signs.sum(0).square().sum() / signs.square().sum() - 1) / (len(models) - 1)
    return math.sin(math.pi / 2 * agreement)


def last_step(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> torch.Tensor:
    """How far Adam has just moved the parameter."""
    state, group = optimizer.state[parameter], optimizer.param_groups[0]
    first, second = (1 - beta ** state["step"] for beta in group["betas"])
    divisor = (state["exp_avg_sq"] / second).sqrt() + group["eps"]
    step: torch.Tensor = -group["lr"] * state["exp_avg"] / first / divisor
    return step


def simulate(setting: Setting) -> tuple[float, float]:
    """Returns the validation loss, and how many times fewer bytes were sent than by plain DDP."""
    torch.set_num_threads(1)
    torch.manual_seed(setting.seed)
    training, validation = load_library_text()
    ranks, is_ddp = setting.ranks, setting.codec == "ddp"
    models = [ByteTransformer(CONTEXT, WIDTH, DEPTH)]
    models += [copy.deepcopy(models[0]) for _ in range(0 if is_ddp else ranks - 1)]
    optimizers = [torch.optim.AdamW(model.parameters(), fused=True) for model in models]
    exchanges = [] if is_ddp else make_exchanges(models, setting)
    generator, correlation = torch.Generator().manual_seed(setting.seed), 1.0

    for step in range(setting.steps):
        batches = training[torch.randint(len(training), (ranks, BATCH), generator=generator)].long()
        is_synchronous = is_ddp or step < setting.synchronous_steps
        for model, batch in zip(models, batches, strict=False):
            model.zero_grad()
            model(batches.flatten(0, 1) if is_synchronous else batch).backward()
        if setting.scales_step and not is_synchronous:
            weight = 1 / min(step + 1 - setting.synchronous_steps, 100)
            correlation += weight * (correlation_of(models, step) - correlation)
        factor = math.sqrt(ranks / (1 + (ranks - 1) * max(correlation, 0)))
        for model, optimizer in zip(models, optimizers, strict=True):
            rate = RATE * (1 - step / setting.steps)
            optimizer.param_groups[0].update(lr=rate * factor, weight_decay=0.01 / factor)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
        for exchange in exchanges:
            if is_synchronous:
                exchange.shared.copy_(exchange.copies[0])
                continue
            if step % setting.interval == exchange.first_step:
                exchange.merge(step)
                steps = torch.stack(list(map(last_step, optimizers, exchange.parameters)))
                exchange.send(setting.lookahead * steps)
            if (step - exchange.first_step) % setting.interval == setting.delay:
                exchange.merge(step)

    sent = sum(exchange.sent for exchange in exchanges)
    for exchange in exchanges:  # As in ``sync``.
        for _ in range(min(max(setting.steps // setting.interval // 50, 1), 8)):
            exchange.merge(setting.steps)
            exchange.send()
        exchange.merge(setting.steps)
        exchange.copies[0].copy_(exchange.shared)
    with torch.no_grad():
        losses = [float(models[0](batch.long())) for batch in validation[::4][:384].split(32)]
    whole = 32 * setting.steps * sum(p.numel() for p in models[0].parameters())
    return sum(losses) / len(losses), whole / (sent or whole)
