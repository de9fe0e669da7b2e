"""Time fsdp_clip beside its peers, under torchrun. docs/performance.md has the method."""

import argparse
import gc
import itertools
import json
import logging
import math
import os
import platform
import random
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from cases import LAYOUTS, SPEED, Contender, Models
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode


def shards(parameters):
    grads = [param.grad for param in parameters if param.grad is not None]
    return [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]


def exact_norm(contender, stages, device):
    """In float64. A plain gradient here is a shard of FSDP1, whose padding is zero."""
    parameters, order = contender.parameters, contender.order
    stage_size = dist.get_world_size() / stages
    total = torch.zeros((), dtype=torch.float64, device=device)
    with_grads = [param for param in parameters if param.grad is not None]
    for param, shard in zip(with_grads, shards(parameters), strict=True):
        copies = stage_size / param.device_mesh.size() if isinstance(param, DTensor) else 1
        for block in shard.flatten().split(2**22) if shard.numel() else ():
            if order == math.inf:
                total = total.maximum(block.abs().max())
            else:
                total += block.double().abs().pow(order).sum() / copies
    dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM)
    return total.item() ** (1 if order == math.inf else 1 / order)


def floor_for(case, device):
    """One plain read of the bytes, one bare all-reduce, and one multiply if the step clips."""
    size = sum(shard.nbytes for shard in shards(case.contenders[0].parameters))
    data = torch.empty(size // 4, device=device)
    data.grad = torch.randn_like(data)
    scalar, half = torch.zeros((), device=device), torch.full((), 0.5, device=device)

    def clip(limit):
        data.grad.sum()
        dist.all_reduce(scalar)
        if case.clips:
            data.grad.mul_(half)

    return Contender("floor", clip, [data])


def peak_bytes(call, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


class Trial:
    """One contender, with gradients that are put back after each call."""

    def __init__(self, contender, case, device):
        self.contender, self.clips, self.device = contender, case.clips, device
        self.norm = exact_norm(contender, case.stages, device)
        self.limit = self.norm / 2 if case.clips else self.norm * 2
        self.shards = shards(contender.parameters)
        self.original = [shard.clone() for shard in self.shards]
        self.seconds, self.error = [], 0.0

    def call(self):
        return self.contender.clip(self.limit)

    def restore(self):
        torch._foreach_copy_(self.shards, self.original)

    def wait(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def time(self):
        self.restore()
        dist.barrier()
        self.wait()
        start = time.perf_counter()
        norm = self.call()
        self.wait()
        self.seconds.append(time.perf_counter() - start)
        if norm is not None:
            if (norm.item() > self.limit) != self.clips:
                raise RuntimeError(f"{self.contender.name} did not do the work that it is timed on")
            self.error = max(self.error, abs(norm.item() / self.norm - 1))


@torch.no_grad()
def run_case(case, device, seconds, progress):
    trials = [Trial(each, case, device) for each in (*case.contenders, floor_for(case, device))]
    for trial in trials * 2:
        trial.time()
    round_time = torch.tensor(sum(trial.seconds[-1] for trial in trials), device=device)
    dist.all_reduce(round_time, dist.ReduceOp.MAX)
    rounds = max(5, min(400, int(seconds / round_time.item())))
    order = random.Random(0)
    for index in range(rounds):
        progress(f"round {index + 1} of {rounds}")
        for trial in order.sample(trials, len(trials)):
            trial.time()
    times = torch.tensor([trial.seconds[2:] for trial in trials], device=device)
    dist.all_reduce(times, dist.ReduceOp.MAX)  # a step waits for its slowest rank

    rows = []
    for trial, own in zip(trials, times, strict=True):
        trial.restore()
        with CommDebugMode() as communication:
            trial.call()
        trial.restore()
        low, ratio, high = statistics.quantiles((own / times[0]).tolist(), n=4)
        rows.append(
            {
                "contender": trial.contender.name,
                "milliseconds": own.median().item() * 1e3,
                "ratio": ratio,
                "quartiles": [low, high],
                "collectives": communication.get_total_counts(),
                "extra_mib": peak_bytes(trial.call, device) / 2**20,
                "error": trial.error,
                "rounds": rounds,
            }
        )
    return rows


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())}, {os.cpu_count()} cores"


def main():
    every = SPEED | LAYOUTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(every)}")
    parser.add_argument("--backend", choices=["gloo", "nccl"], help="nccl if there are enough GPUs")
    parser.add_argument("--megabytes", type=float, default=130, help="a rank, in the large cases")
    parser.add_argument("--seconds", type=float, default=6, help="of timed calls in each case")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(every):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    world = int(os.environ["WORLD_SIZE"])
    if world % 4 and set(args.cases) & set(LAYOUTS):
        parser.error(f"{', '.join(LAYOUTS)} need a multiple of four ranks")

    enough_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    backend, device = args.backend or ("nccl" if enough_gpus else "gloo"), torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)  # about the peers
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that counts memory is chatty
    dist.init_process_group(backend)
    leader = dist.get_rank() == 0

    def say(text):
        if leader:
            print(text, flush=True)

    setup = f"torch {torch.__version__}, {world} {backend} ranks, {hardware(device)}"
    say(f"{setup}\nratio: this row's time over the first row's, median [quartiles]\n")
    say(f"{'':24}{'ms':>9}{'ratio':>8}{'':17}{'collectives':>11}{'extra MiB':>11}{'error':>9}")
    results = {}
    for name in args.cases or (SPEED if world % 4 else every):
        say(name)

        def progress(text):
            if leader and sys.stderr.isatty():
                print(f"  {text}", end="\r", file=sys.stderr, flush=True)

        case = every[name](Models(device, args.megabytes))
        results[name] = run_case(case, device, args.seconds, progress)
        for row in results[name]:
            spread = "[{:.2f}, {:.2f}]".format(*row["quartiles"])
            say(
                f"  {row['contender']:22}{row['milliseconds']:9.3f}{row['ratio']:8.2f} {spread:16}"
                f"{row['collectives']:11}{row['extra_mib']:11.2f}{row['error']:9.0e}"
            )
        del case
        gc.collect()
    if leader and args.json:
        args.json.write_text(json.dumps({"setup": setup, "cases": results}, indent=1) + "\n")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
