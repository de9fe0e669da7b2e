"""A bad batch can spoil a module's buffers in its forward. A skip mends only running statistics."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base import devices
from .._kernels.memory import has_floats
from .._model.model import Model
from .._torch.dtensor import local_of

STATISTICS = ("running_mean", "running_var")


def spoilt_buffers(model: Model) -> list[str]:
    """The names of those with a NaN. Masks and observers hold infinities, but statistics do not."""
    names: list[str] = []
    peaks: list[Tensor] = []
    for module, home in model.homes.items():
        for name, buffer in module.named_buffers(recurse=False):
            if has_floats(shard := local_of(buffer)):
                peak = shard.amax().to(devices.widest(shard.device))  # a NaN wins
                names.append(home.prefix + name)
                peaks.append(devices.move(peak, peaks[0].device) if peaks else peak)
    found = torch.stack(peaks).tolist() if peaks else []
    return [
        name
        for name, peak in zip(names, found, strict=True)
        if math.isnan(peak) or (peak == math.inf and name.endswith(STATISTICS))
    ]
