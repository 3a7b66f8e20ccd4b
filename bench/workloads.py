"""Fine-tunes of pretrained models, each small enough to run on one core.

The models are downloaded from the Hugging Face hub. The texts come with Python.
"""

import ast
import random
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeAlias

import peft
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional

import convnet
from thinwire.demo import text

Examples: TypeAlias = list[dict[str, torch.Tensor]]

CONTEXT = 64
PACKAGES = ("asyncio", "email", "logging", "unittest")
"""The classifier learns which of these packages a docstring comes from."""
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Workload:
    """A model whose output has a ``"loss"``, its data, and its training settings."""

    model: Callable[[], nn.Module]
    data: Callable[[], tuple[Examples, Examples]]
    """Returns the training examples and the held-out examples."""
    steps: int
    batch: int
    """The examples in one step of one rank."""
    rate: float
    power_sgd_rank: int = 32


def distilgpt2() -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def gpt2_with_lora() -> nn.Module:
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, fan_in_fan_out=True)
    return peft.get_peft_model(model, adapters)


@cache
def language_reference() -> tuple[Examples, Examples]:
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer(" ".join(text.load().decode().split()), verbose=False)["input_ids"]
    windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
    examples = [{"input_ids": window, "labels": window} for window in windows]
    split = len(examples) * 9 // 10
    return examples[:split], examples[split::3]


def classifier() -> nn.Module:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model: nn.Module = load(ENCODER, num_labels=len(PACKAGES))
    return model


@cache
def docstrings() -> tuple[Examples, Examples]:
    labels: dict[str, int] = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    labels[" ".join((ast.get_docstring(node) or "").split())] = label
    texts = sorted(docstring for docstring in labels if len(docstring) >= 30)
    random.Random(0).shuffle(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoded = tokenizer(
        texts, padding="max_length", truncation=True, max_length=48, return_tensors="pt"
    )
    examples = [
        {name: x[i] for name, x in encoded.items()} | {"labels": torch.tensor(labels[docstring])}
        for i, docstring in enumerate(texts)
    ]
    return examples[400:], examples[:400]


class ResNet(nn.Module):
    """ResNet-18, pretrained on ImageNet, with a new head for Fashion-MNIST."""

    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model("resnet18.a1_in1k", True, num_classes=10, in_chans=1)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        scaled = functional.interpolate(images / 127.5 - 1, scale_factor=2, mode="bilinear")
        return {"loss": functional.cross_entropy(self.network(scaled), labels)}


@cache
def fashion() -> tuple[Examples, Examples]:
    def examples(part: str, count: int) -> Examples:
        images, labels = convnet.load(part)
        return [{"images": images[i], "labels": labels[i]} for i in range(count)]

    return examples("train", 8000), examples("t10k", 1000)


WORKLOADS = {
    "distilgpt2": Workload(distilgpt2, language_reference, steps=48, batch=4, rate=5e-5),
    "distilgpt2-long": Workload(distilgpt2, language_reference, steps=96, batch=2, rate=1e-4),
    "gpt2-lora": Workload(
        gpt2_with_lora, language_reference, steps=40, batch=2, rate=1e-3, power_sgd_rank=4
    ),
    "classifier": Workload(classifier, docstrings, steps=60, batch=4, rate=1e-4),
    "resnet18": Workload(ResNet, fashion, steps=60, batch=16, rate=1e-3),
}
