"""Train through a few corrupted batches under each rule at its defaults, and compare them.

Needs the `plot` extra:  torchrun --standalone --nproc-per-node 2 examples/spikes.py
"""

import argparse
import math
import statistics

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from tiny_transformer import Transformer, batch, finish, loss_of, say, start
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fsdp_clip import AdaGC, AutoClip, GradClipper, Sigmas, ZClip

WAYS = {
    "unclipped": {"max_norm": math.inf},
    "1.0": {"max_norm": 1.0},
    "ZClip()": {"max_norm": ZClip()},
    "AutoClip()": {"max_norm": AutoClip()},
    "AdaGC()": {"max_norm": AdaGC()},
    "1.0, skip_above=Sigmas()": {"max_norm": 1.0, "skip_above": Sigmas()},
}


def train(options, steps, corrupted, seed, mesh):
    """For each step, the loss on one fixed clean batch, and the clipper's metrics."""
    model = Transformer(seed).to(mesh.device_type)
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    clipper, history = GradClipper(model, **options), []
    probe = batch(0, 0, size=32).to(mesh.device_type)
    for step in range(1, steps + 1):
        tokens = batch(step + seed * steps, dist.get_rank()).to(mesh.device_type)
        if step in corrupted and dist.get_rank() == dist.get_world_size() - 1:
            tokens.fill_(0xFF)  # a file of padding, on one rank
        loss_of(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        result = clipper.step(optimizer)
        optimizer.zero_grad()
        with torch.no_grad():
            loss = loss_of(model(probe[:, :-1]), probe[:, 1:]).item()
        model.reshard()
        history.append({"loss": loss, "skipped": bool(result.skipped), **result.metrics()})
    return history


def outcome(history, corrupted):
    losses = [entry["loss"] for entry in history]
    rise = max(max(losses[step - 1 : step + 20]) - losses[step - 2] for step in corrupted[::2])
    skipped = {step for step, entry in enumerate(history, 1) if entry["skipped"]}
    return (
        f"final loss {statistics.mean(losses[-10:]):.3f}, worst rise after a bad pair {rise:+.3f}, "
        f"clipped {history[-1]['clip/rate']:.0%}, skipped {len(skipped & set(corrupted))} bad and "
        f"{len(skipped - set(corrupted))} normal steps"
    )


def plot(histories, corrupted, path):
    """The mean over the seeds, from shortly before the first corrupted batch."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, start = figure.subplots(), corrupted[0] * 3 // 4
    for name, runs in histories.items():
        losses = torch.tensor([[entry["loss"] for entry in run] for run in runs]).mean(0)
        axes.plot(range(start + 1, len(losses) + 1), losses[start:], label=name, linewidth=1.2)
    for step in corrupted:
        label = "corrupted batch" if step == corrupted[0] else None
        axes.axvline(step, color="0.85", zorder=0, label=label)
    axes.set(xlabel="step", ylabel="loss on a clean batch")
    axes.legend(frameon=False, ncols=2)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", default="spikes.png")
    args = parser.parse_args()
    if args.steps < 8:
        parser.error("--steps must be at least 8")
    mesh = init_device_mesh(start().type, (dist.get_world_size(),))
    corrupted = [args.steps * eighths // 8 + offset for eighths in (3, 5, 7) for offset in (0, 1)]

    histories = {name: [] for name in WAYS}
    for name, options in WAYS.items():
        say(name)
        for seed in args.seed:
            histories[name].append(train(options, args.steps, corrupted, seed, mesh))
            say(f"  seed {seed}: {outcome(histories[name][-1], corrupted)}")
    if dist.get_rank() == 0:
        plot(histories, corrupted, args.output)
    finish()


if __name__ == "__main__":
    main()
