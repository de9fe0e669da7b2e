"""Time `watch_ranks` on one rank of a large job, in one process. The network costs nothing here.

docs/performance.md has the method.
"""

import argparse
import itertools
import logging
import statistics
import time
from collections import defaultdict
from unittest import mock

import torch
import torch.distributed as dist
from run import peak_bytes
from scale import Wide
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fsdp_clip import GradClipper

OPTIONS = {"skip": {}, "blame": {"blame": True}, "watch": {"watch_ranks": True}}


def with_peers(world):
    """The fake backend has none. These fill in noisy norms, and all name rank 0 as their peer."""
    all_reduce, entries = dist.all_reduce, torch.ones(201, world, 3, dtype=torch.float64)
    entries[:, :, 0].log_normal_(0, 1)
    answers = itertools.cycle(entries.flatten(1))

    def answer(tensor, *args, **kwargs):
        if len(tensor) == 1 + 3 * world and tensor.is_floating_point():
            tensor[1:] = next(answers)
        return all_reduce(tensor, *args, **kwargs)

    return mock.patch.object(dist, "all_reduce", answer)


def timed(call):
    bytes(4000)  # glibc tidies up after the backward now, and not in the call's time
    start = time.thread_time()
    result = call()
    return result, (time.thread_time() - start) * 1e3


def time_steps(world, layers, steps):
    """For each kind of step, the milliseconds of each round by contender."""
    mesh = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("replicate", "shard"))
    models = {name: fully_shard(Wide(layers, world // 2), mesh=mesh) for name in OPTIONS}
    clippers = {name: GradClipper(models[name], 1.0, **OPTIONS[name]) for name in OPTIONS}
    rounds = defaultdict(list)
    for step in range(1, steps + 1):
        times = {}
        for name, model in models.items():
            model.zero_grad()
            model(torch.ones(1)).backward()
            for param in model.parameters():
                param.grad.to_local().fill_(1)
            result, times[name] = timed(clippers[name].clip_)
        if result.incidents or result.rank_norms.count_nonzero() < world:
            raise RuntimeError("the watch did not do the work that it is timed on")
        rounds["most" if step % 20 else "every 20th" if step % 100 else "every 100th"].append(times)
    return rounds


def time_comparison(megabytes, rounds=3):
    """Of large replicated weights: its time, that of a plain read, and its peak memory."""
    model = nn.ParameterList(torch.randn(int(megabytes * 1e6 / 32)) for _ in range(8))
    model.append(torch.ones(1))
    model[-1].grad = torch.ones(1)
    clipper = GradClipper(model, 1.0, watch_ranks=True, process_group=dist.group.WORLD)
    ours, reads = [], []

    def to_the_brink():
        for _ in range(99):
            clipper.clip_()

    for _ in range(rounds):
        to_the_brink()
        ours.append(timed(clipper.clip_)[1])
        reads.append(timed(lambda: [param.detach().sum() for param in model])[1])
    to_the_brink()
    peak = peak_bytes(clipper.clip_, torch.device("cpu"))
    return statistics.median(ours), statistics.median(reads), peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", type=int, default=[8, 4096], help="numbers of ranks")
    parser.add_argument("--layers", type=int, default=24, help="of 12 parameters each")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--megabytes", type=float, default=130, help="of weights to compare")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    print(f"torch {torch.__version__}, {12 * args.layers} parameters, medians of CPU ms")
    columns = "".join(f"{name:>8}" for name in OPTIONS)
    print(f"{'ranks':>6}  {'steps':12}{columns}{'watch - blame':>15}{'watch / blame':>15}")
    for world in args.worlds:
        dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
        with with_peers(world):
            kinds = time_steps(world, args.layers, args.steps)
        dist.destroy_process_group()
        for kind, rounds in kinds.items():
            times = "".join(
                f"{statistics.median(r[name] for r in rounds):8.2f}" for name in OPTIONS
            )
            added = statistics.median(each["watch"] - each["blame"] for each in rounds)
            ratio = statistics.median(each["watch"] / each["blame"] for each in rounds)
            print(f"{world:6}  {kind:12}{times}{added:15.2f}{ratio:15.2f}")

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    ours, read, mebibytes = time_comparison(args.megabytes)
    dist.destroy_process_group()
    print(
        f"Comparing {args.megabytes:g} MB of weights: {ours:.0f} ms, or {ours / read:.1f} times a "
        f"plain read, in {mebibytes:.0f} MiB"
    )


if __name__ == "__main__":
    main()
