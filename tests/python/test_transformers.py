"""``compress`` under Hugging Face's Trainer and Accelerate, on a tiny GPT-2.

Importing the frameworks takes seconds, so each job runs several checks.
"""

import gc
import math
import os
import re
import shutil
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw
import thinwire.torch
from frameworks import (
    act_as_host,
    assert_same_on_all_ranks,
    digest,
    files_in,
    printed_lines,
    pytorch_collectives,
    values_broadcast_by_pytorch,
    weights,
)
from ranks import in_processes
from ranks import thinwire as thinwire_command
from stores import run_example
from thinwire._bench import runner
from thinwire._launch.hosts import Hosts

TOKENS = torch.randint(128, (48, 8), generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt2(seed=0, positions=8):
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(seed)
    sizes = {"vocab_size": 128, "n_positions": positions, "n_embd": 64, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def with_lora(model, seed):
    import peft

    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, fan_in_fan_out=True))


def make_trainer(model, kind=None, init=None, **options):
    import transformers

    defaults = {"max_steps": 4, "save_strategy": "no", "optim": "sgd", "learning_rate": 0.1}
    arguments = transformers.TrainingArguments(
        disable_tqdm=True,
        report_to="none",
        per_device_train_batch_size=2,
        **{"output_dir": "out", "use_cpu": True} | defaults | options,
    )
    return (kind or transformers.Trainer)(
        model, arguments, train_dataset=EXAMPLES, eval_dataset=EXAMPLES[:4], model_init=init
    )


def assert_trains_like_plain(make, run=lambda trainer: trainer.train(), steps=4):
    plain, ours = make(), make()
    handle = thinwire.torch.compress(ours, "none")
    for trainer in (plain, ours):
        torch.manual_seed(1)
        run(trainer)
    assert handle.stats()["steps"] == steps
    torch.testing.assert_close(weights(ours.model), weights(plain.model), atol=2e-5, rtol=1e-3)
    assert_same_on_all_ranks(digest(ours.model))
    return handle


def check_features(rank):
    import transformers

    class WithOwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).logits.square().mean()

    # Each rank starts from other weights, of which rank 0's count.
    for options in (
        {},
        {"gradient_accumulation_steps": 3},
        {"activation_checkpointing": True},
        {"kind": WithOwnLoss, "ddp_find_unused_parameters": False},
        {"torch_compile": True, "torch_compile_backend": "eager"},
    ):
        assert_trains_like_plain(lambda options=options: make_trainer(gpt2(rank), **options))
    assert_trains_like_plain(lambda: make_trainer(with_lora(gpt2(), rank)))

    def train_twice(trainer):
        trainer.train()
        trainer.train()

    assert_trains_like_plain(lambda: make_trainer(gpt2()), train_twice, steps=8)
    assert_trains_like_plain(lambda: make_trainer(None, init=lambda: gpt2()), train_twice, steps=8)

    trainer = make_trainer(gpt2(rank))

    class AtTheStart(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            assert_same_on_all_ranks(digest(model))

    trainer.add_callback(AtTheStart)
    handle = thinwire.torch.compress(trainer)
    trainer.evaluate()
    trainer.train()
    assert handle.stats()["steps"] == 4
    assert_same_on_all_ranks(digest(trainer.model))


def check_cheap_start(rank):
    def start_of(model):
        trainer, sent = make_trainer(model, max_steps=1), []
        handle = thinwire.torch.compress(trainer, "int8")
        model.register_forward_pre_hook(lambda *_: sent.append(handle.stats()["bytes_sent"]))
        assert values_broadcast_by_pytorch(trainer.train) < 100
        return sent[0]

    size = sum(p.nbytes for p in gpt2().parameters())
    assert values_broadcast_by_pytorch(make_trainer(gpt2(), max_steps=1).train) >= size / 4
    assert start_of(gpt2()) < 0.01 * size
    adapted = with_lora(gpt2(), rank)
    random_part = sum(p.nbytes for name, p in adapted.named_parameters() if "lora_A" in name)
    assert 0.7 * random_part * (rank == 0) < start_of(adapted) < random_part + 0.01 * size


def check_reports(rank):
    trainer = make_trainer(gpt2(), logging_steps=2)
    handle = thinwire.torch.compress(trainer, "int8")
    with printed_lines() as lines:
        trainer.train()
    first, second, last = trainer.state.log_history
    assert 0 < first["thinwire/sent_mb"] < second["thinwire/sent_mb"] <= last["thinwire/sent_mb"]
    assert 3 < last["thinwire/saving"] < 5
    assert len(lines) == (rank == 0)
    for line in lines:
        sent = re.match(
            r"thinwire: the start and 4 steps sent (\S+) kB in place of 2.2 MB, .* saves", line
        )
        assert float(sent[1]) == pytest.approx(handle.stats()["bytes_sent"] / 1e3, rel=0.01)

    handle = thinwire.torch.compress(trainer := make_trainer(gpt2(), max_steps=1))
    with printed_lines() as lines:
        trainer.train()
    assert [handle.decision.summary in line for line in lines] == [True, False][: 2 * (rank == 0)]


def check_mistakes(rank):
    trainer = make_trainer(gpt2())
    for wrong in (trainer.model, trainer.model_wrapped, trainer.args):
        with pytest.raises(TypeError, match=r"compress\(trainer\)"):
            thinwire.torch.compress(wrong)
    with pytest.raises(TypeError, match=r"accelerator\.prepare"):
        thinwire.torch.compress(trainer.accelerator)
    with pytest.raises(ValueError, match="without optimizer="):
        thinwire.torch.compress(trainer, optimizer=torch.optim.SGD(trainer.model.parameters()))
    handle = thinwire.torch.compress(
        trainer, tw.policy.per_tensor({"wte*": "int8"}, otherwise="auto")
    )
    with pytest.raises(RuntimeError, match="already compressed"):
        thinwire.torch.compress(trainer)
    with pytest.raises(RuntimeError, match="has not begun training"):
        print(handle.group)
    with pytest.raises(ValueError, match=r"'wte\*' matches no.*'transformer\.wte\.weight'"):
        trainer.train()

    thinwire.torch.compress(ddp := DistributedDataParallel(gpt2()))
    trainer = make_trainer(ddp, remove_unused_columns=False)
    with pytest.raises(ValueError, match="bare model"):
        thinwire.torch.compress(trainer)
    with pytest.raises(RuntimeError, match=r"wrapped in DDP again.*compress\(trainer\)"):
        trainer.train()


def train_with_checkpoints(codec="int4+ef", resume=None, pin=None, local_steps=None, **options):
    options = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6} | options
    trainer = make_trainer(gpt2(), optim="adamw_torch", learning_rate=1e-3, bf16=True, **options)
    handle = thinwire.torch.compress(trainer, codec, local_steps=local_steps)
    if pin:
        handle.pin(dict.fromkeys(dict(trainer.model.named_parameters()), pin))
    with printed_lines() as lines:
        trainer.train(resume_from_checkpoint=resume)
    assert_same_on_all_ranks(result := digest(trainer.model))
    return result, any("residuals start from zero" in line for line in lines)


def check_resuming(rank, folder):
    disk = act_as_host(rank, folder)
    unbroken = train_with_checkpoints(save_total_limit=2)
    assert [name for name in files_in(disk) if "thinwire" in name] == [
        f"out/checkpoint-{step}/thinwire{kind}.pt"
        for step in (4, 6)
        for kind in ("", f".rank{rank}")
    ]
    shutil.rmtree(disk / "out/checkpoint-6")
    assert train_with_checkpoints(resume=True) == unbroken

    with pytest.raises(tw.MismatchError, match="different checkpoints"):
        train_with_checkpoints(resume=f"out/checkpoint-{4 + 2 * rank}")
    if rank == 1:
        (disk / "out/checkpoint-4/thinwire.pt").unlink()
    assert train_with_checkpoints(resume="out/checkpoint-4") == unbroken
    if rank == 1:
        os.truncate(disk / "out/checkpoint-4/thinwire.rank1.pt", 1000)
    result, warned = train_with_checkpoints(resume="out/checkpoint-4")
    assert (result != unbroken[0], warned) == (True, rank == 0)

    # A pin and the codec's random numbers are saved too.
    unbroken = train_with_checkpoints("auto", pin="eden2", output_dir="auto")
    assert not list(disk.glob("auto/*/thinwire.rank*"))
    assert train_with_checkpoints("auto", "auto/checkpoint-2", output_dir="auto") == unbroken
    assert (
        train_with_checkpoints("auto", "auto/checkpoint-2", "int8", output_dir="auto") != unbroken
    )
    os.truncate(disk / "auto/checkpoint-2/thinwire.pt", 100)
    with pytest.raises(tw.DecodeError, match=r"checkpoint-2/thinwire\.pt is damaged"):
        train_with_checkpoints("auto", "auto/checkpoint-2", output_dir="auto")

    act_as_host(rank, folder, shared=True)
    unbroken = train_with_checkpoints()
    dist.barrier()
    assert train_with_checkpoints(resume="out/checkpoint-4", save_strategy="no") == unbroken


def accelerate_loop(steps, save=None, load=None, reused=False, local_steps=1, **options):
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker
    from accelerate.utils import ProjectConfiguration

    logged = []

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step=None):
            logged.append(values)

    project = ProjectConfiguration(save_on_each_node=True)
    accelerator = Accelerator(cpu=True, project_config=project, log_with=Tracker(), **options)
    accelerator.init_trackers("test")
    if reused:
        thinwire.torch.compress(earlier := accelerator.prepare(gpt2(1)), "int4+ef")
        weight = weakref.ref(earlier.module.lm_head.weight)
        [earlier] = accelerator.free_memory(earlier)
        gc.collect()
        assert weight() is None
    model = gpt2()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    handle = thinwire.torch.compress(model, "int4+ef", optimizer=optimizer, local_steps=local_steps)
    if load:
        accelerator.load_state(load)
    for step in steps:
        tokens = TOKENS[4 * step + accelerator.process_index][None]
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"step": step})
        if save and step == min(2, steps[-1]):
            accelerator.save_state(save)
    handle.sync()
    assert not accelerator.is_main_process or logged[-1]["thinwire/saving"] > 3
    assert handle.stats()["steps"] == len(steps)
    assert_same_on_all_ranks(result := digest(model))
    return result


def check_accelerate(rank, folder):
    from accelerate.state import AcceleratorState

    disk = act_as_host(rank, folder)
    AcceleratorState._reset_state()
    accelerate_loop(range(3), save="state", reused=True)
    assert accelerate_loop(range(3, 6), load="state") == accelerate_loop(range(6))
    AcceleratorState._reset_state()
    accelerate_loop(range(1), save="compiled", dynamo_backend="eager")
    assert (disk / f"compiled/thinwire.rank{rank}.pt").exists()


def check_trainer(rank, folder):
    act_as_host(rank, folder)
    check_features(rank)
    check_cheap_start(rank)
    check_reports(rank)
    check_mistakes(rank)


def test_a_trainer_trains_as_under_plain_ddp_starts_cheaply_and_reports(tmp_path):
    in_processes(2, check_trainer, tmp_path)


def check_checkpoints(rank, folder):
    check_resuming(rank, folder)
    check_accelerate(rank, folder)


def resume_on_three_ranks(rank, folder):
    act_as_host(rank, folder, shared=True)
    return train_with_checkpoints(resume="out/checkpoint-4", save_strategy="no")[1]


def test_checkpoints_carry_each_ranks_state(tmp_path):
    in_processes(2, check_checkpoints, tmp_path)
    assert in_processes(3, resume_on_three_ranks, tmp_path) == [True, False, False]


def check_local_steps(rank, folder):
    import transformers

    class OnSharedWeights(transformers.TrainerCallback):
        calls = 0

        def on_evaluate(self, *_, model, **__):
            assert_same_on_all_ranks(digest(model))
            self.calls += 1

    def collectives_in(steps):
        options = {"gradient_accumulation_steps": 2, "logging_steps": 1}
        trainer = make_trainer(gpt2(), max_steps=steps, **options)
        handle = thinwire.torch.compress(trainer, "none", local_steps=4)
        count = pytorch_collectives(trainer.train)
        assert handle.stats()["steps"] == steps
        assert trainer.args.average_tokens_across_devices
        assert_same_on_all_ranks(digest(trainer.model))
        return count

    act_as_host(rank, folder)
    assert collectives_in(3) == collectives_in(6)

    trainer = make_trainer(with_lora(gpt2(), rank), eval_strategy="steps", eval_steps=3)
    trainer.add_callback(callback := OnSharedWeights())
    handle = thinwire.torch.compress(trainer, local_steps=2)
    for _ in range(2):
        trainer.train()
    assert (callback.calls, handle.decision.local_steps) == (4, 2)

    class SavesAfterLogging(transformers.TrainerCallback):
        def on_log(self, _, state, control, logs, **__):
            assert_same_on_all_ranks(logs.get("loss"))
            control.should_save = state.global_step == 3

        on_save = OnSharedWeights.on_evaluate
        calls = 0

    trainer = make_trainer(gpt2(), logging_steps=1, output_dir="logged")
    trainer.add_callback(callback := SavesAfterLogging())
    thinwire.torch.compress(trainer, local_steps=2)
    trainer.train()
    assert callback.calls == 1
    assert trainer.state.total_flos == 2 * 4 * trainer.floating_point_ops({"input_ids": TOKENS[:2]})

    options = {"codec": "lowrank:rank=4", "local_steps": 4, "save_steps": 5, "max_steps": 12}
    unbroken = train_with_checkpoints(**options)
    assert train_with_checkpoints(resume="out/checkpoint-5", **options) == unbroken
    # Each host's checkpoint has its own rank's optimizer, and gradients need them to be equal.
    train_with_checkpoints(resume="out/checkpoint-5", **options | {"local_steps": 1})

    unbroken = accelerate_loop(range(8), save="state", local_steps=2)
    assert accelerate_loop(range(3, 8), load="state", local_steps=2) == unbroken


def test_local_steps_evaluate_save_and_end_on_shared_weights(tmp_path):
    in_processes(2, check_local_steps, tmp_path)


def follow_the_link(group, folder):
    import transformers

    was_local = []

    class SpeedsUpTheLink(transformers.TrainerCallback):
        def on_step_end(self, _, __, control, **___):
            if handle.decision and [handle.decision.local_steps > 1] != was_local[-1:]:
                was_local.append(handle.decision.local_steps > 1)
                runner.emit({"rate": 10**10})
            control.should_training_stop = was_local[-2:] == [True, False]

        def on_pre_optimizer_step(self, *_, **__):
            time.sleep(0.1 * len(was_local))  # A step that is this long hides a fast link.

    act_as_host(group.rank, folder)
    trainer = make_trainer(gpt2(), max_steps=2000, optim="adamw_torch", learning_rate=1e-3)
    trainer.add_callback(SpeedsUpTheLink())
    handle = thinwire.torch.compress(trainer)
    trainer.train()
    assert was_local == [True, False]
    assert_same_on_all_ranks(digest(trainer.model))


@pytest.mark.usefixtures("namespaces")
def test_the_trainer_takes_local_steps_only_while_the_link_is_slow(tmp_path):
    hosts = Hosts(2, 200_000)
    runner.run(
        follow_the_link, tmp_path, hosts=hosts, backend="gloo", on_event=lambda it: hosts.cap(**it)
    )


def save_tiny_model(folder):
    """Saves a model with a tokenizer of single letters, and a text as a Windows editor would."""
    import tokenizers
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder / "model")
    gpt2(positions=64).save_pretrained(folder / "model")
    (folder / "text.txt").write_bytes(("The wire is thin.\r\n" * 150).encode("utf-16"))


def run_examples(rank, folder):
    act_as_host(rank, folder, shared=True)
    if rank == 0:
        save_tiny_model(folder)
    dist.barrier()
    arguments = folder / "model", folder / "text.txt", "--context", 8, "--steps"
    runs = [("trainer.py", 1), ("trainer.py", 12, "--resume"), ("lightning_trainer.py", 12)]
    runs.append(("trainer.py", 12, "--lora", "--output", "adapters"))
    outputs = [run_example(rank, name, *arguments, *rest) for name, *rest in runs]
    return [float(loss) for loss in re.findall(r"held-out loss (\S+)", "".join(outputs))]


def test_the_examples_and_the_demo_fine_tune_a_model_from_a_folder(tmp_path):
    (barely_trained, resumed, lightning, lora), [] = in_processes(2, run_examples, tmp_path)
    assert max(resumed, lora) < barely_trained - 0.05
    assert lightning < math.log(128) - 0.1

    files = "--model", tmp_path / "model", "--text", tmp_path / "text.txt"
    done = thinwire_command("demo", *files, "--steps", 4, "--link", "none", "--codec", "int8")
    assert done.returncode == 0, done.stderr
    plain, ours = map(float, re.findall(r"ms +([\d.]+) MB", done.stdout))
    [gap] = re.findall(r"% of the bytes, loss (\S+)%", done.stdout)
    assert 0.2 < ours / plain < 0.4
    assert abs(float(gap)) < 0.1


def allow_fsdp_on_the_cpu():
    """Accelerate ignores its FSDP plugin without a GPU, although all its FSDP2 code runs there."""
    from accelerate.state import AcceleratorState, DistributedType

    construct = AcceleratorState.__init__

    def construct_with_plugin(self, *arguments, fsdp_plugin=None, **options):
        construct(self, *arguments, **options)
        if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = construct_with_plugin


def check_fsdp(rank, folder):
    allow_fsdp_on_the_cpu()
    act_as_host(rank, folder, shared=True)
    options = {"fsdp": True, "fsdp_config": {"version": 2}}
    stats = assert_trains_like_plain(lambda: make_trainer(gpt2(), **options)).stats()
    assert stats["bytes_sent_by_pytorch"] >= stats["gradient_bytes"] / 2  # The all-gathers.
    unbroken = train_with_checkpoints(**options)
    dist.barrier()
    assert train_with_checkpoints(resume="out/checkpoint-4", **options) == unbroken


def test_a_trainer_with_fsdp2(tmp_path):
    in_processes(2, check_fsdp, tmp_path)


def train_alone(rank, folder):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    os.chdir(folder)
    trainer = make_trainer(gpt2(), save_strategy="steps", save_steps=2)
    handle = thinwire.torch.compress(trainer)
    with printed_lines() as lines:
        trainer.train()
    return trainer.state.global_step, handle.stats()["steps"], lines


def test_the_same_script_runs_as_one_process(tmp_path):
    message = "thinwire: this job has one process, so there is nothing to compress."
    assert in_processes(1, train_alone, tmp_path) == [(4, 0, [message])]
