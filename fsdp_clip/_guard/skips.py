"""Watch for too many skips: end a run that only skips, and warn if `skip_above` is too low.

Note [When to sync]
  A step adds at most one to the skips in a row. So after a host sync that has read s of them, the
  next is not due for `limit + 1 - s` steps. A healthy run thus has one in `limit + 1` steps, and
  the error still comes in the very step that passes the limit. That matters, as some ranks may sync
  in every step and others not, and one that raised early would leave the others waiting.
"""

from __future__ import annotations

from collections import deque
from itertools import groupby

from .._core import devices
from .._core.internals import fake_mode
from .._core.model import Model
from .._core.warn import warn_once
from .._core.wrappers.ddp import DDP
from .._reports import Diverged, Explanation, cause_of, printable
from .decide import Decision
from .state import State


class SkipStreak:
    """What the host knows of the skips in a row. See Note [When to sync].

    Attributes:
        at_most: There have been no more than this, unless a CUDA graph has replayed steps.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.at_most = 0
        self._was_captured = False
        self._numbers: deque[int] = deque()  # the caller's, of those skips and two steps before

    def start(self, skips: int) -> None:
        """Go on from a stored state, which ends with this many skips in a row."""
        self.at_most = skips
        self._numbers.clear()

    def add_step(self, known: int | None, number: int | None) -> None:
        """Count a step. `known` is the number of skips in a row, if the step has read it."""
        self.at_most = self.at_most + 1 if known is None else known
        if number is not None and self.limit is not None:
            self._numbers.append(number)
            while len(self._numbers) > self.at_most + 2:
                self._numbers.popleft()

    def last_good_step(self, now: int) -> int:
        """Two steps before the first skip, as the step between may have done the damage."""
        back = self.at_most + 1
        if len(self._numbers) > back and not self._was_captured:
            return self._numbers[-1 - back]
        return max(now - back, 0)

    def is_too_long(self, state: State, is_known: bool = False) -> bool:
        """Whether the limit has been passed. It syncs with the host only if that may be so."""
        if devices.is_capturing(state.counts.device):
            self._was_captured = True
            return False
        if self.limit is None or not (self.at_most > self.limit or self._was_captured):
            return False
        if fake_mode():  # a dry run has no values
            return False
        if not is_known:
            self.at_most = int(state.consecutive_skips())
        return self.at_most > self.limit

    def error(
        self, reason: str, last: Decision, last_good: int, explanation: Explanation, model: Model
    ) -> Diverged:
        """The error that ends the run. `reason` is why the `last` step was skipped."""
        cause = cause_of(reason, last.norms.total.item(), float(last.skip_limit), *last.loss())
        lines = [
            f"{self.at_most} steps in a row were skipped, more than max_consecutive_skips="
            f"{self.limit}. The last was skipped ({reason}): {cause}. Resume from a checkpoint "
            f"of step {last_good} or earlier once that is fixed. If such a run is meant to go on, "
            "raise the limit or pass None."
        ]
        wrappers = [wrapper for wrapper in model.wrappers if isinstance(wrapper, DDP)]
        hooks = {printable(name) for wrapper in wrappers for name in wrapper.names_of_hooks()}
        if hooks and not last.finite:
            lines.append(
                f"DDP has the communication hook {', '.join(sorted(hooks))}. One that has a state, "
                "as PowerSGD does, keeps a NaN for good. Resume with a new state."
            )
        return Diverged("\n".join([*lines, str(explanation)]), last_good)


_RECENT, _FEWEST = 100, 30  # steps to remember, and to assume before there have been that many


class SpikeRate:
    """Warns if many recent steps were skipped as spikes. It is no part of the stored state."""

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
                "Over a tenth of the recent steps were skipped as spikes, so skip_above or "
                "skip_loss_above is probably skipping normal steps. Raise it, or give Sigmas a "
                "higher floor.",
                never_raise=True,
            )
