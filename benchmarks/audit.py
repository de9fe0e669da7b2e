"""Time torch's clip under the audit, beside the clip alone, on 288 tiny tensors in one process.

That is the worst case for the audit: a sharded clip takes longer, and the audit's share does not.
"""

import contextlib
import io
import statistics
import time

import torch
from torch import nn

import fsdp_clip

ROUNDS, CALLS, JUDGED = 15, 40, 3


def one_call(params):
    nn.utils.clip_grad_norm_(params, 1.0)


def two_calls(params):
    norm = nn.utils.get_total_norm([param.grad for param in params])
    nn.utils.clip_grads_with_norm_(params, 1.0, norm)


def time_calls(clip, model):
    params, seconds = list(model.parameters()), []
    for _ in range(CALLS):
        model.zero_grad()
        model(torch.ones(8)).sum().backward()
        bytes(4000)  # glibc tidies up after the backward now, and not in the call's time
        start = time.thread_time()
        clip(params)
        seconds.append(time.thread_time() - start)
    return seconds


def main():
    torch.set_num_threads(1)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(144)))
    print(f"torch {torch.__version__}, medians of CPU time")
    print(f"{'':12}{'alone, ms':>10}{'judged, ms':>12}{'later, over alone':>19}")
    for clip in (one_call, two_calls):
        rounds = []
        for _ in range(ROUNDS):
            alone = statistics.median(time_calls(clip, model))
            with contextlib.redirect_stderr(io.StringIO()) as output, fsdp_clip.patch(audit=True):
                seconds = time_calls(clip, model)
            if output.getvalue().count("audit: ok") != JUDGED:
                raise RuntimeError("the audit did not do the work that it is timed on")
            judged, later = map(statistics.median, (seconds[:JUDGED], seconds[JUDGED + 1 :]))
            rounds.append((alone * 1e3, judged * 1e3, later / alone))
        row = map(statistics.median, zip(*rounds, strict=True))
        print("{:12}{:10.2f}{:12.0f}{:19.3f}".format(clip.__name__.replace("_", " "), *row))


if __name__ == "__main__":
    main()
