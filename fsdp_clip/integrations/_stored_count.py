"""Checkpoints of earlier releases name the class in this file, so it stays here."""

from __future__ import annotations

import functools
from typing import Any, SupportsIndex

import torch


class StoredCount(int):
    """A trainer's own count, which carries the clipper's state into a checkpoint.

    torch.distributed.checkpoint fails on a key that a checkpoint lacks, and torchtitan lets no
    optimizer see which keys it has. So under a key of our own, no earlier checkpoint would load.
    A run without the adapter reads this as the number that it is, and needs no fsdp_clip for that.
    """

    clipper: bytes

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Only `torch.save` uses so old a protocol. The copies for an asynchronous save do not."""
        if protocol == torch.serialization.DEFAULT_PROTOCOL:
            return _ClassInTheFile(int(self), self.clipper), (int(self),)
        return StoredCount, (int(self),), vars(self)


class _ClassInTheFile:
    """It is unpickled as a new subclass of int, which has the state as its attribute `clipper`."""

    def __init__(self, count: int, clipper: bytes) -> None:
        as_plain_int = functools.partial(tuple, [int, (count,)])  # if such a run saves it again
        self._attributes = {"clipper": clipper, "__reduce__": as_plain_int}

    def __call__(self, count: int) -> int:
        return type("StoredCount", (int,), self._attributes)(count)

    def __reduce__(self) -> tuple[Any, ...]:
        return type, ("StoredCount", (int,), self._attributes)
