"""ZeRO++ on FSDP2.

thinwire run -n 4 --link 1gbit --ranks-per-host 2 examples/fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import thinwire as tw
import thinwire.torch

dist.init_process_group("gloo")
group = tw.init()
mesh = init_device_mesh("cpu", (group.size,))

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(3)))
# Between forward and backward, the weights are sharded over the ranks of each host only.
inside_hosts = group.local_size if 1 < group.local_size < group.size else True
for layer in model:
    fully_shard(layer, mesh=mesh, reshard_after_forward=inside_hosts)
fully_shard(model, mesh=mesh)
compression = thinwire.torch.compress(model, "int4+ef:beta=0.8,bits=8", group, weight_codec="int8")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(group.rank)
for step in range(101):
    x = torch.randn(64, 256)
    loss = nn.functional.mse_loss(model(x), x.abs())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0 and group.rank == 0:
        print(
            f"step {step}: loss {loss.item():.4f}, {compression.stats()['bytes_sent']:,} bytes sent"
        )
dist.destroy_process_group()
