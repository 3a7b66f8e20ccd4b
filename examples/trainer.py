"""Fine-tunes a pretrained language model on a text with Hugging Face's Trainer, plus one line.

hf download distilbert/distilgpt2  # The emulated hosts cannot reach the hub.
thinwire run -n 2 --link 1gbit examples/trainer.py distilbert/distilgpt2 book.txt

Across machines, start it with torchrun. It needs `pip install 'thinwire[transformers]'`, and
`peft` for --lora.
"""

import argparse
from typing import Any

import torch
import transformers

import thinwire.torch
from thinwire.demo.text import decode, load

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub id or a folder")
parser.add_argument("text", help="a text file")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--context", type=int, default=64, help="the tokens in each example")
parser.add_argument("--lora", action="store_true", help="train only adapters")
parser.add_argument("--output", default="fine-tuned", help="the folder for checkpoints")
parser.add_argument("--resume", action="store_true", help="from the last checkpoint")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(decode(load(options.text)), verbose=False)["input_ids"])
windows = tokens.unfold(0, options.context, options.context)
examples: Any = [{"input_ids": window, "labels": window} for window in windows]
split = max(len(examples) * 9 // 10, len(examples) - 32)

model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    import peft

    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(model, adapters)

arguments = transformers.TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=4,
    learning_rate=1e-3 if options.lora else 5e-5,
    logging_steps=10,
    save_total_limit=1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=examples[:split], eval_dataset=examples[split:]
)
thinwire.torch.compress(trainer)
trainer.train(resume_from_checkpoint=options.resume)

loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"held-out loss {loss:.3f}")
