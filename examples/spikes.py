"""Train three ways through a few corrupted batches, and plot what each made of them.

Needs the `plot` extra:  torchrun --standalone --nproc-per-node 2 examples/spikes.py
"""

import argparse
import math

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from tiny_transformer import Transformer, batch, finish, loss_of, say, start
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fsdp_clip import GradClipper, ZClip

WAYS = {
    "unclipped": {"max_norm": math.inf},
    "fixed threshold": {"max_norm": 1.0},
    "ZClip with skipping": {"max_norm": ZClip(1.0), "skip_above": 8.0},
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
        if step == corrupted[0] and result.skipped:
            say(f"step {step} was skipped\n{clipper.explain(top=3)}")
        optimizer.zero_grad()
        with torch.no_grad():
            loss = loss_of(model(probe[:, :-1]), probe[:, 1:]).item()
        model.reshard()
        history.append({"loss": loss, **result.metrics()})
    return history


def plot(histories, corrupted, path):
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    for name, history in histories.items():
        steps = range(1, len(history) + 1)
        top.plot(steps, [entry["loss"] for entry in history], label=name, linewidth=1.2)
        bottom.plot(steps, [entry["grad_norm"] for entry in history], linewidth=0.8)
    settled = [
        entry["loss"] for history in histories.values() for entry in history[corrupted[0] // 2 :]
    ]
    top.set(ylabel="loss on a clean batch", ylim=(min(settled) - 0.03, max(settled) + 0.03))
    bottom.set(ylabel="gradient norm before clipping", xlabel="step", yscale="log")
    for step in corrupted:
        top.axvline(
            step, color="0.85", zorder=0, label="corrupted batch" if step == corrupted[0] else None
        )
    top.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="spikes.png")
    args = parser.parse_args()
    if args.steps < 8:
        parser.error("--steps must be at least 8")
    mesh = init_device_mesh(start().type, (dist.get_world_size(),))
    corrupted = [args.steps * eighths // 8 + offset for eighths in (3, 5, 7) for offset in (0, 1)]

    histories = {}
    for name, options in WAYS.items():
        history = histories[name] = train(options, args.steps, corrupted, args.seed, mesh)
        losses = [entry["loss"] for entry in history]
        rise = max(max(losses[step - 1 : step + 20]) - losses[step - 2] for step in corrupted[::2])
        say(
            f"{name}: final loss {losses[-1]:.3f}, worst rise after a bad batch {rise:+.3f}, "
            f"clipped {history[-1]['clip/rate']:.0%}, skipped {history[-1]['clip/skips']:.0f}"
        )
    if dist.get_rank() == 0:
        plot(histories, corrupted, args.output)
    finish()


if __name__ == "__main__":
    main()
