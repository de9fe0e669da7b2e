"""Time a whole step with a closure beside the same step without, under torchrun.

docs/performance.md has the method.
"""

import argparse
import logging
import math
import random
import statistics
import time

import torch
import torch.distributed as dist
from cases import still_optimizer
from models import Models, Workload
from run import finish, hardware, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fsdp_clip import GradClipper


def with_buffers(models):
    """Each layer has a BatchNorm, and a constant table of 4 MB."""
    layers = models.blocks()
    for layer in layers:
        layer.last = nn.BatchNorm1d(16, device=models.device)
        layer.register_buffer("table", torch.ones(10**6, device=models.device))
    return models.fsdp2(layers)


CASES = {
    "tiny": Models.fsdp2,
    "tiny-buffers": with_buffers,
    "tiny-fsdp1": Models.fsdp1,
    "tiny-ddp": lambda m: Workload(DistributedDataParallel(m.blocks()), 16, dist.get_rank()),
    "large": lambda models: models.large(tokens=models.tokens),
}


class Steps:
    """Each method takes one step. `inside` adds up the time of the forwards and backwards."""

    def __init__(self, workload):
        self.workload, self.optimizer = workload, still_optimizer(workload)
        self.clipper = GradClipper(workload.model, 1.0)
        self.inside = 0.0
        self.clock = time.perf_counter if workload.batch.is_cuda else time.thread_time

    def now(self):
        if self.workload.batch.is_cuda:
            torch.cuda.synchronize()
        return self.clock() * 1e3

    def passes(self, factor=1.0):
        begun, batch = self.now(), self.workload.batch
        (self.workload.model(batch).square().mean() * factor).backward()
        bytes(4000)  # glibc tidies up after the backward now, and not in the clipper's time
        self.inside += self.now() - begun

    def plain(self):
        self.optimizer.zero_grad()
        self.passes()
        return self.clipper.step(self.optimizer)

    def closure(self):
        return self.clipper.step(self.optimizer, closure=self.passes)

    def run_again(self):
        factors = [1.0, math.nan]
        return self.clipper.step(self.optimizer, closure=lambda: self.passes(factors.pop()))

    def time(self, step):
        """The milliseconds of the whole step, and of what lies outside its passes."""
        self.inside, begun = 0.0, self.now()
        result = step()
        whole = self.now() - begun
        if result.skipped or bool(result.incidents) != (step == self.run_again):
            raise RuntimeError(f"{step.__name__} did not do the work that it is timed on")
        return whole, whole - self.inside


def measure(steps, rounds):
    for _ in range(3):
        steps.plain()
        steps.closure()
    order, ratios, added, plain_times = random.Random(0), [], [], []
    for _ in range(rounds):
        times = {step: steps.time(step) for step in order.sample([steps.plain, steps.closure], 2)}
        (plain, plain_outside), (ours, our_outside) = times[steps.plain], times[steps.closure]
        plain_times.append(plain)
        ratios.append(ours / plain)
        added.append(our_outside - plain_outside)
    usual, extra = statistics.median(plain_times), statistics.median(added)
    again = statistics.median(steps.time(steps.run_again)[0] for _ in range(3))
    low, ratio, high = statistics.quantiles(ratios, n=4)
    spread = f"{ratio:8.3f} [{low:.2f}, {high:.2f}]"
    return f"{usual:10.1f}{spread}{extra:10.2f}{extra / usual:8.1%}{again / usual:11.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--backend", choices=["gloo", "nccl"], help="nccl if there are enough GPUs")
    parser.add_argument("--rounds", type=int, default=100, help="a fifth of that in the large case")
    parser.add_argument("--megabytes", type=float, default=130, help="a rank, in the large case")
    parser.add_argument("--tokens", type=int, default=1024, help="a rank, in the large case")
    parser.add_argument("--layers", type=int, default=32, help="in the tiny cases")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    device = start(args.backend)
    logging.getLogger("fsdp_clip").setLevel(logging.ERROR)  # about the faults that are planted
    models = Models(device, args.megabytes, args.tokens, args.layers)

    def say(text):
        if dist.get_rank() == 0:
            print(text, flush=True)

    say(f"torch {torch.__version__}, {dist.get_world_size()} ranks, {hardware(device)}")
    say(f"{'':14}{'plain ms':>10}{'closure / plain':>21}{'added ms':>10}{'':8}{'run again':>11}")
    for name in args.cases or CASES:
        rounds = max(2, args.rounds // 5 if name == "large" else args.rounds)
        say(f"{name:14}{measure(Steps(CASES[name](models)), rounds)}")
    finish()


if __name__ == "__main__":
    main()
