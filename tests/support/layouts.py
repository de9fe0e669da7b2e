"""Real sharded jobs by name. Every rank gets different data."""

import functools
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import fsdp_clip

from .models import Block, Job, Net, average_gradients, twin_of
from .oracle import local

WORLD_SIZE, _BUILDERS = {}, {}


def build(name, device):
    return _BUILDERS[name](device)


def world_size(name):
    if (
        name == "fsdp2-ignored"
        and "ignored_params" not in inspect.signature(fully_shard).parameters
    ):
        pytest.skip("this torch's fully_shard has no ignored_params")
    return WORLD_SIZE[name]


def layout(name, world, **arguments):
    def register(builder):
        WORLD_SIZE[name], _BUILDERS[name] = world, functools.partial(builder, **arguments)
        return builder

    return register


def mesh_of(device, **sizes):
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def start(device, net=None, data=None, **fields):
    """A job that has yet to be sharded. `data` is the mesh axis along which batches differ."""
    net = net or Net()
    place = (
        (data.get_local_rank(), data.size()) if data else (dist.get_rank(), dist.get_world_size())
    )
    twin = twin_of(net)
    return Job(net.to(device), [twin], device, *place, **fields)


def shard(net, mesh, **options):
    for layer in net.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


def wrap(net, device, **options):
    return FSDP(net, device_id=device, auto_wrap_policy=ModuleWrapPolicy({Block}), **options)


def split_layers(layers, mesh):
    for layer in layers:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


@layout("ddp", 2)
def _ddp(device):
    job = start(device)
    job.model = DDP(job.model)
    return job


@layout("fsdp2", 2)
@layout("fsdp2-3-ranks", 3)
def _fsdp2(device, **options):
    job = start(device)
    shard(job.model, mesh_of(device, dp=dist.get_world_size()), **options)
    return job


@layout("fsdp2-tied-frozen-checkpointed", 2)
def _fsdp2_tied_frozen(device):
    net = Net()
    net.head.weight = net.embed.weight
    net.layers[0].up.requires_grad_(False)
    job = start(device, net)
    net.layers[1] = checkpoint_wrapper(net.layers[1])
    shard(net, mesh_of(device, dp=2))
    return job


@layout("fsdp2-ignored", 2)
def _fsdp2_ignored(device):
    job = start(device)
    ignored = list(job.model.head.parameters())
    shard(job.model, mesh_of(device, dp=2), ignored_params=set(ignored))
    job.after_backward.append(lambda: average_gradients(ignored))
    return job


@layout("fsdp2-offload", 2)
def _fsdp2_offload(device):
    policy = torch.distributed.fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
    return _fsdp2(device, offload_policy=policy)


@layout("hsdp", 4)
def _hsdp(device):
    job = start(device)
    shard(job.model, mesh_of(device, replicate=2, shard=2))
    return job


@layout("tp", 2)
def _tp(device):
    job = start(device)
    job.data_rank, job.data_size = 0, 1
    split_layers(job.model.layers, mesh_of(device, tp=2))
    return job


@layout("fsdp2-tp", 4, layers=2)
@layout("fsdp2-tp-some-layers", 4, layers=1)
def _fsdp2_tp(device, layers):
    mesh = mesh_of(device, dp=2, tp=2)
    job = start(device, data=mesh["dp"])
    split_layers(job.model.layers[:layers], mesh["tp"])
    shard(job.model, mesh["dp"])
    return job


@layout("hsdp-tp", 8)
def _hsdp_tp(device):
    mesh = mesh_of(device, replicate=2, shard=2, tp=2)
    job = start(device)
    job.data_rank, job.data_size = dist.get_rank() // 2, 4
    split_layers(job.model.layers, mesh["tp"])
    shard(job.model, mesh["replicate", "shard"])
    return job


def _fsdp1(device, strategy, orig):
    job = start(device)
    options = {"sharding_strategy": strategy, "use_orig_params": orig}
    if "HYBRID" in strategy.name:
        options["device_mesh"] = mesh_of(device, replicate=2, shard=2)
    job.model = wrap(job.model, device, **options)
    return job


for _strategy in ShardingStrategy:
    for _orig in (False, True):
        _name = f"fsdp1-{_strategy.name.strip('_').lower()}{'-orig' * _orig}"
        layout(_name, 4 if "HYBRID" in _strategy.name else 2, strategy=_strategy, orig=_orig)(
            _fsdp1
        )


@layout("fsdp1-ignored", 3, orig=False)
@layout("fsdp1-ignored-tied-frozen-orig", 3, orig=True)
def _fsdp1_ignored(device, orig):
    net = Net()
    if orig:
        net.head.weight = net.embed.weight
        net.layers[1].up.requires_grad_(False)
    job = start(device, net)
    ignored = net.layers[0].norm
    job.model = wrap(net, device, ignored_modules=[ignored], use_orig_params=orig)
    job.after_backward.append(lambda: average_gradients(ignored.parameters()))
    return job


@layout("fsdp1-offload", 2, orig=False)
@layout("fsdp1-offload-orig", 2, orig=True)
def _fsdp1_offload(device, orig):
    if device.type == "cpu":  # FSDP1 pins its offloaded shards and waits for a stream
        torch.cpu.Stream.synchronize = lambda self: None
        torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    job = start(device)
    offload = torch.distributed.fsdp.CPUOffload(offload_params=True)
    job.model = wrap(job.model, device, cpu_offload=offload, use_orig_params=orig)
    return job


@layout("fsdp1-tp", 4)
def _fsdp1_tp(device):
    mesh = mesh_of(device, dp=2, tp=2)
    job = start(device, data=mesh["dp"])
    split_layers(job.model.layers, mesh["tp"])
    job.model = wrap(job.model, device, device_mesh=mesh["dp"], use_orig_params=True)
    return job


@layout("fsdp1-different-groups", 4)
def _fsdp1_groups(device):
    job, mesh = start(device), mesh_of(device, replicate=2, shard=2)
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh}
    job.model.layers[0] = FSDP(job.model.layers[0], device_id=device, **hybrid)
    job.model.layers[1] = FSDP(job.model.layers[1], device_id=device)
    plain = [job.model.gain, *job.model.embed.parameters(), *job.model.head.parameters()]
    job.after_backward.append(lambda: average_gradients(plain))
    return job


def with_experts(device, mesh, by_hand, marks=True, **fields):
    job = start(device, Net(experts=mesh.size()), experts=mesh.size(), **fields)
    weight = distribute_tensor(job.model.experts.weight.detach(), mesh, [Shard(0)])
    job.model.experts.weight = nn.Parameter(weight.to_local() if by_hand else weight)
    if by_hand and marks:
        fsdp_clip.mark_sharded(job.model.experts, mesh)
    return job


@layout("experts-own-mesh", 4, by_hand=False)
@layout("experts-by-hand-fsdp2", 4, by_hand=True)
def _experts_fsdp2(device, by_hand):
    mesh = mesh_of(device, edp=2, ep=2)
    job = with_experts(device, mesh["ep"], by_hand)
    fully_shard(job.model.experts, mesh=mesh["edp"], shard_placement_fn=lambda _: Shard(1))
    shard(job.model, mesh_of(device, dp=4))
    return job


@layout("experts-by-hand-fsdp1", 4)
def _experts_fsdp1(device):
    mesh = mesh_of(device, edp=2, ep=2)
    job = with_experts(device, mesh["ep"], by_hand=True)
    job.model.experts = FSDP(job.model.experts, mesh["edp"].get_group(), device_id=device)
    job.model.layers[0] = FSDP(job.model.layers[0], device_id=device)
    plain = [p for p in job.model.parameters() if not hasattr(p, "_fsdp_flattened")]
    job.after_backward.append(lambda: average_gradients(plain))
    return job


@layout("experts-by-hand", 2, by_hand=True)
@layout("experts-one-without-tokens", 2, by_hand=True, idle_expert=1)
@layout("experts-dtensor-beside-fsdp1", 2, by_hand=False)
@layout("experts-dtensor-without-tokens", 2, by_hand=False, idle_expert=0)
def _experts_beside_fsdp1(device, by_hand, idle_expert=None):
    job = with_experts(device, mesh_of(device, ep=2), by_hand, idle_expert=idle_expert)
    job.model = wrap(job.model, device, ignored_modules=[job.model.experts])
    return job


@layout("pipeline", 2)
@layout("pipeline-empty-stage", 3, empty=1)
@layout("pipeline-tied", 3, tied=True)
@layout("pipeline-fsdp2", 4, dp=2)
@layout("pipeline-fsdp2-tied", 4, dp=2, tied=True)
@layout("pipeline-fsdp2-tp", 8, dp=2, tp=2)
def _pipeline(device, dp=1, tp=1, empty=None, tied=False):
    """Different stages, each with a loss of its own. examples/pipeline.py has a real schedule."""
    depth = dist.get_world_size() // dp // tp
    mesh = mesh_of(device, pp=depth, dp=dp, tp=tp)
    stage = mesh["pp"].get_local_rank()
    nets = [Net(depth=1 + index, seed=index) for index in range(depth)]
    nets[-1].embed.load_state_dict(nets[0].embed.state_dict())
    twins = [twin_of(net) for index, net in enumerate(nets) if index != empty]
    net = nn.Identity() if stage == empty else nets[stage].to(device)
    job = Job(net, twins, device, mesh["dp"].get_local_rank(), dp, {"pp_mesh": mesh["pp"]})
    if tied:
        twins[-1].embed = twins[0].embed
        ends = mesh.mesh[[0, -1]].flatten(1).T.tolist()
        group, _ = dist.new_subgroups_by_enumeration(ends)
        if stage in (0, depth - 1):
            fsdp_clip.mark_tied(net.embed, group)
            job.after_backward.append(
                lambda: dist.all_reduce(local(net.embed.weight.grad), group=group)
            )
    if tp > 1:
        split_layers(net.layers, mesh["tp"])
    if dp > 1:
        shard(net, mesh["dp"])
    return job


# One layout for each way in which a model can be read. Features that only build on the core are
# tried on these. tests/core/test_layouts.py tries the core itself on all.
TYPICAL = [
    *("ddp", "fsdp2-tied-frozen-checkpointed", "hsdp", "fsdp2-tp-some-layers"),
    *("fsdp1-full_shard", "fsdp1-no_shard-orig", "fsdp1-hybrid_shard-orig", "fsdp1-tp"),
    *("experts-by-hand-fsdp2", "experts-dtensor-without-tokens"),
    *("pipeline-empty-stage", "pipeline-fsdp2-tied"),
]
