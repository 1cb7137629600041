"""LoRA over sharded 4-bit weights, with torch alone.

torchrun --standalone --nproc-per-node 2 examples/minimal.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardq import quantize_


class LoRALayer(nn.Module):
    def __init__(self, width: int, rank: int = 8):
        super().__init__()
        self.base = nn.Linear(width, width, bias=False)
        self.down = nn.Parameter(torch.randn(width, rank) / width**0.5)
        self.up = nn.Parameter(torch.zeros(rank, width))

    def forward(self, x):
        return x + torch.tanh(self.base(x) + x @ self.down @ self.up)


# NCCL needs a GPU for each rank.
on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
# Left to itself, torch picks NCCL wherever there is a GPU, even for a mesh of CPUs.
dist.init_process_group("nccl" if on_gpu else "gloo")
mesh = dist.init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))

torch.manual_seed(0)
model = quantize_(nn.Sequential(*(LoRALayer(250) for _ in range(4))))
for layer in model:
    fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)
print(f"rank {dist.get_rank()} holds {model[0].base.weight.to_local()}")

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
torch.manual_seed(1 + dist.get_rank())
x = torch.randn(8, 250, device=mesh.device_type)
for step in range(30):
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 10 in (0, 9):
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
