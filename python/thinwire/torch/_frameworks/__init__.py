"""Attaches ``compress`` to Hugging Face's Trainer, Accelerate, Lightning and Fabric.

No framework is imported here. If the target belongs to one, the user has already imported it.
"""

import importlib
import sys

import torch

from thinwire.torch import _compat
from thinwire.torch._elastic.handle import SwarmCompression
from thinwire.torch._handle import Compression

_ADAPTERS = {
    ("transformers.trainer", "Trainer"): "transformers_trainer",
    ("lightning.pytorch", "Trainer"): "lightning_trainer",
    ("pytorch_lightning", "Trainer"): "lightning_trainer",
    ("lightning.fabric.wrappers", "_FabricModule"): "fabric_model",
    ("lightning_fabric.wrappers", "_FabricModule"): "fabric_model",
}
"""For each class of target, the module of this package that attaches to it."""

_TRAINER = "call compress(trainer), before trainer.train() or trainer.fit()"
_RIGHT_CALLS = {
    "Accelerator": "call compress(model) on the model that accelerator.prepare returns",
    "Fabric": "call compress(model) on the model that fabric.setup returns",
    "Strategy": _TRAINER,
    "TrainingArguments": _TRAINER,
    "LightningModule": _TRAINER,
    "FullyShardedDataParallel": "that is FSDP1, so shard the model with fully_shard in its place",
    "DataParallel": "that has one process and no link, so use DistributedDataParallel",
}
"""What to do in place of passing an object of one of these classes."""


def attach(target: object, handle: Compression) -> bool:
    """Attaches ``handle`` if ``target`` belongs to a framework, and returns whether it does."""
    adapter = next((name for (at, kind), name in _ADAPTERS.items() if _is(target, at, kind)), None)
    model = _compat.uncompiled(target)
    if isinstance(model, torch.nn.Module) and "_is_accelerate_prepared" in vars(model):
        adapter = "accelerate_model"
    if adapter is None:
        return False
    attached: bool = importlib.import_module(f"{__name__}.{adapter}").attach(target, handle)
    return attached


def attach_in_swarm(trainer: object, handle: SwarmCompression) -> None:
    is_lightning = not _is(trainer, "transformers.trainer", "Trainer")
    adapter = "lightning_swarm" if is_lightning else "transformers_swarm"
    importlib.import_module(f"{__name__}.{adapter}").attach(trainer, handle)


def is_trainer(target: object) -> bool:
    return any(_is(target, module, kind) for module, kind in _ADAPTERS if kind == "Trainer")


def _is(target: object, module: str, kind: str) -> bool:
    return module in sys.modules and isinstance(target, getattr(sys.modules[module], kind))


def describe_wrong_target(target: object) -> str:
    """An error message that names the right call."""
    advice = next(
        (_RIGHT_CALLS[it.__name__] for it in type(target).__mro__ if it.__name__ in _RIGHT_CALLS),
        f"under a Hugging Face or Lightning trainer, leave the model unwrapped and {_TRAINER}. "
        "Under Accelerate or Fabric, pass the model that prepare or setup returns. In a loop of "
        "your own, wrap the model in DistributedDataParallel, or call fully_shard on it, first",
    )
    kind = target if isinstance(target, type) else type(target)
    return f"compress takes a trainer or a DDP or FSDP2 model, not {kind.__name__}: {advice}"
