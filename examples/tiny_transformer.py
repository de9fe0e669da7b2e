"""What the examples share: a small byte-level transformer, some text, and a process group."""

import os
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

WIDTH, HEAD_WIDTH, CONTEXT = 64, 16, 48
# Python's language reference, which comes with Python.
TEXT = torch.frombuffer(
    bytearray(" ".join(" ".join(topics.values()).split()).encode()), dtype=torch.uint8
)


def start():
    """Join torchrun's job: with nccl if each rank can have a GPU, else with gloo on the CPU."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this with torchrun, as in: torchrun --nproc-per-node 2 SCRIPT")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def finish():
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.1)  # or gloo may abort the exit: see docs/errors.md


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def batch(step, data_rank, size=8):
    """Rows of CONTEXT + 1 bytes, different for each step and data-parallel rank."""
    generator = torch.Generator().manual_seed(step * 4096 + data_rank)
    starts = torch.randint(len(TEXT) - CONTEXT, (size, 1), generator=generator)
    return TEXT[starts + torch.arange(CONTEXT + 1)].long()


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm1(x)
        heads = (
            f(h).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """A pipeline stage sets to None, or deletes, the parts that it does not hold."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.position = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for table in (self.embed, self.position):
            nn.init.normal_(table.weight, std=0.05)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(2)})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False)

    def forward(self, x):
        if self.embed is not None:
            x = self.embed(x) + self.position(torch.arange(x.size(1), device=x.device))
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(self.norm(x))
