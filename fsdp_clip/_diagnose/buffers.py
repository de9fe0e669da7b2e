"""A bad batch can spoil a module's buffers in its forward, which a skip does not undo."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base import devices
from .._kernels.memory import is_freed, is_ordinary
from .._model.model import Model
from .._torch.dtensor import local_of

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def spoilt_buffers(model: Model) -> list[str]:
    """The names of those with a NaN. Masks and observers hold infinities, but statistics do not."""
    names: list[str] = []
    peaks: list[Tensor] = []
    for module, home in model.homes.items():
        for name, buffer in module.named_buffers(recurse=False):
            if _has_values(shard := local_of(buffer)):
                peak = shard.amax().to(devices.widest(shard.device))  # a NaN wins
                names.append(home.prefix + name)
                peaks.append(devices.move(peak, peaks[0].device) if peaks else peak)
    found = torch.stack(peaks).tolist() if peaks else []
    return [
        name
        for name, peak in zip(names, found, strict=True)
        if math.isnan(peak) or (peak == math.inf and name.endswith(("running_mean", "running_var")))
    ]


def _has_values(shard: Tensor) -> bool:
    is_plain = is_ordinary(shard) and shard.dtype in _DTYPES and not shard.is_meta
    return is_plain and shard.numel() > 0 and not is_freed(shard)
