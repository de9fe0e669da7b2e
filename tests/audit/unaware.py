"""Training scripts that know nothing of the library that is under test:  unaware.py SETUP

Each rank prints the norms that its clip gave, those of an unsharded float64 run, and how far its
weights have ended from that run's.
"""

import hashlib
import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_

STEPS, MAX_NORM, RATE = 4, 0.1, 0.5


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def batch(step, rank):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, x):
    return (model(x) - x).square().mean()


def unsharded_run(replicas):
    model, norms = network().double(), []
    for step in range(STEPS):
        loss_of(
            model, torch.cat([batch(step, rank) for rank in range(replicas)]).double()
        ).backward()
        norms.append(sum(p.grad.square().sum() for p in model.parameters()).sqrt().item())
        for param in model.parameters():
            param.data -= RATE * min(1, MAX_NORM / norms[-1]) * param.grad
        model.zero_grad()
    return norms, weights_of(model)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights_of(model):
    with FSDP.summon_full_params(model):
        return torch.cat([whole(p).detach().double().flatten() for p in model.parameters()])


def report(model, norms, replicas):
    weights, (true_norms, true_weights) = weights_of(model), unsharded_run(replicas)
    result = {
        "rank": dist.get_rank(),
        "norms": norms,
        "true_norms": true_norms,
        "distance": (weights - true_weights).abs().max().item(),
        "weights": hashlib.sha256(json.dumps(weights.tolist()).encode()).hexdigest(),
        "modules": sorted({"accelerate", "transformers", "lightning"} & set(sys.modules)),
    }
    sys.stdout.write(f"\nresult {json.dumps(result)}\n")
    sys.stdout.flush()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.1)  # or gloo may abort the exit: see docs/errors.md


def train(setup):
    model, rank, replicas = network(), dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (replicas,))
    if setup in ("fsdp1", "fsdp1-method", "rank-0-of-fsdp1"):
        model = FSDP(model, device_id=torch.device("cpu"))
    elif setup == "mixed":
        parallelize_module(model[2], mesh, ColwiseParallel(output_layouts=dist.tensor.Replicate()))
        rank, replicas = 0, 1
    elif setup in ("ddp", "ddp-two-calls", "rank-0"):
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model.to(torch.bfloat16 if setup == "bf16" else None), mesh=mesh)
    optimizer, norms = torch.optim.SGD(model.parameters(), RATE, foreach=False), []
    for step in range(STEPS):
        loss_of(model, batch(step, rank).to(torch.bfloat16 if setup == "bf16" else None)).backward()
        if setup == "fsdp1-method":
            norms.append(model.clip_grad_norm_(MAX_NORM).item())
        elif setup == "rank-0-of-fsdp1":
            if rank == 0:
                norms.append(clip_grad_norm_(list(model.parameters()), 1e9).item())
        elif setup == "ddp-two-calls":  # the last step has a line of its own, and so a verdict
            norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
            if step < STEPS - 1:
                nn.utils.clip_grads_with_norm_(model.parameters(), MAX_NORM, norm)
            else:
                torch.nn.utils.clip_grads_with_norm_(model.parameters(), MAX_NORM, norm)
        elif setup in ("fully_shard", "bf16", "mixed"):
            norms.append(clip_grad_norm_(model.parameters(), MAX_NORM).full_tensor().item())
        elif setup != "rank-0" or rank == 0:
            norms.append(clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    report(model, norms, replicas)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
