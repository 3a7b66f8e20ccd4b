"""A transformer in two pipeline stages at 100 Mbit/s: step time and loss, under each setting.

Loss does not depend on the link or the schedule, so it is measured on loopback.
"""

import argparse
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

import thinwire.torch
from thinwire._bench.runner import capped_hosts, run
from thinwire._bench.timing import time_interleaved
from thinwire.demo._training import CONTEXT, split_into_windows
from thinwire.demo.model import TransformerStage, next_byte_loss

STAGES, MICROBATCHES = 2, 4
SCHEDULES = {"1F1B": Schedule1F1B, "GPipe": ScheduleGPipe}
LOW_RANK = "lowrank:rank=16"
SETTINGS: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        "exact": {"backward_codec": "none"},
        "backward rank 16": {"backward_codec": LOW_RANK},
        "backward rank 16, epilogue only": {"backward_codec": LOW_RANK, "epilogue_only": True},
        "backward rank 64, int8 factors": {"backward_codec": "lowrank:rank=64,factors=int8"},
        "backward rank 16, no feedback": {"backward_codec": f"{LOW_RANK},feedback=off"},
        "backward eden2": {"backward_codec": "eden2"},
        "forward int8, backward rank 16": {"forward_codec": "int8", "backward_codec": LOW_RANK},
        "forward int8, backward rank 64, int8 factors": {
            "forward_codec": "int8",
            "backward_codec": "lowrank:rank=64,factors=int8",
        },
        "forward int8, backward eden2": {"forward_codec": "int8", "backward_codec": "eden2"},
        "forward and backward rank 16": {"forward_codec": LOW_RANK, "backward_codec": LOW_RANK},
    },
    2: {
        "exact": {"backward_codec": "none"},
        "backward and gradients rank 16": {"backward_codec": LOW_RANK, "gradient_codec": LOW_RANK},
        "the same, last stage's gradients exact": {
            "backward_codec": LOW_RANK,
            "gradient_codec": LOW_RANK,
            "compressed_stages": 1,
        },
        "forward int8, backward and gradients eden2": {
            "forward_codec": "int8",
            "backward_codec": "eden2",
            "gradient_codec": "eden2",
        },
    },
}
"""The settings to compare, keyed by the number of replicas."""


class Trainer:
    def __init__(
        self,
        mesh: DeviceMesh,
        arguments: argparse.Namespace,
        schedule: str,
        setting: dict[str, Any],
        seed: int = 0,
    ) -> None:
        self._training, self._validation = split_into_windows()
        self._validation, index = self._validation.long(), mesh.get_local_rank("stage")
        self._rng = torch.Generator().manual_seed(100 * seed + mesh.get_local_rank("replica"))
        self._batch, self._stages = arguments.batch // mesh.size(0), mesh.get_group("stage")

        torch.manual_seed(100 * seed + index)
        self._model = TransformerStage(index, STAGES, CONTEXT, arguments.width, arguments.depth)
        stage = PipelineStage(self._model, index, STAGES, torch.device("cpu"), group=self._stages)
        self._compression = thinwire.torch.compress_pipeline(
            stage, replicas=mesh.get_group("replica"), tied=self._model.tokens, **setting
        )
        self._schedule = SCHEDULES[schedule](stage, MICROBATCHES, loss_fn=next_byte_loss)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=2e-3)

    def step(self) -> None:
        indices = torch.randint(len(self._training), (self._batch,), generator=self._rng)
        windows = self._training[indices].long()
        self._optimizer.zero_grad()
        if self._model.first:
            self._schedule.step(windows[:, :-1])
        else:
            self._schedule.step(target=windows[:, 1:], return_outputs=False)
        self._compression.average_gradients()
        self._optimizer.step()

    @torch.no_grad()
    def loss_after(self, steps: int) -> float:
        """Trains for ``steps`` steps, and returns the validation loss.

        Validation uses the last tenth of the text, and uncompressed activations.
        """
        with torch.enable_grad():
            for _ in range(steps):
                self.step()
        loss = torch.zeros(())
        if self._model.first:
            dist.send(self._model(self._validation[:, :-1]), group=self._stages, group_dst=1)
        else:
            hidden = torch.empty(len(self._validation), CONTEXT, self._model.tokens.shape[1])
            dist.recv(hidden, group=self._stages, group_src=0)
            loss = next_byte_loss(self._model(hidden), self._validation[:, 1:])
        dist.all_reduce(loss, group=self._stages)
        return loss.item()


def make_mesh(group: thinwire.Group) -> DeviceMesh:
    shape = (group.size // STAGES, STAGES)
    return init_device_mesh("cpu", shape, mesh_dim_names=("replica", "stage"))


def measure_time(group: thinwire.Group, arguments: argparse.Namespace) -> None:
    mesh = make_mesh(group)
    settings = SETTINGS[mesh.size(0)]
    variants = {
        f"{name}|{schedule}": Trainer(mesh, arguments, schedule, setting).step
        for name, setting in settings.items()
        for schedule in SCHEDULES
    }
    samples = time_interleaved(variants, arguments.rounds, before=dist.barrier)
    print(f"Step time, {STAGES} stages x {mesh.size(0)}, hosts at 100 Mbit/s. The target is 1.5 x")
    for name in settings:
        print(f"  {name:46}", end="")
        for schedule in SCHEDULES:
            sample, exact = samples[f"{name}|{schedule}"], samples[f"exact|{schedule}"]
            print(f"{schedule:>7}{sample.format()} {exact.median / sample.median:5.2f} x", end="")
        print()


def measure_loss(group: thinwire.Group, arguments: argparse.Namespace) -> None:
    mesh = make_mesh(group)
    print(f"Validation loss by seed after {arguments.steps} steps. The target is within 2%")
    exact: list[float] = []
    for name, setting in SETTINGS[mesh.size(0)].items():
        make = partial(Trainer, mesh, arguments, "1F1B", setting)
        losses = [make(seed).loss_after(arguments.steps) for seed in range(arguments.seeds)]
        gaps = [
            f"{100 * (ours / theirs - 1):+7.2f}%"
            for ours, theirs in zip(losses, exact, strict=False)
        ]
        print(f"  {name:46}{''.join(gaps or (f'{loss:8.4f}' for loss in losses))}", flush=True)
        exact = exact or losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--batch", type=int, default=128, help="windows in a step, of all replicas")
    parser.add_argument("--rounds", type=int, default=7, help="for the time. With 0, loss only")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1, help="for the loss. With 0, time only")
    arguments = parser.parse_args()
    for ranks in (STAGES * replicas for replicas in arguments.replicas):
        if arguments.rounds:
            run(measure_time, arguments, hosts=capped_hosts("100mbit", ranks), backend="gloo")
        if arguments.seeds:
            run(measure_loss, arguments, ranks=ranks, backend="gloo")
