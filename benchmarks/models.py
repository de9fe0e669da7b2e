"""The sharded models that the benchmark trains."""

import functools
import math
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard, distribute_tensor


class Layer(nn.Module):
    """The nine tensors of a Llama layer, in its modules."""

    def __init__(self, width):
        super().__init__()
        linear = functools.partial(nn.Linear, width, width, bias=False)
        self.attention = nn.ModuleDict({name: linear() for name in ("q", "k", "v", "o")})
        self.mlp = nn.ModuleDict({name: linear() for name in ("gate", "up", "down")})
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x):
        a, m, h = self.attention, self.mlp, self.norm1(x)
        x = x + a.o(a.q(h).tanh() * a.k(h).tanh() * a.v(h))
        h = self.norm2(x)
        return x + m.down(m.gate(h).tanh() * m.up(h))


class Scales(nn.Module):
    def __init__(self, tensors, elements, dtype=None):
        super().__init__()
        self.scales = nn.ParameterList(torch.randn(elements, dtype=dtype) for _ in range(tensors))

    def forward(self, x):
        return (torch.cat(list(self.scales))[None] + x[0, 0]).tanh()


class Experts(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        weight = torch.randn(mesh.size(), 16, 16) / 4
        self.weight = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)]))

    def forward(self, x):
        return x + x @ self.weight.to_local()[0]


class Workload:
    """A sharded model, and this rank's batch for it."""

    def __init__(self, model, width, data_rank, tokens=4):
        self.model, self.parameters = model, list(model.parameters())
        self.idle_share, self._random = 0.0, random.Random(0)
        torch.manual_seed(1 + data_rank)
        self.batch = torch.randn(tokens, width).to(self.parameters[0].device)

    def backward(self):
        """Make new gradients. `idle_share` of them, others each time, are then dropped."""
        self.model.zero_grad()
        self.model(self.batch.to(self.parameters[0].dtype)).float().square().mean().backward()
        idle = round(self.idle_share * len(self.parameters))
        for param in self._random.sample(self.parameters, idle):
            param.grad = None


class Models:
    """Builds workloads on one device."""

    def __init__(self, device, megabytes, tokens):
        self.device, self.megabytes, self.tokens = device, megabytes, tokens
        self.world = dist.get_world_size()

    def mesh(self, **sizes):
        names = tuple(sizes)
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=names)

    def layers(self, depth=32, width=16, dtype=None):
        torch.manual_seed(0)
        with self.device:
            return nn.Sequential(*(Layer(width) for _ in range(depth))).to(dtype)

    def fsdp2(self, model=None, width=16, mesh=None, tokens=4):
        model, mesh = model or self.layers(), mesh or self.mesh(dp=self.world)
        for layer in model:
            fully_shard(layer, mesh=mesh)
        return Workload(fully_shard(model, mesh=mesh), width, mesh.get_local_rank(), tokens)

    def fsdp1(self, **options):
        policy = ModuleWrapPolicy({Layer})
        model = FSDP(self.layers(), auto_wrap_policy=policy, device_id=self.device, **options)
        return Workload(model, 16, dist.get_rank())

    def large(self, dtype=None, tokens=4):
        depth, elements = 8, self.megabytes * 1e6 / 4 * self.world
        width = 8 * round(math.sqrt(elements / depth / 7) / 8)
        return self.fsdp2(self.layers(depth, width, dtype), width, tokens=tokens)

    def scales(self, units, tensors, elements, dtype=None):
        layers = [Scales(tensors, elements, dtype) for _ in range(units)]
        return self.fsdp2(nn.Sequential(*layers).to(self.device))
