"""The hosts of ``come_and_go``. Each prints a line of JSON after every step, and one at its end.

Four hosts would fight over a few cores. So the model is small, and each step sleeps out a fixed
time, as if a GPU were computing. The optimizer's step and all of the exchange come on top of that.
"""

import hashlib
import json
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

import thinwire as tw
import thinwire.torch
from thinwire.demo._training import BATCH, CONTEXT, split_into_windows
from thinwire.demo.model import ByteTransformer

STEP_SECONDS, PORT, LIGHTHOUSE_PORT = 0.1, 4747, 29510
RATE, VALIDATION_WINDOWS = 2e-3, 2048


def make_model() -> ByteTransformer:
    torch.manual_seed(0)
    return ByteTransformer(CONTEXT, width=128, depth=2)


def report(**fields: Any) -> None:
    print(json.dumps({"time": time.monotonic(), **fields}), flush=True)


class Learner:
    def __init__(self, step_seconds: float) -> None:
        self.model, self._step_seconds = make_model(), step_seconds
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE)
        self.training, self._validation = split_into_windows()

    def step(self, windows: torch.Tensor, progress: float) -> None:
        """The rate falls linearly with ``progress``, which goes from 0 to 1."""
        started = time.monotonic()
        self.optimizer.param_groups[0]["lr"] = RATE * max(1 - progress, 0)
        self.optimizer.zero_grad()
        self.model(windows.long()).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        time.sleep(max(self._step_seconds - (time.monotonic() - started), 0))
        self.optimizer.step()

    @torch.no_grad()
    def report_end(self, **fields: Any) -> None:
        windows = self._validation[:VALIDATION_WINDOWS].long()
        loss = sum(self.model(batch).item() * len(batch) for batch in windows.split(64))
        values = torch.nn.utils.parameters_to_vector(self.model.parameters()).numpy()
        report(loss=loss / len(windows), digest=hashlib.sha256(values.data).hexdigest(), **fields)


def thinwire_host(peers: list[str], samples: int, slowdown: float = 1) -> None:
    learner = Learner(slowdown * STEP_SECONDS)
    with tw.Swarm("bench", peers=peers, listen=f"0.0.0.0:{PORT}") as swarm:
        handle = thinwire.torch.compress(learner.model, group=swarm, optimizer=learner.optimizer)
        windows: Any = learner.training[:: CONTEXT // 4]
        loader = handle.prepare(torch.utils.data.DataLoader(windows, BATCH, shuffle=True))
        while handle.samples < samples:
            for batch in loader:
                learner.step(batch, handle.samples / samples)
                peer: Any = handle._join()._peer
                report(hosts=peer.hosts, round=peer.run.version.step, samples=handle.samples)
                if handle.samples >= samples:
                    break
        handle.sync()
        learner.report_end(choice=handle.decision and handle.decision._headline())


def torchft_host(address: str, lighthouse: str, interval: int, begins: float, ends: float) -> None:
    """Its schedule goes by the clock, as torchft does not count the samples of other replicas."""
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport
    from torchft.local_sgd import DiLoCo

    learner, patience = Learner(STEP_SECONDS), timedelta(seconds=30)
    model, group = learner.model, torchft.ProcessGroupGloo(patience)
    store = torch.distributed.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        *(group, model.load_state_dict, model.state_dict),  # Adam starts afresh, as in ours.
        min_replica_size=1,
        use_async_quorum=False,
        timeout=patience,
        quorum_timeout=timedelta(minutes=10),  # A host that runs out of this one ends.
        rank=0,
        world_size=1,
        store_addr=address,
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}:{LIGHTHOUSE_PORT}",
        replica_id=address,
        hostname=address,
        init_sync=False,
        checkpoint_transport=PGTransport(group, patience, torch.device("cpu")),
    )
    outer = torch.optim.SGD(model.parameters(), 0.7, momentum=0.6, nesterov=True)
    random = torch.Generator().manual_seed(time.monotonic_ns())
    with DiLoCo(manager, [model], learner.optimizer, outer, interval):
        while time.monotonic() < ends:
            for _ in range(interval):
                batch = learner.training[
                    torch.randint(len(learner.training), (BATCH,), generator=random)
                ]
                learner.step(batch, (time.monotonic() - begins) / (ends - begins))
                report(hosts=manager.num_participants(), round=manager.current_step())
    learner.report_end()
    manager.shutdown(wait=False)


def lora_host(peers: list[str], model_name: str, steps: int) -> None:
    """Reports the bytes that have reached this host when it takes its first step."""
    import peft
    import transformers

    class Reporter(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            [line] = [
                it for it in Path("/proc/self/net/dev").read_text().splitlines() if "eth0" in it
            ]
            report(step=state.global_step, received=int(line.partition(":")[2].split()[0]))

    base: Any = transformers.AutoModelForCausalLM.from_pretrained(model_name)
    nbytes = sum(p.nbytes for p in base.parameters())
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    )
    tokens = split_into_windows()[0][: 2**16 : CONTEXT, :32].long()
    examples: Any = [{"input_ids": row, "labels": row} for row in tokens]
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=1, learning_rate=1e-3, **options
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=examples, callbacks=[Reporter()]
        )
        swarm = tw.Swarm("bench", peers=peers, listen=f"0.0.0.0:{PORT}")
        thinwire.torch.compress(trainer, group=swarm)
        trainer.train()
    values = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    report(digest=hashlib.sha256(values.data).hexdigest(), model_bytes=nbytes)


if __name__ == "__main__":
    name, arguments = json.loads(sys.argv[1])
    hosts: dict[str, Any] = {"thinwire": thinwire_host, "torchft": torchft_host, "lora": lora_host}
    hosts[name](*arguments)
