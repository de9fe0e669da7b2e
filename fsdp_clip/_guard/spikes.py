"""Notice when `skip_above` skips sound steps."""

from __future__ import annotations

from collections import deque
from itertools import groupby

from .._base.warn import warn_once

_RECENT, _FEWEST = 100, 30  # steps to remember, and to assume before there have been that many


class SpikeRate:
    """It lives on the host, and is no part of the stored state."""

    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=_RECENT)

    def add(self, is_spike: bool) -> None:
        self._recent.append(is_spike)
        if not is_spike:
            return
        # One run of them in a row is a lasting rise, which a rule catches up with.
        runs = [sum(run) for _, run in groupby(self._recent)]
        if sum(runs) - max(runs) > max(len(self._recent), _FEWEST) / 10:
            warn_once(
                "Over a tenth of the recent steps were skipped as spikes, so skip_above is "
                "probably skipping sound steps. Raise it, or give Sigmas a higher floor.",
                never_raise=True,
            )
