"""Agreeing through the store, where a rank that never comes costs a wait and not a hang.

An audit must not change whether a script runs. Its collectives would, if the script clips on
only some ranks, so it first asks whether all are there.
"""

from __future__ import annotations

import time
import zlib
from collections import Counter
from collections.abc import Iterable

from .._ranks.axis import Axis
from .._torch import groups

PATIENCE = 20.0  # seconds. The ranks have just finished a backward together.

_rounds: Counter[str] = Counter()


def all_present(axes: Iterable[Axis]) -> bool:
    """Whether every rank along `axes` has called this. Those that have get the same answer."""
    present = True
    for axis in (axis for axis in axes if not axis.foreign):
        name = f"{min(axis.ranks)}/{zlib.crc32(repr(sorted(axis.ranks)).encode())}"
        _rounds[name] += 1
        store, key = groups.store(), f"fsdp_clip/roll_call/{name}/{_rounds[name]}"
        deadline, answer = time.monotonic() + PATIENCE, f"{key}/answer"
        count = store.add(key, int(present))
        while present and count < axis.size and time.monotonic() < deadline:
            if store.check([answer]):
                break
            time.sleep(0.01)
            count = store.add(key, 0)
        # The first answer stands, so a rank that comes just too late learns that it has.
        present = store.compare_set(answer, "", "yes" if count == axis.size else "no") == b"yes"
    return present


def is_first(topic: str) -> bool:
    """True on one rank only, of all that ask about `topic`."""
    return not groups.is_started() or groups.store().add(f"fsdp_clip/first/{topic}", 1) == 1
