"""Train a small sharded transformer with clipping. Run it with scripts/demo, or under torchrun."""

import argparse

import torch
import torch.distributed as dist
from tiny_transformer import Block, Transformer, batch, finish, loss_of, say, start
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fsdp_clip

LAYOUTS = ["fsdp1", "fsdp2", "hsdp", "fsdp2-tp"]


def shard(model, layout, device):
    """Returns the sharded model, and this rank's place among those that get different data."""
    rank, world = dist.get_rank(), dist.get_world_size()
    if layout == "fsdp1":
        policy = ModuleWrapPolicy({Block})
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device), rank
    if layout == "fsdp2":
        mesh = init_device_mesh(device.type, (world,))
    elif world % 2:
        raise SystemExit(f"--layout {layout} needs an even number of ranks, such as 4.")
    elif layout == "hsdp":
        mesh = init_device_mesh(device.type, (2, world // 2), mesh_dim_names=("replicate", "shard"))
    else:
        both = init_device_mesh(device.type, (world // 2, 2), mesh_dim_names=("dp", "tp"))
        mesh, rank = both["dp"], both["dp"].get_local_rank()
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        plan |= {name: RowwiseParallel() for name in ("out", "down")}
        for layer in model.layers.values():
            parallelize_module(layer, both["tp"], plan)
    for layer in model.layers.values():
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh), rank


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, default="fsdp2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--max-norm", type=float, default=1.0)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    device = start()
    model, data_rank = shard(Transformer().to(device), args.layout, device)
    # Under fsdp2-tp the parameters lie on two meshes, which a foreach optimizer cannot mix.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    say(f"{args.layout} on {dist.get_world_size()} {dist.get_backend()} ranks")
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        tokens = batch(step, data_rank).to(device)
        loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        norm = fsdp_clip.clip_grad_norm_(model, args.max_norm)
        optimizer.step()
        if step in (1, args.steps) or step % 10 == 0:
            note = "  clipped" if norm > args.max_norm else ""
            say(f"step {step:4}  loss {loss.item():.3f}  norm {norm.item():.3f}{note}")

    report = fsdp_clip.validate(model)
    say(f"validate {report}")
    finish()
    raise SystemExit(not report.ok)


if __name__ == "__main__":
    main()
