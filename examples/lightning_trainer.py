"""Fine-tunes a pretrained language model on a text with Lightning, plus one line.

hf download distilbert/distilgpt2  # The emulated hosts cannot reach the hub.
thinwire run -n 2 --link 1gbit examples/lightning_trainer.py distilbert/distilgpt2 book.txt

Across machines, start it with torchrun. It needs `pip install 'thinwire[lightning,transformers]'`.
"""

import argparse
import os
from typing import Any

import lightning
import torch
import transformers
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from torch.utils.data import DataLoader

import thinwire.torch
from thinwire.demo.text import decode, load


class LanguageModel(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens: torch.Tensor) -> None:
        self.log("held_out_loss", self.model(tokens, labels=tokens).loss, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub id or a folder")
parser.add_argument("text", help="a text file")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--context", type=int, default=64, help="the tokens in each example")
parser.add_argument("--output", default="fine-tuned", help="the folder for checkpoints")
parser.add_argument("--resume", metavar="FILE", help="a checkpoint")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(decode(load(options.text)), verbose=False)["input_ids"])
windows: Any = tokens.unfold(0, options.context, options.context)
split = max(len(windows) * 9 // 10, len(windows) - 32)

cluster: dict[str, Any] = {}
if "WORLD_SIZE" in os.environ:  # A launcher has started the ranks.
    ranks, per_host = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    cluster = {"strategy": "ddp", "devices": per_host, "num_nodes": ranks // per_host}
    cluster["plugins"] = [TorchElasticEnvironment()]
trainer = lightning.Trainer(
    **cluster,
    max_steps=options.steps,
    log_every_n_steps=10,
    default_root_dir=options.output,
)
thinwire.torch.compress(trainer)
model = LanguageModel(options.model)
trainer.fit(model, DataLoader(windows[:split], 4, shuffle=True), ckpt_path=options.resume)

[metrics] = trainer.validate(model, DataLoader(windows[split:], 4), verbose=False)
if trainer.is_global_zero:
    print(f"held-out loss {metrics['held_out_loss']:.3f}")
