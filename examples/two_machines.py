"""Fine-tunes a language model on any number of machines, which may start and stop at will.

Give every machine the same secret, from `thinwire secret`, and the same text. Then on each:

    export THINWIRE_SECRET=...
    python examples/two_machines.py distilbert/distilgpt2 book.txt --peers 203.0.113.7:4747

That is the address of a machine that the others can reach. On that machine itself, leave out
--peers. With several GPUs, start it with `torchrun --standalone --nproc-per-node gpu`. It needs
`pip install 'thinwire[transformers]'`, and `peft` for --lora.
"""

import argparse
from typing import Any

import torch
import transformers

import thinwire as tw
import thinwire.torch
from thinwire.demo.text import decode, load

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("model", help="a hub id or a folder")
parser.add_argument("text", help="a text file")
parser.add_argument("--peers", nargs="+", help="HOST:PORT of machines that are in the run")
parser.add_argument("--listen", default="0.0.0.0:4747")
parser.add_argument("--announce", help="this machine's public HOST:PORT, if it is behind a router")
parser.add_argument("--run", default="fine-tune", help="the run's name, and its folder")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--lora", action="store_true", help="train only adapters")
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(decode(load(options.text)), verbose=False)["input_ids"])
examples: Any = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, 64, 64)]
split = max(len(examples) * 9 // 10, len(examples) - 32)

model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    import peft

    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(model, adapters)

arguments = transformers.TrainingArguments(
    options.run,
    max_steps=options.steps,
    per_device_train_batch_size=4,
    learning_rate=1e-3 if options.lora else 5e-5,
    logging_steps=10,
    save_steps=50,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=examples[:split], eval_dataset=examples[split:]
)
swarm = tw.Swarm(options.run, peers=options.peers, listen=options.listen, announce=options.announce)
thinwire.torch.compress(trainer, group=swarm)
trainer.train()  # It resumes from this machine's last checkpoint of the run, if there is one.

loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"held-out loss {loss:.4f}")
