"""The options of `GradClipper`, and the checks of their values."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from .._core.arguments import as_number, is_flag, non_negative, norm_limit, whole_number
from .._core.layout import Group, Scope
from .rules import Rule

MaxNorm = float | Tensor | Rule | Mapping[str, float | Tensor | None] | None
SkipAbove = float | Rule | None
Limit = float | Tensor | Rule | list[float | Tensor]  # a checked `MaxNorm`; a list is by group
ASSIGNABLE = "max_norm", "skip_above", "max_consecutive_skips", "skip_loss_above"  # between steps


@dataclass(kw_only=True)
class CommonOptions:
    """The options that a trainer's configuration offers too. `GradClipper` describes them.

    Most are `Any`, because OLMo-core converts a field to its type, and knows no rule or function.
    """

    __slots__ = ()  # torchtitan's configurations have slots, and so refuse a misspelt field
    norm_type: float = 2.0
    track: Any = None
    clip_by: Any = None
    skip_above: Any = None
    max_consecutive_skips: int | None = 100
    on_skip: Any = None
    incident_log: Any = None
    blame: bool = False
    track_weights: bool = False
    watch_ranks: bool = False
    skip_loss_above: Any = None
    watch_loss: bool = False
    stop_on_divergence: bool = False


@dataclass(kw_only=True)
class Options(CommonOptions):
    """All the options, with those that a trainer fills in itself."""

    max_norm: MaxNorm = None
    pp_mesh: Group | None = None
    process_group: Group | None = None

    @property
    def scope(self) -> Scope:
        return Scope.of(self.pp_mesh, self.process_group)

    @property
    def reports_skips(self) -> bool:
        return self.on_skip is not None or self.incident_log is not None


def checked_max_norm(value: Any, groups: Sequence[str] | None) -> Limit:
    """`value` as a `Limit`. `groups` is None until the ranks have agreed on them."""
    if type(value) is float:  # the usual case, which every step checks
        return norm_limit(value)
    if isinstance(value, Rule):
        if value._clip_by and groups is not None and not groups:
            raise ValueError(
                f"{type(value).__name__} needs groups, which this GradClipper was built without. "
                f'Build a new one with it, or with clip_by="{value._clip_by}".'
            )
        return value
    if not isinstance(value, Mapping):
        return norm_limit(_not_mistaken(value, "max_norm"))
    if groups is not None and (not groups or set(value) != set(groups)):
        lacking = [group for group in groups if group not in value]
        unknown = [key for key in value if key not in groups]
        raise ValueError(
            "The keys of max_norm must be the groups of clip_by, but it lacks "
            f"{lacking[:5]}, and {unknown[:5]} are no groups. Pass one number for each group."
        )
    return [norm_limit(_not_mistaken(value[group], "max_norm")) for group in groups or value]


def checked_skip_above(value: Any) -> float | Rule:
    if not isinstance(value, Rule):
        limit = _not_mistaken(value, "skip_above")
        return math.inf if limit is None else non_negative(limit, "skip_above")
    return _skipping_rule(value, "skip_above")


def checked_skip_loss_above(value: Any) -> float | Rule | None:
    if isinstance(value, Rule):
        return _skipping_rule(value, "skip_loss_above")
    if value is None:
        return None
    limit = as_number(_not_mistaken(value, "skip_loss_above"), "skip_loss_above")
    if not limit > -math.inf:
        raise ValueError(
            f"skip_loss_above is {limit}, which no loss is below. Pass None for no limit."
        )
    return limit


def _skipping_rule(rule: Rule, name: str) -> Rule:
    if rule._only_clips:
        raise ValueError(
            f"{type(rule).__name__} sets thresholds so close to the usual norm that it would skip "
            f"most normal steps. Pass it as max_norm, and use Sigmas() for {name}."
        )
    return rule


def checked_step_number(value: Any) -> int | None:
    if value is None:
        return None
    is_whole = isinstance(value, numbers.Integral) and not is_flag(value)  # NumPy's too
    return whole_number(int(value) if is_whole else value, "step_number", 0)


def checked_max_skips(value: Any) -> int | None:
    return None if value is None else whole_number(value, "max_consecutive_skips", 0)


def _not_mistaken(value: Any, name: str) -> Any:
    """`value`, unless it is a bool or a rule's class, which are likely mistakes."""
    if is_flag(value):
        raise TypeError(f"{name} is a threshold, not {value}. Pass None to turn it off.")
    if isinstance(value, type) and issubclass(value, Rule):
        raise TypeError(f"{name} must be an instance of a rule. Pass {value.__name__}().")
    return value


def prepared_log(path: Any) -> Path:
    """Make the folder of `incident_log`, and return the log's absolute path."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"incident_log must be a path, not {path!r}.")
    log = Path(path).expanduser().absolute()
    cure = "Pass the path of a file that every rank could create."
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"The folder of incident_log cannot be made: {error}. {cure}") from error
    if log.is_dir():
        raise ValueError(f"incident_log is the folder {str(log)!r}. {cure}")
    return log
