"""Faults for whole trainers, and what the `fsdp_clip` logger says of them."""

import logging
import math

import torch.distributed as dist

from fsdp_clip import Sigmas

SPIKE = 1e4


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


def ranks_where(condition):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, condition)
    return [rank for rank, holds in enumerate(found) if holds]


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
    {"blames": True},
]
