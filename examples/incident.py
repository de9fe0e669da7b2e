"""Plant a bad batch on one rank, and later a NaN on another, and show the reports.

Run it with scripts/demo --incident, or under torchrun. --plot needs the `plot` extra.
"""

import argparse
import math

import torch
import torch.distributed as dist
from tiny_transformer import Transformer, batch, finish, loss_of, say, start
from train import LAYOUTS, shard

from fsdp_clip import GradClipper, Sigmas


def fail_in_backward(module, args, output):
    """A forward hook that stands in for a failing GPU."""
    output.register_hook(lambda gradient: gradient * math.nan)


def plot(history, incidents, path):
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    layers = ["embed", "position", "layers.0", "layers.1", "norm", "head"]
    norms = torch.tensor([[entry[f"grad_norm/{layer}"] for entry in history] for layer in layers])
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        norms / norms.nanmedian(1, keepdim=True).values,
        cmap=colormaps["viridis"].with_extremes(bad="red"),
        norm=LogNorm(),
        aspect="auto",
        interpolation="nearest",
        extent=(0.5, len(history) + 0.5, len(layers) - 0.5, -0.5),
    )
    for incident in incidents:
        ranks = ", ".join(map(str, incident.explanation.suspect_ranks))
        text, place = (
            f"step {incident.step}: {incident.reason}\nrank {ranks}",
            (incident.step, -0.5),
        )
        arrow = {"arrowstyle": "->"}
        axes.annotate(
            text, place, (0, 16), textcoords="offset points", arrowprops=arrow, ha="center"
        )
    axes.set(xlabel="step", yticks=range(len(layers)), yticklabels=layers)
    figure.colorbar(image, label="norm over the layer's median\n(red is NaN)")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, default="fsdp2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--max-norm", type=float, default=1.0)
    parser.add_argument("--incident-log", help="append the incidents to this file")
    parser.add_argument("--plot", help="draw the layers' norms into this PNG file")
    args = parser.parse_args()
    if args.steps < 40:
        parser.error("--steps must be at least 40, as Sigmas has to see sound steps first")
    spike_step, nan_step = args.steps * 3 // 5, args.steps * 17 // 20

    device = start()
    transformer = Transformer().to(device)
    faulty_layer = transformer.layers["0"].up
    model, replica = shard(transformer, args.layout, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    history, incidents = [], []

    def report(incident):
        incidents.append(incident)
        say(f"{incident}\n")

    clipper = GradClipper(
        model,
        args.max_norm,
        skip_above=Sigmas(floor=1.0),
        blame=True,
        on_skip=report,
        incident_log=args.incident_log,
        track="layers",
    )
    for step in range(1, args.steps + 1):
        tokens, hook = batch(step, replica).to(device), None
        if step == spike_step:
            say(f"Planting a batch of nothing but padding on replica 1, in step {step}.")
            tokens = tokens.fill_(0xFF) if replica == 1 else tokens
        if step == nan_step:
            say(f"Planting a NaN in the backward of layers.0.up on rank 0, in step {step}.")
            if dist.get_rank() == 0:
                hook = faulty_layer.register_forward_hook(fail_in_backward)
        loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        history.append(clipper.step(optimizer).metrics())
        optimizer.zero_grad()
        if hook:
            hook.remove()

    say(f"{len(incidents)} of {args.steps} steps were skipped. The last loss is {loss.item():.3f}.")
    if args.plot and dist.get_rank() == 0:
        plot(history, incidents, args.plot)
    finish()


if __name__ == "__main__":
    main()
