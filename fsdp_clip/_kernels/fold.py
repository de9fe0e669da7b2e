"""Add many values into a few, in an order that never varies.

On a GPU, `index_add_` adds in whatever order its threads run. Replicas that reduce apart would
then scale by different bits, and drift.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base import devices


def fold(values: Tensor, targets: Sequence[int], maximum: bool, out: Tensor) -> None:
    """Overwrite `out[t]` with the sum, or the maximum, of the non-negative values with target t."""
    device, targets = values.device, tuple(targets)
    if devices.is_host(device):
        index = devices.kept(targets, device, lambda: torch.tensor(targets, device=device))
        out.zero_()
        if maximum:
            out.scatter_reduce_(0, index, values, "amax")
        else:
            out.index_add_(0, index, values)
        return

    def upload() -> list[Tensor]:
        return [devices.upload(table, device) for table in _tables(targets, len(out))]

    first, second = devices.kept((targets, len(out)), device, upload)
    reduce = torch.amax if maximum else torch.sum
    padded = torch.nn.functional.pad(values, (0, 1))
    reduce(reduce(padded.take(first), 1).take(second), 1, out=out)


def _tables(targets: Sequence[int], count: int) -> list[list[list[int]]]:
    """Indices that gather the values into short rows, and then each target's rows into one.

    Two rounds keep the tables small when one target has far more values than the others. Rows
    are filled up with the index of a zero.
    """
    members: list[list[int]] = [[] for _ in range(count)]
    for index, target in enumerate(targets):
        members[target].append(index)
    width = math.isqrt(max(map(len, members))) + 1
    first: list[list[int]] = [[]]
    second = []
    for own in members:
        rows = [own[start : start + width] for start in range(0, len(own), width)]
        second.append(list(range(len(first), len(first) + len(rows))))
        first += rows
    return [
        [row + [zero] * (width - len(row)) for row in table]
        for table, zero in ((first, len(targets)), (second, 0))
    ]
