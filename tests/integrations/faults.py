"""Faults for whole trainers, and what the `fsdp_clip` logger says of them."""

import json
import logging
import math

import pytest
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fsdp_clip import Diverged, Sigmas

from ..support.oracle import near

SPIKE = 1e4
FAULTS = {2: "forward", 4: "spike", 5: "backward"}


def plant(layer, fault_now):
    """`fault_now()` is None, "forward" or "backward" for a NaN there, or "spike"."""

    def spoil(module, args, output):
        fault = fault_now()
        if fault == "forward":
            return output * math.nan
        if fault in ("backward", "spike") and output.requires_grad:
            output.register_hook(lambda grad: grad * (SPIKE if fault == "spike" else math.nan))
        return output

    layer.register_forward_hook(spoil)


DAMAGE, NOTICED = 45, 60  # steps


def until_it_diverges(train, step_now, log, rate=30.0):
    """Train with far too high a learning rate from `DAMAGE` on. Returns the incident's line."""

    def raise_the_rate(optimizer, *_):
        for group in optimizer.param_groups if step_now() >= DAMAGE else ():
            group["lr"] = rate

    with register_optimizer_step_pre_hook(raise_the_rate), pytest.raises(Diverged) as caught:
        train()
    assert (step_now(), caught.value.last_good_step) == (NOTICED, DAMAGE - 1)
    dist.barrier()
    line = json.loads(log.read_text().splitlines()[-1])
    assert (line["step"], line["reason"], line["suspect_ranks"]) == (NOTICED, "diverged", [])
    return line


def assert_has_losses(line, by_step):
    """Those before the damage are the trainer's own."""
    ours = dict(zip(range(NOTICED - 32, DAMAGE), line["recent_losses"], strict=False))
    assert ours == near({step: by_step[step] for step in ours}, 1e-3) and len(ours) == 17


def _culprits(is_culprit):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, is_culprit)
    return [rank for rank, is_one in enumerate(by_rank) if is_one]


def assert_watched(is_culprit, warnings, log, step):
    """The last incident is the watch's only one, and names the culprits. Returns all in the log."""
    culprits = _culprits(is_culprit)
    *skips, alarm = lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert all(each["skipped"] for each in skips)
    assert (alarm["step"], alarm["reason"], alarm["suspect_ranks"]) == (step, "rank", culprits)
    assert sum(f"Step {step} showed a fault" in each for each in warnings) == (dist.get_rank() == 0)
    return lines


def assert_reported(is_culprit, incidents, warnings, log):
    """Each of `FAULTS` has reached `on_skip`, the logger and the log, with the culprits' ranks."""
    culprits = _culprits(is_culprit)
    reasons = {each.step: each.reason for each in incidents}
    assert reasons == {2: "nonfinite", 4: "spike", 5: "nonfinite"}
    assert [each.explanation.suspect_ranks for each in incidents] == [culprits] * len(FAULTS)
    assert warnings == ([str(each) for each in incidents] if dist.get_rank() == 0 else [])
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == list(FAULTS)


def listen(logger="fsdp_clip"):
    """A list that gets this process's warnings from now on."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger(logger).addHandler(handler)
    return messages


BAD_OPTIONS = [
    {"max_norm": -1.0},
    {"max_norm": Sigmas},
    {"max_norm": {"layers.0": 1.0}},
    {"norm_type": "two"},
    {"norm_type": 0},
    {"track": "layer"},
    {"clip_by": "layer"},
    {"skip_above": "high"},
    {"max_consecutive_skips": -1},
    {"on_skip": "print"},
    {"incident_log": 3},
    {"blame": "false"},
    {"watch_ranks": "false"},
    {"skip_loss_above": "high"},
    {"watch_loss": "false"},
    {"stop_on_divergence": "false"},
    {"blames": True},
]
