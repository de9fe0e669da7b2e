"""A small model whose sizes divide by nothing, and its unsharded float64 twin."""

import copy
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

from .oracle import local, true_norm

VOCABULARY, WIDTH = 11, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 8)
        self.down = nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, WIDTH, WIDTH) / 3)

    def forward(self, x, index):
        weight = local(self.weight)
        return x + (x @ weight[index % len(weight)]).tanh()


class Net(nn.Module):
    def __init__(self, depth=2, experts=0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.gain = nn.Parameter(torch.ones(1))  # leaves all ranks but one an empty shard
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.experts = Experts(experts) if experts else None
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, expert=None):
        x = self.embed(tokens[:, :-1])
        for layer in self.layers:
            x = layer(x)
        if expert is not None:
            x = self.experts(x, expert)
        logits = self.head(x) * self.gain
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def batch(step, data_rank):
    generator = torch.Generator().manual_seed(1000 * step + data_rank)
    return torch.randint(VOCABULARY, (3, 5), generator=generator)


def twin_of(net):
    return copy.deepcopy(net).to("cpu", torch.float64)


@dataclass
class Job:
    """One rank's view of a training job, beside a twin of the whole."""

    model: nn.Module
    twins: list  # one for each pipeline stage
    device: torch.device
    data_rank: int
    data_size: int
    options: dict = field(default_factory=dict)  # for the clip call
    experts: int = 0
    idle_expert: int | None = None  # gets no tokens
    after_backward: list = field(default_factory=list)

    @property
    def twin(self):
        return nn.ModuleList(self.twins)

    def _expert(self, data_rank):
        index = data_rank % self.experts if self.experts else None
        return None if index == self.idle_expert else index

    def loss(self, step=0):
        tokens = batch(step, self.data_rank).to(self.device)
        return self.model(tokens, self._expert(self.data_rank))

    def twin_backward(self, step=0):
        for twin in self.twins:
            losses = [twin(batch(step, r), self._expert(r)) for r in range(self.data_size)]
            torch.stack(losses).mean().backward()
            if self.experts:  # an expert's gradient is averaged over its own replicas only
                twin.experts.weight.grad *= self.experts

    def backward(self, step=0):
        self.model.zero_grad()
        self.twin.zero_grad()
        if next(self.model.parameters(), None) is not None:
            self.loss(step).backward()
        for hook in self.after_backward:
            hook()
        self.twin_backward(step)
        return self

    def true_norm(self, order=2.0):
        return true_norm([param.grad for param in self.twin.parameters()], order)


def average_gradients(parameters):
    for param in parameters:
        dist.all_reduce(param.grad)
        param.grad /= dist.get_world_size()
