"""Checkpoints name the class in this file, so it stays here, and imports no framework."""

from __future__ import annotations


class StoredCount(int):
    """A trainer's own count, which carries the clipper's state into a checkpoint.

    torch.distributed.checkpoint fails on a key that a checkpoint lacks, and torchtitan lets no
    optimizer see which keys it has. So under a key of our own, no earlier checkpoint would load.
    A run without the adapter reads this as the number that it is.
    """

    clipper: bytes
