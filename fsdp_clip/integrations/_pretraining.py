"""What the adapters for torchtitan and OLMo-core share. They add no host sync unless asked to.

Pickled callbacks name `UnsyncedClipper` in this file.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch.distributed as dist

from fsdp_clip import ClipResult

from .._guard.options import CommonOptions, MaxNorm
from ._adapter import HostedClipper

REPORTING_OPTIONS = ("blame", "on_skip", "incident_log")
WATCHING_OPTIONS = ("watch_ranks", "watch_loss", "stop_on_divergence")
_logger = logging.getLogger("fsdp_clip")


def options_in(config: CommonOptions) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(CommonOptions)}


def whole_job(stages: Any) -> Any:
    """The group of all ranks. In a dry run that is fake, and only the stages' group may be real."""
    if not dist.is_initialized() or (stages and dist.get_backend() == "fake"):
        return None
    return dist.group.WORLD


class UnsyncedClipper(HostedClipper):
    """It reports a skip at once only if an option asks for that. Else the next log tells of it."""

    def __init__(self, max_norm: MaxNorm, options: Mapping[str, Any]) -> None:
        # A configuration may be built on another machine, so the log's folder waits for `bind`.
        log = options.get("incident_log")
        is_path = isinstance(log, (str, os.PathLike))
        super().__init__(max_norm, {**options, "incident_log": None if is_path else log})
        self.options["incident_log"] = log
        if not float(options["norm_type"]) > 0:
            raise ValueError("norm_type must be above 0, or shards cannot add up their norms.")
        for name in ("blame", "track_weights", *WATCHING_OPTIONS):
            if isinstance(options[name], str):  # where "false" would count as true
                raise TypeError(f"{name} must be True or False, not {options[name]!r}.")
        self._told_step = 0  # the last skipped step that a log has told of

    @property
    def reports_incidents(self) -> bool:
        return any(self.options.get(name) for name in REPORTING_OPTIONS)

    def bind_to_world(self, model_parts: Any, stages: Any) -> None:
        """`bind`, for a trainer in which every rank holds a part of the one model."""
        is_leader = not dist.is_initialized() or dist.get_rank() == 0
        self.bind(model_parts, is_leader, pp_mesh=stages, process_group=whole_job(stages))

    def end(self, result: ClipResult) -> None:
        super().end(result)
        if not self.reports_incidents and self._step:
            self._last_skip_step = (result.skipped * self._step).clamp(min=self._last_skip_step)

    def metrics(self, is_logged: bool = True) -> dict[str, float]:
        """The last step's numbers. Every rank must call this, as it may end the run."""
        self.clipper._guard.check_replayed_steps(self._step or 0)
        metrics = super().metrics(is_logged)
        step = int(metrics["clip/last_skip_step"])
        if step > self._told_step and self.is_leader and not self.reports_incidents:
            _logger.warning(
                "Steps skipped so far: %d. The last was step %d. With blame=True, each gets a "
                "report of its layer and its rank.",
                metrics["clip/skips"],
                step,
            )
        self._told_step = step
        return metrics

    def whole_state(self) -> dict[str, Any]:
        return {"clipper": self.state_dict(), "log": self.log_state()}

    def load_whole_state(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state["clipper"])
        self.load_log_state(state["log"])
        self._told_step = state["log"]["last_skip_step"]

    def warn_of_fresh_start(self) -> None:
        if self.is_leader:
            _logger.warning("The checkpoint has no state of the clipper, so that starts afresh.")
