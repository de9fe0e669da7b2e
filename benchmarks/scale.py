"""Time a reported skip on one rank of a large job, in one process. The network costs nothing here.

docs/performance.md has the method.
"""

import argparse
import logging
import math
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fsdp_clip import GradClipper


class Wide(nn.Module):
    """Every rank has a part of every parameter."""

    def __init__(self, layers, width):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(1, width) for _ in range(6)) for _ in range(layers)
        )

    def forward(self, x):
        return sum(linear(x).sum() for layer in self.layers for linear in layer)


def with_peers(world):
    """The fake backend has none. These add their norms to blame's table, to be compared."""
    all_reduce, norms = dist.all_reduce, 1 + torch.rand(world, dtype=torch.float64)

    def answer(tensor, *args, **kwargs):
        if len(tensor) == 6 * world:
            table = tensor.view(6, world)
            table[0], table[1:3] = norms, 0
        return all_reduce(tensor, *args, **kwargs)

    return mock.patch.object(dist, "all_reduce", answer)


def time_calls(world, layers, rounds, log):
    """The seconds of each round, by call."""
    model, incidents = Wide(layers, world), []
    fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    params = list(model.parameters())
    clipper = GradClipper(model, 1.0, incident_log=log)
    blaming = GradClipper(model, 1.0, incident_log=log, on_skip=incidents.append, blame=True)
    calls = {
        "torch's clip": (1.0, lambda: torch.nn.utils.clip_grad_norm_(params, 1.0).full_tensor()),
        "normal step": (1.0, clipper.clip_),
        "reported skip": (math.nan, clipper.clip_),
        "skip with blame": (math.nan, blaming.clip_),
    }
    seconds = {name: [] for name in calls}
    for _ in range(2 + rounds):
        for name, (value, call) in calls.items():
            model.zero_grad()
            model(torch.ones(1)).backward()
            for param in params:
                param.grad.to_local().fill_(value)
            bytes(4000)  # glibc tidies up after the backward now, and not in the call's time
            start = time.thread_time()
            call()
            seconds[name].append(time.thread_time() - start)
    if [len(each.explanation.rank_norms) for each in incidents] != [world] * (2 + rounds):
        raise RuntimeError("the skips did not do the work that they are timed on")
    return {name: times[2:] for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", type=int, default=[8, 4096], help="numbers of ranks")
    parser.add_argument("--layers", type=int, default=60, help="of 12 parameters each")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    print(f"torch {torch.__version__}, {12 * args.layers} parameters, medians")
    print(f"{'ranks':>6}  {'call':16}{'CPU ms':>8}{'over torch':>12}")
    for world in args.worlds:
        dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
        with tempfile.TemporaryDirectory() as folder, with_peers(world):
            seconds = time_calls(world, args.layers, args.rounds, Path(folder, "log"))
        dist.destroy_process_group()
        for name, times in seconds.items():
            pairs = zip(times, seconds["torch's clip"], strict=True)
            ratio = statistics.median(own / peer for own, peer in pairs)
            print(f"{world:6}  {name:16}{statistics.median(times) * 1e3:8.1f}{ratio:12.2f}")


if __name__ == "__main__":
    main()
