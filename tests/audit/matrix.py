"""Training scripts that know nothing of the library under test:  matrix.py LAYOUT CLIP [PARAMETERS]

Each is one way to shard, one way to clip and one way to list the parameters. Every rank prints how
far its weights end from those of an unsharded float64 run, which tells if the script is right.
"""

import hashlib
import itertools
import json
import math
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm
from torch.nn.utils.clip_grad import _clip_grads_with_norm_, _get_total_norm

STEPS, MAX_NORM, RATE, CPU = 4, 0.1, 0.5, torch.device("cpu")


def network(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)
    model = nn.Sequential(*layers)
    model[0].bias.requires_grad_(False)
    return model


def loss_of(model, step, replica, dtype=None):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(100 * step + replica)).to(dtype)
    return (model(x) - x).square().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


# The layouts. A stage of a pipeline is a network with a loss of its own.


def build(layout):
    rank, world = dist.get_rank(), dist.get_world_size()
    job = SimpleNamespace(stage=0, stages=1, replica=rank, replicas=world, pp=None, by_hand=[])
    job.frozen_stage = 0 if layout == "pipeline-frozen" else None
    if layout.startswith("pipeline"):
        mesh = mesh_of(pp=2, dp=world // 2)
        job.stage, job.replica = mesh.get_coordinate()
        job.stages, job.replicas, job.pp = 2, world // 2, mesh["pp"]
    model = network(job.stage).requires_grad_(False) if job.stage == job.frozen_stage else None
    model = model or network(job.stage)
    job.before_sharding = list(model.parameters())
    job.model = job.forward = model
    if layout == "ddp":
        job.model = job.forward = DDP(model)
    elif layout == "ddp-bypassed":  # the forward does not go through the wrapper
        job.model = DDP(model)
    elif layout == "averaged-by-hand":
        job.by_hand = list(model.parameters())
    elif layout == "fsdp1":
        job.model = job.forward = FSDP(model, device_id=CPU, use_orig_params=True)
    elif layout in ("fully_shard", "hsdp"):
        mesh = mesh_of(dp=world) if layout == "fully_shard" else mesh_of(copy=2, dp=world // 2)
        fully_shard(model[2], mesh=mesh)
        fully_shard(model, mesh=mesh)
    elif layout.startswith("mixed"):  # only two layers are DTensors
        for layer in (model[0], model[2]):
            fully_shard(layer, mesh=mesh_of(dp=world))
        if layout == "mixed":
            job.by_hand = [*model[1].parameters(), *model[4].parameters()]
    elif layout == "two-meshes":
        mesh = mesh_of(dp=world // 2, tp=2)
        job.replica, job.replicas = rank // 2, world // 2
        parallelize_module(model[2], mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
        fully_shard(model, mesh=mesh["dp"])
    elif layout == "pipeline-uneven" and job.stage:  # this stage has two meshes, so makes two calls
        fully_shard(model[2], mesh=mesh["dp"])
        fully_shard(model[0], mesh=mesh["dp"])
        job.by_hand, job.dp = [*model[1].parameters(), *model[4].parameters()], mesh["dp"]
    elif layout == "pipeline-ddp":
        job.model = job.forward = DDP(model, process_group=mesh["dp"].get_group())
    elif world > 2:
        fully_shard(model, mesh=mesh["dp"])
    return job


# The lists. Each is a function of the job, which is called for every clip.


def lister(kind, job):
    model = job.model
    kept = {
        "used-up-filter": filter(lambda p: p.requires_grad, model.parameters()),
        "used-up-generator": model.parameters(),
        "used-up-chain": itertools.chain(model.parameters()),
        "kept": list(model.parameters()),
        "stale": job.before_sharding,
    }
    if kind in kept:
        list(kept[kind])  # as the optimizer's constructor would
        return lambda: kept[kind]
    return {
        "all": model.parameters,
        "trainable": lambda: [p for p in model.parameters() if p.requires_grad],
        "filter": lambda: filter(lambda p: p.requires_grad, model.parameters()),
        "with-grad": lambda: [p for p in model.parameters() if p.grad is not None],
        "reversed-on-rank-1": lambda: list(model.parameters())[:: -1 if dist.get_rank() else 1],
        "short-on-rank-1": lambda: list(model.parameters())[: 3 if dist.get_rank() else None],
        "none-on-rank-0": lambda: list(model.parameters())[: None if dist.get_rank() else 0],
        "twice": lambda: [*model.parameters(), *model.parameters()],
        "vectors": lambda: [p for name, p in model.named_parameters() if is_a_vector(name)],
    }[kind]


def is_a_vector(name):
    return name.endswith(("bias", "1.weight"))


# The clips.


def over_stages(norm, job):
    if job.pp is None:
        return norm
    norm = norm**2
    dist.all_reduce(norm, group=job.pp.get_group())
    return norm**0.5


def by_mesh(params):
    groups = {}
    for param in params:
        if param.grad is not None:
            groups.setdefault(getattr(param, "device_mesh", None), []).append(param)
    return list(groups.values())


def norms_by_mesh(groups):
    return [whole(get_total_norm([p.grad for p in group])) for group in groups or [[]]]


def scale_all(groups, norm):
    for group in groups:
        clip_grads_with_norm_(group, MAX_NORM, norm)


def one_call(params, job):
    clip_grad_norm_(params, MAX_NORM)


def method(params, job):
    job.model.clip_grad_norm_(MAX_NORM)


def two_calls(params, job):
    groups = by_mesh(params)
    scale_all(groups, over_stages(torch.stack(norms_by_mesh(groups)).norm(), job))


def two_calls_with_copies_of_the_norm(params, job):
    groups = by_mesh(params)
    norm = torch.stack(norms_by_mesh(groups)).norm()
    for group in groups:
        clip_grads_with_norm_(group, MAX_NORM, norm.clone())


def two_calls_beside_a_log(params, job):
    two_calls(params, job)
    get_total_norm(job.before_sharding)
    get_total_norm([torch.ones(2)], math.inf)


def private_names(params, job):
    params = list(params)
    norm = _get_total_norm([p.grad for p in params if p.grad is not None])
    _clip_grads_with_norm_(params, MAX_NORM, norm)


def by_hand(params, job):
    groups = by_mesh(params)
    squares = sum(whole(p.grad).square().sum() for group in groups for p in group)
    scale_all(groups, over_stages(squares.sqrt(), job))


def local_norms_summed(params, job):
    """Right for FSDP1's shards. Replicas count many times."""
    params = [p for p in params if p.grad is not None]
    norm = get_total_norm([p.grad for p in params]) ** 2
    dist.all_reduce(norm)
    clip_grads_with_norm_(params, MAX_NORM, norm.sqrt())


def measure_then_sum(params, job):
    params = list(params)
    norm = clip_grad_norm_(params, math.inf) ** 2
    dist.all_reduce(norm)
    clip_grads_with_norm_(params, MAX_NORM, norm.sqrt())


def local_shards(params, job):
    params = [p for p in params if p.grad is not None]
    clip_grads_with_norm_(params, MAX_NORM, get_total_norm([p.grad.to_local() for p in params]))


def without_the_stages(params, job):
    groups = by_mesh(params)
    scale_all(groups, torch.stack(norms_by_mesh(groups)).norm())


def first_mesh_measured(params, job):
    groups = by_mesh(params)
    scale_all(groups, norms_by_mesh(groups[:1])[0])


def first_mesh_scaled(params, job):
    groups = by_mesh(params)
    scale_all(groups[:1], torch.stack(norms_by_mesh(groups)).norm())


def generator_for_both(params, job):
    norm = get_total_norm([p.grad for p in params if p.grad is not None])
    clip_grads_with_norm_(params, MAX_NORM, norm)


def the_cure(params, job):
    """What a verdict tells its user to write."""
    import fsdp_clip

    fsdp_clip.clip_grad_norm_(job.model, MAX_NORM, pp_mesh=job.pp)


def the_cure_for_a_part(params, job):
    import fsdp_clip

    fsdp_clip.clip_grad_norm_(params, MAX_NORM)


def unsharded_run(job, only_vectors):
    stages = nn.ModuleList(network(stage) for stage in range(job.stages)).double()
    trained = [stage for index, stage in enumerate(stages) if index != job.frozen_stage]
    for step in range(STEPS):
        for stage, replica in itertools.product(trained, range(job.replicas)):
            (loss_of(stage, step, replica, torch.float64) / job.replicas).backward()
        params = {name: p for name, p in stages.named_parameters() if p.grad is not None}
        clipped = [name for name in params if is_a_vector(name) or not only_vectors]
        norm = sum(params[name].grad.square().sum() for name in clipped).sqrt().item()
        for name, param in params.items():
            param.data -= RATE * (min(1, MAX_NORM / norm) if name in clipped else 1) * param.grad
        stages.zero_grad()
    return weights_of(stages[job.stage])


def weights_of(model):
    with FSDP.summon_full_params(model):
        return torch.cat([whole(p).detach().double().flatten() for p in model.parameters()])


def main(layout, clip, kind="all", *habits):
    dist.init_process_group("gloo")
    job = build(layout)
    listed = lister(kind, job)
    optimizer = torch.optim.SGD(job.model.parameters(), RATE, foreach=False)
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled="scaled" in habits)
    for step in range(STEPS):
        if job.stage != job.frozen_stage:
            scaler.scale(loss_of(job.forward, step, job.replica)).backward()
        for param in job.by_hand:
            if param.grad is not None:
                dist.all_reduce(param.grad, group=job.dp.get_group() if job.pp else None)
                param.grad /= job.replicas
        if "unscaled" in habits:
            scaler.unscale_(optimizer)
        if "forward" in habits:
            loss_of(job.forward, step, job.replica)
        globals()[clip](listed(), job)
        if "forward" in habits:
            job.model.reshard()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    weights = weights_of(job.model)
    result = {
        "rank": dist.get_rank(),
        "distance": (weights - unsharded_run(job, kind == "vectors")).abs().max().item(),
        "weights": hashlib.sha256(json.dumps(weights.tolist()).encode()).hexdigest(),
        "random": torch.rand(1).item(),
    }
    sys.stdout.write(f"\nresult {json.dumps(result)}\n")
    sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.1)  # or gloo may abort the exit: see docs/errors.md


if __name__ == "__main__":
    main(*sys.argv[1:])
