"""The demo's fine-tune: Hugging Face's Trainer, plus one call of ``thinwire.torch.compress``."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

import thinwire.torch
from thinwire._collective.group import Group

CONTEXT = 64
BATCH = 2
_VALIDATION_WINDOWS = 6


def load(name: str) -> tuple[Any, Any]:
    """Loads a causal language model and its tokenizer, from the hub or from a folder."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def prepare(name: str, text: str, folder: str) -> int:
    """Checks a model and a text, and saves the model in ``folder``. Returns its parameter count.

    Emulated hosts cannot reach the hub.
    """
    model, tokenizer = load(name)
    split_into_windows(tokenizer, text)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return int(model.num_parameters())


def split_into_windows(tokenizer: Any, text: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns training windows, and validation windows from the last 10%."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 4 * CONTEXT:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs at least {4 * CONTEXT}")
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    split = len(windows) * 9 // 10
    return windows[:split], windows[split:][:_VALIDATION_WINDOWS]


class _AfterStep(transformers.TrainerCallback):
    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._call()


class FineTune:
    """Fine-tunes a pretrained model on a text, always from the same batches."""

    def __init__(self, name: str, codec: str | None, text: str, group: Group | None) -> None:
        self._model, tokenizer = load(name)
        self._training, self._validation = split_into_windows(tokenizer, text)
        self._codec, self._group = codec, group

    def train(self, steps: int, after_step: Callable[[], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                use_cpu=True,
                max_steps=steps,
                per_device_train_batch_size=BATCH,
                save_strategy="no",
                disable_tqdm=True,
            )
            examples: Any = [{"input_ids": row, "labels": row} for row in self._training]
            trainer = transformers.Trainer(
                self._model, arguments, train_dataset=examples, callbacks=[_AfterStep(after_step)]
            )
            trainer.remove_callback(transformers.PrinterCallback)
            if self._codec is not None:
                thinwire.torch.compress(trainer, self._codec, group=self._group)
            trainer.train()

    @torch.no_grad()
    def validation_loss(self) -> float:
        return float(self._model.eval()(self._validation, labels=self._validation).loss)
