"""How marks.pt was made. It needs fsdp_clip as of commit dd0145b.

torchrun --standalone --nproc-per-node 2 write.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_clip import mark_sharded

dist.init_process_group("gloo")
model = nn.ModuleDict({"dense": nn.Linear(1, 1), "expert": nn.Linear(4, 2), "one": nn.Linear(3, 1)})
mark_sharded(model.expert, dist.group.WORLD)
mark_sharded(model.one.weight, dist.group.WORLD)
unit = FSDP(nn.Linear(4, 2, bias=False), device_id=torch.device("cpu"), use_orig_params=True)
shards = list(unit.parameters())
mark_sharded(shards, unit.process_group)
if dist.get_rank() == 0:
    torch.save({"model": model, "shards": shards}, Path(__file__).parent / "marks.pt")
dist.barrier()
