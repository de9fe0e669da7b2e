"""Plant a rank that goes bad without a spike, then a bad batch and a NaN, and show the reports.

It ends with two steps that have a closure: one whose fault vanishes, and one whose fault repeats.
Run it with scripts/demo --incident, or under torchrun. --plot needs the `plot` extra.
"""

import argparse
import math

import torch
import torch.distributed as dist
from tiny_transformer import Transformer, batch, finish, loss_of, say, start
from train import LAYOUTS, shard

from fsdp_clip import GradClipper, Sigmas

FAILING_STEP = 21


def multiply_in_backward(module, factor):
    """Stands in for a failing GPU. Returns the handle of its hook."""

    def hook(module, args, output):
        output.register_hook(lambda gradient: gradient * factor)

    return module.register_forward_hook(hook)


def multiply_in_forward(module, factor):
    return module.register_forward_hook(lambda module, args, output: output * factor)


def end_with_closures(clipper, optimizer, model, faulty_layer, tokens):
    """Two steps of two micro-batches. Rank 1 meets a NaN in the second, once and then for good."""

    def closure():
        has_fault = faults.pop(0) and dist.get_rank() == 1
        for index, rows in enumerate(tokens.chunk(2)):
            with multiply_in_forward(faulty_layer, math.nan if has_fault and index == 1 else 1):
                loss = loss_of(model(rows[:, :-1]), rows[:, 1:]) / 2
            loss.backward()

    say("\nWith a closure, a bad step is run again. Planting a NaN on rank 1 that comes only once.")
    faults = [True, False]
    clipper.step(optimizer, closure=closure)  # this report is a warning of the logger too
    say("\nPlanting one in the forward of layers.0.up on rank 1 that comes every time.")
    faults = [True, True]
    clipper.step(optimizer, closure=closure)


def plot(results, path):
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    layers = ["embed", "position", "layers.0", "layers.1", "norm", "head"]
    by_layer = torch.tensor([[each.norms[layer] for each in results] for layer in layers])
    by_rank = torch.stack([each.rank_norms for each in results], dim=1).cpu()
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[len(layers), 4])

    def draw(axes, ratios, names, label, largest=None):
        image = axes.imshow(
            ratios,
            cmap=colormaps["viridis"].with_extremes(bad="red"),
            norm=LogNorm(vmax=largest),
            aspect="auto",
            interpolation="nearest",
            extent=(0.5, len(results) + 0.5, len(names) - 0.5, -0.5),
        )
        axes.set(yticks=range(len(names)), yticklabels=names)
        ticks = {"format": "%g", "ticks": [0.5, 1, 2, 4], "extend": "max"} if largest else {}
        figure.colorbar(image, label=label, **ticks).minorticks_off()

    usual = by_layer.nanmedian(1, keepdim=True).values
    draw(above, by_layer / usual, layers, "norm over the layer's\nmedian (red is NaN)")
    ranks = [f"rank {rank}" for rank in range(len(by_rank))]
    usual = by_rank.nanquantile(0.5, dim=0)
    draw(below, by_rank / usual, ranks, "own norm over\nthe step's median", largest=4)
    below.set(xlabel="step")
    for incident in (incident for each in results for incident in each.incidents):
        suspects = ", ".join(map(str, incident.explanation.suspect_ranks))
        text = f"step {incident.step}: {incident.reason}\nsuspect: rank {suspects}"
        style = {"textcoords": "offset points", "arrowprops": {"arrowstyle": "->"}, "ha": "center"}
        above.annotate(text, (incident.step, -0.5), (0, 16), **style)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, default="fsdp2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--max-norm", type=float, default=1.0)
    parser.add_argument("--incident-log", help="append the incidents to this file")
    parser.add_argument("--plot", help="draw the layers' and the ranks' norms into this PNG file")
    args = parser.parse_args()
    if args.steps < 40:
        parser.error("--steps must be at least 40, as Sigmas has to see normal steps first")
    spike_step, nan_step = args.steps * 3 // 5, args.steps * 17 // 20

    device = start()
    transformer = Transformer().to(device)
    faulty_layer = transformer.layers["0"].up
    model, replica = shard(transformer, args.layout, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    replicas = dist.get_world_size() // (2 if args.layout == "fsdp2-tp" else 1)
    results = []
    clipper = GradClipper(
        model,
        args.max_norm,
        skip_above=Sigmas(),
        watch_ranks=True,  # whose reports are warnings of the fsdp_clip logger
        on_skip=say,
        incident_log=args.incident_log,
        track="layers",
    )
    for step in range(1, args.steps + 1):
        tokens, hook = batch(step, replica).to(device), None
        if step == FAILING_STEP and replicas < 3:
            say("It takes three replicas to single one out. So none goes bad here.")
        elif step == FAILING_STEP:
            say(f"From step {step} on, replica {replicas - 1} doubles its gradient.")
            if replica == replicas - 1:
                multiply_in_backward(transformer.head, 2.0)
        if step == spike_step:
            say(f"\nPlanting a batch of nothing but padding on replica 1, in step {step}.")
            tokens = tokens.fill_(0xFF) if replica == 1 else tokens
        if step == nan_step:
            say(f"\nPlanting a NaN in the backward of layers.0.up on rank 0, in step {step}.")
            if dist.get_rank() == 0:
                hook = multiply_in_backward(faulty_layer, math.nan)
        loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        context = {"loss": loss, "first tokens": tokens[:, 0]}
        results.append(clipper.step(optimizer, context=context))
        optimizer.zero_grad()
        if hook:
            hook.remove()

    skips = sum(each.skipped.item() for each in results)
    say(f"\n{skips} of {args.steps} steps were skipped. The last loss is {loss.item():.3f}.")
    if args.plot and dist.get_rank() == 0:
        plot(results, args.plot)
    end_with_closures(clipper, optimizer, model, faulty_layer, batch(0, replica).to(device))
    finish()


if __name__ == "__main__":
    main()
