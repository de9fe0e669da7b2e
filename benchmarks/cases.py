"""What is measured. Each case yields its contenders, ours first."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fsdp_clip

try:
    from torchtitan.distributed.utils import clip_grad_norm_ as titan_clip
except ImportError:
    titan_clip = None


@dataclass
class Contender:
    name: str
    clip: Callable  # takes max_norm, returns the norm
    parameters: list
    order: float = 2.0


@dataclass
class Case:
    contenders: list
    clips: bool = True
    stages: int = 1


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


class Models:
    """Sharded models whose gradients come from a real backward on this rank's own data."""

    def __init__(self, device, megabytes):
        self.device, self.megabytes, self.world = device, megabytes, dist.get_world_size()
        # One rank shards nothing, and would get out of the all-reduce that its peers make.
        self.options = {"process_group": dist.group.WORLD} if self.world == 1 else {}

    def mesh(self, **sizes):
        names = tuple(sizes)
        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=names)

    def layers(self, depth=32, width=16, dtype=None):
        torch.manual_seed(0)
        with self.device:
            return nn.Sequential(*(Layer(width) for _ in range(depth))).to(dtype)

    def backward(self, model, width, data_rank):
        torch.manual_seed(1 + data_rank)
        x = torch.randn(4, width).to(self.device, next(model.parameters()).dtype)
        model(x).float().square().mean().backward()
        return model

    def fsdp2(self, model, width=16, mesh=None):
        mesh = mesh or self.mesh(dp=self.world)
        for layer in model:
            fully_shard(layer, mesh=mesh)
        return self.backward(fully_shard(model, mesh=mesh), width, mesh.get_local_rank())

    def fsdp1(self, **options):
        policy = ModuleWrapPolicy({Layer})
        model = FSDP(self.layers(), auto_wrap_policy=policy, device_id=self.device, **options)
        return self.backward(model, 16, dist.get_rank())

    def large(self, dtype=None):
        depth, elements = 8, self.megabytes * 1e6 / 4 * self.world
        width = 8 * round(math.sqrt(elements / depth / 7) / 8)
        return self.fsdp2(self.layers(depth, width, dtype), width)

    def scales(self, units, tensors, elements, dtype=None):
        layers = [Scales(tensors, elements, dtype) for _ in range(units)]
        return self.fsdp2(nn.Sequential(*layers).to(self.device))

    def ours(self, given, order=2.0, name="fsdp_clip", **options):
        options |= self.options
        return Contender(
            name,
            lambda limit: fsdp_clip.clip_grad_norm_(given, limit, order, **options),
            listed(given),
            order,
        )

    def clipper(self, model, name="GradClipper", **options):
        clipper = fsdp_clip.GradClipper(model, 1.0, **options, **self.options)

        def clip(limit):
            clipper.max_norm = limit
            return clipper.clip_().total_norm

        return Contender(name, clip, list(model.parameters()))


def listed(given):
    return given if isinstance(given, list) else list(given.parameters())


def torch_peer(given, order=2.0):
    def clip(limit):
        params = given if isinstance(given, list) else given.parameters()
        norm = torch.nn.utils.clip_grad_norm_(params, limit, order, foreach=True)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    return Contender("torch", clip, listed(given), order)


def fsdp1_peer(model):
    return Contender("FSDP1's method", model.clip_grad_norm_, list(model.parameters()))


def titan_peers(params, order=2.0, **options):
    if titan_clip is None:
        return []
    clip = functools.partial(titan_clip, params, norm_type=order, foreach=True, **options)
    return [Contender("torchtitan", clip, params, order)]


def unchecked(name, find_runs, params):
    """The least that Python can do: it trusts the layout, and is right for this model only."""
    device = params[0].device
    buffer = torch.zeros((), dtype=torch.float64, device=device)

    def clip(limit):
        runs = find_runs()
        buffer.copy_(torch.linalg.vector_norm(torch.cat(runs), dtype=torch.float64) ** 2)
        dist.all_reduce(buffer)
        norm = buffer.sqrt().float()
        torch._foreach_mul_(runs, (limit / norm).clamp_(max=1))
        return norm

    return Contender(name, clip, params)


def touching_shards(params):
    spans, end = [], None
    for shard in (param.grad._local_tensor for param in params):
        if shard.data_ptr() != end or not shard.storage_offset():
            spans.append([shard, 0])
        spans[-1][1] += shard.numel()
        end = shard.data_ptr() + shard.nbytes
    return [first.as_strided((length,), (1,)) for first, length in spans]


def tiny_list(models):
    params = list(models.fsdp2(models.layers()).parameters())
    peers = [torch_peer(params), fsdp1_peer(models.fsdp1()), *titan_peers(params)]
    bound = unchecked("unchecked", lambda: touching_shards(params), params)
    return Case([models.ours(params), *peers, bound])


def tiny_module(models):
    model = models.fsdp2(models.layers())
    return Case([models.ours(model), torch_peer(model)])


def tiny_clipper(models):
    model = models.fsdp2(models.layers())
    tracking = models.clipper(model, 'track="layers"', track="layers")
    function = models.ours(model, name="the function")
    return Case([models.clipper(model), torch_peer(model), function, tracking])


def tiny_fsdp1(models):
    model = models.fsdp1()
    params = list(model.parameters())

    def walked():
        return [p.grad for p in fsdp_clip._selection.Selection(model).tree().parameters.values()]

    bounds = [
        unchecked("unchecked", lambda: [param.grad for param in params], params),
        unchecked("unchecked, with a walk", walked, params),
    ]
    return Case([models.ours(model), fsdp1_peer(model), *bounds])


def tiny_fsdp1_orig(models):
    model = models.fsdp1(use_orig_params=True)
    return Case([models.ours(model), fsdp1_peer(model)])


def large(models, order=2.0, clips=False, dtype=None):
    params = list(models.large(dtype).parameters())
    peers = [torch_peer(params, order), *titan_peers(params, order)]
    return Case([models.ours(params, order), *peers], clips)


def large_step(models):
    """Whether it would pay to hand the coefficient to fused AdamW as `grad_scale`."""
    model = models.large()
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, lr=0.0, fused=True)
    clipper = fsdp_clip.GradClipper(model, 1.0, **models.options)

    def step(limit):
        clipper.max_norm = limit
        return clipper.step(optimizer).total_norm

    def folded(limit):
        clipper.max_norm = math.inf
        result = clipper.clip_()
        optimizer.grad_scale = (result.total_norm / limit).clamp(min=1)
        optimizer.found_inf = result.skipped.float()
        optimizer.step()
        del optimizer.grad_scale, optimizer.found_inf
        return result.total_norm

    return Case([Contender("GradClipper.step", step, params), Contender("folded", folded, params)])


def many(models):
    few, lots = (list(models.scales(units, 100, 8).parameters()) for units in (20, 200))
    return Case([models.ours(few, name="2,000 tensors"), models.ours(lots, name="20,000 tensors")])


def one_shard(models):
    model = models.scales(1, 1, 2**26 * models.world, torch.bfloat16)
    return Case([models.ours(model, order, f"order {order}") for order in (2, 1, 3, math.inf)])


def with_tp(models, stages=1):
    mesh = models.mesh(pp=stages, dp=models.world // stages // 2, tp=2)
    model = models.layers(4)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    for layer in model:
        parallelize_module(layer.mlp, mesh["tp"], plan)
    params = list(models.fsdp2(model, mesh=mesh["dp"]).parameters())
    if stages == 1:
        return Case([models.ours(params), *titan_peers(params)])
    contenders = [
        models.ours(params, pp_mesh=mesh["pp"], process_group=dist.group.WORLD),
        models.ours(params, name="without process_group", pp_mesh=mesh["pp"]),
        *titan_peers(params, pp_mesh=mesh["pp"]),
    ]
    return Case(contenders, stages=stages)


class Experts(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        weight = torch.randn(mesh.size(), 16, 16) / 4
        self.weight = nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)]))

    def forward(self, x):
        return x + x @ self.weight.to_local()[0]


def with_experts(models):
    mesh = models.mesh(edp=models.world // 2, ep=2)
    experts = fully_shard(
        Experts(mesh["ep"]), mesh=mesh["edp"], shard_placement_fn=lambda _: Shard(1)
    )
    model = models.layers(4)
    model[0].mlp.up = nn.Sequential(model[0].mlp.up, experts)
    params = list(models.fsdp2(model).parameters())
    return Case([models.ours(params), *titan_peers(params)])


SPEED = {
    "tiny-list": tiny_list,
    "tiny-module": tiny_module,
    "tiny-clipper": tiny_clipper,
    "tiny-fsdp1": tiny_fsdp1,
    "tiny-fsdp1-orig": tiny_fsdp1_orig,
    "large": large,
    "large-clips": functools.partial(large, clips=True),
    "large-inf": functools.partial(large, order=math.inf),
    "large-bf16": functools.partial(large, dtype=torch.bfloat16),
    "large-step": large_step,
    "many": many,
    "bf16-shard": one_shard,
}
# These need a multiple of four ranks.
LAYOUTS = {"tp": with_tp, "experts": with_experts, "pipeline": functools.partial(with_tp, stages=2)}
