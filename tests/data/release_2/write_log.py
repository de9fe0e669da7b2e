"""How incidents.jsonl was made. It needs fsdp_clip as of commit 0f65433.

torchrun --standalone --nproc-per-node 2 write_log.py
"""

import math
import socket
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fsdp_clip import GradClipper

if __name__ == "__main__":
    dist.init_process_group("gloo")
    socket.gethostname = lambda: f"node{dist.get_rank()}"
    model, log = (
        DistributedDataParallel(nn.Linear(1, 1)),
        Path(__file__).with_name("incidents.jsonl"),
    )
    clipper = GradClipper(model, 1.0, skip_above=10.0, incident_log=log, blame=True)
    for factors in [(1, 1), (1, 100), (math.nan, 1), (1, math.nan), (100, 100)]:
        model.zero_grad()
        (model(torch.ones(1)) * factors[dist.get_rank()]).backward()
        clipper.clip_()
    dist.barrier()
    dist.destroy_process_group()
