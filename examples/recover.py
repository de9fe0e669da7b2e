"""Meet a divergence, go back to the last good checkpoint, and leave out the batches that followed.

Run it with scripts/demo --recover, or under torchrun. It trains three times: without a fault, with
one, and with one that it recovers from.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tiny_transformer import Transformer, batch, finish, loss_of, say, start
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from train import LAYOUTS, shard

import fsdp_clip

LEARNING_RATE, SAVE_EVERY = 3e-3, 25


def train(run, steps):
    for step in range(1, steps + 1):
        run.take_step(step, step)


def train_and_recover(run, steps):
    step, batches = 1, list(range(1, 2 * steps))
    while step <= steps:
        try:
            run.take_step(step, batches[step - 1])
            step += 1
        except fsdp_clip.Diverged as error:
            del batches[error.last_good_step : step]
            step = run.load(error.last_good_step // SAVE_EVERY * SAVE_EVERY) + 1


class Run:
    """An ordinary training run with checkpoints. `bad_batches` stand in for whatever goes wrong."""

    def __init__(self, layout, device, bad_batches=(), folder=None, **options):
        self.model, self.replica = shard(Transformer().to(device), layout, device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, foreach=False)
        self.clipper = fsdp_clip.GradClipper(self.model, 1.0, **options)
        self.device, self.folder, self.bad_batches = device, folder, bad_batches
        self.save(0)

    def loss_on(self, number, size=8):
        tokens = batch(number, self.replica, size).to(self.device)
        return loss_of(self.model(tokens[:, :-1]), tokens[:, 1:])

    def take_step(self, step, number):
        factor = 1000 if number in self.bad_batches else 1
        self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * factor
        self.optimizer.zero_grad()
        loss = self.loss_on(number)
        loss.backward()
        self.clipper.step(self.optimizer, loss=loss, step_number=step)
        self.save(step)

    def save(self, step):
        if self.folder and step % SAVE_EVERY == 0:
            dcp.save(self.state(), checkpoint_id=self.folder / str(step))

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "clipper": self.clipper}

    def load(self, step):
        say(f"Going back to the checkpoint of step {step}.")
        state = self.state()
        dcp.load(state, checkpoint_id=self.folder / str(step))
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **loaded)
        return step

    @torch.no_grad()
    def final_loss(self):
        loss = self.loss_on(0, size=128)  # a batch that no step has had
        dist.all_reduce(loss)
        return loss.item() / dist.get_world_size()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, default="fsdp2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--incident-log", help="append the incidents to this file")
    args = parser.parse_args()
    if args.steps < 100:
        parser.error("--steps must be at least 100, as the watch has to see normal steps first")
    bad = range(args.steps * 2 // 3, args.steps * 2 // 3 + 5)

    device = start()
    say(f"Batches {bad[0]} to {bad[-1]} come with a learning rate 1,000 times too high.")
    run = Run(args.layout, device)
    train(run, args.steps)
    say(f"Without the fault, the final loss is {run.final_loss():.3f}.")

    run = Run(args.layout, device, bad, skip_above=fsdp_clip.Sigmas())
    train(run, args.steps)
    say(f"With it, and only skipping spikes, the final loss is {run.final_loss():.3f}.")

    with tempfile.TemporaryDirectory() as own_folder:
        folders = [Path(own_folder)]
        dist.broadcast_object_list(folders)  # on several hosts, it must be one that they share
        guards = {"skip_above": fsdp_clip.Sigmas(), "incident_log": args.incident_log}
        run = Run(args.layout, device, bad, folders[0], stop_on_divergence=True, **guards)
        train_and_recover(run, args.steps)
        say(f"With recovery, the final loss is {run.final_loss():.3f}.")
    finish()


if __name__ == "__main__":
    main()
