"""A transformer in two pipeline stages, with Optimus-CC's techniques.

thinwire run -n 2 --link 100mbit examples/pipeline.py    # 2 stages
thinwire run -n 4 --link 100mbit examples/pipeline.py    # 2 stages x 2 replicas
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import thinwire.torch
from thinwire.demo import text
from thinwire.demo.model import TransformerStage, next_byte_loss

STAGES, CONTEXT = 2, 64

dist.init_process_group("gloo")
mesh = init_device_mesh(
    "cpu", (dist.get_world_size() // STAGES, STAGES), mesh_dim_names=("replica", "stage")
)
replica, index = mesh.get_local_rank("replica"), mesh.get_local_rank("stage")

torch.manual_seed(index)
model = TransformerStage(index, STAGES, CONTEXT, width=128, depth=2)
stage = PipelineStage(model, index, STAGES, torch.device("cpu"), group=mesh.get_group("stage"))
compression = thinwire.torch.compress_pipeline(
    stage,
    forward_codec="int8",
    backward_codec="lowrank:rank=16",
    replicas=mesh.get_group("replica"),
    gradient_codec="lowrank:rank=16",
    compressed_stages=1,  # The last stage finishes first, so it has time to reduce exactly.
    tied=model.tokens,
)
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=next_byte_loss)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

windows = torch.frombuffer(bytearray(text.load()), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
rng = torch.Generator().manual_seed(replica)
for step in range(41):
    batch = windows[torch.randint(len(windows), (16,), generator=rng)].long()
    losses: list[torch.Tensor] = []
    optimizer.zero_grad()
    if stage.is_first:
        schedule.step(batch[:, :-1])
    else:
        schedule.step(target=batch[:, 1:], losses=losses)
    compression.average_gradients()
    optimizer.step()
    if step % 10 == 0 and stage.is_last and replica == 0:
        sent = compression.stats()["bytes_sent_to_stages"]
        print(f"step {step}: loss {torch.stack(losses).mean():.3f}, {sent:,} bytes sent back")
dist.destroy_process_group()
