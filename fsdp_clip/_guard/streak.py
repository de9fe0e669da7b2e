"""End a run that only skips.

Note [When the host looks]
  A step adds at most one to the skips in a row. So a host that has seen s of them need not look
  again for `limit + 1 - s` steps. A healthy run thus has one host sync in `limit + 1` steps, and
  the error still comes in the very step that passes the limit. That matters, as some ranks may sync
  in every step and others not, and one that raised early would leave the others waiting.
"""

from __future__ import annotations

from typing import Any

from .._base import devices
from .._base.arguments import whole_number
from .._diagnose.explain import Explanation, printable
from .._diagnose.incidents import cause_of
from .._engine.reach import ddp_units
from .._model.model import Model
from .._torch import ddp, modes
from .record import Outcome
from .state import State


class Streak:
    """What the host knows of the skips in a row. See Note [When the host looks].

    Attributes:
        at_most: There have been no more than this, unless a CUDA graph has replayed steps.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.at_most = 0
        self._was_captured = False

    def set_limit(self, value: Any) -> None:
        self.limit = None if value is None else whole_number(value, "max_consecutive_skips", 0)

    def add_step(self, known: int | None) -> None:
        """`known` is their number, if this step has read it."""
        self.at_most = self.at_most + 1 if known is None else known

    def is_too_long(self, state: State, is_known: bool = False) -> bool:
        """The state is read only if it might be."""
        if devices.is_capturing(state.counts.device):
            self._was_captured = True
            return False
        if self.limit is None or not (self.at_most > self.limit or self._was_captured):
            return False
        if modes.fake_mode():  # a dry run has no values
            return False
        if not is_known:
            self.at_most = int(state.consecutive_skips())
        return self.at_most > self.limit

    def error(
        self, reason: str, outcome: Outcome, explanation: Explanation, model: Model
    ) -> RuntimeError:
        cause = cause_of(reason, outcome.result.total_norm.item(), float(outcome.skip_limit))
        lines = [
            f"{self.at_most} steps in a row were skipped, more than max_consecutive_skips="
            f"{self.limit}. The last was skipped ({reason}): {cause}. Resume from a checkpoint "
            "once that is mended. If such a run is meant to go on, raise the limit or pass None."
        ]
        if not outcome.finite and (hooks := _communication_hooks(model)):
            lines.append(
                f"DDP has the communication hook {', '.join(hooks)}. One that has a state, as "
                "PowerSGD does, keeps a NaN for good. Resume with a new state."
            )
        return RuntimeError("\n".join([*lines, str(explanation)]))


def _communication_hooks(model: Model) -> list[str]:
    names = {name for unit in ddp_units(model) for name in ddp.names_of_hooks(unit)}
    return sorted(map(printable, names))
