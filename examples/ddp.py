"""An ordinary DDP script, plus one line.

thinwire run -n 2 --link 100mbit examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

import thinwire.torch

dist.init_process_group("gloo")
network = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64))
model = nn.parallel.DistributedDataParallel(network)
compression = thinwire.torch.compress(model)

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
torch.manual_seed(dist.get_rank())
for step in range(101):
    x = torch.randn(128, 64)
    loss = nn.functional.mse_loss(model(x), x.flip(1))
    compression.observe_loss(loss)  # Optional: auto compresses more once the loss has settled.
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 25 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")

stats = compression.stats()
print(f"sent {stats['bytes_sent'] / stats['gradient_bytes']:.1%} of the gradients' bytes")
dist.destroy_process_group()
