"""The kinds of threshold that `max_norm` and `skip_above` take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base import devices
from .._base.arguments import is_flag, non_negative, norm_limit
from .._rules.rule import Rule, RuleState

MaxNorm = float | Tensor | Rule | Mapping[str, float | Tensor | None] | None
SkipAbove = float | Rule | None
Limit = float | Tensor | Rule | list[float | Tensor]  # a list has an entry for each group


def checked_max_norm(value: Any, groups: Sequence[str] | None) -> Limit:
    """`groups` is None before they are agreed. A tensor is read anew, as it may have changed."""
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
    if value._only_clips:
        raise ValueError(
            f"{type(value).__name__} sets thresholds so close to the usual norm that it would skip "
            "most sound steps. Pass it as max_norm, and use Sigmas() for skip_above."
        )
    return value


def _not_mistaken(value: Any, name: str) -> Any:
    if is_flag(value):
        raise TypeError(f"{name} is a threshold, not {value}. Pass None to turn it off.")
    if isinstance(value, type) and issubclass(value, Rule):
        raise TypeError(f"{name} must be an instance of a rule. Pass {value.__name__}().")
    return value


def as_vector(limit: float | Tensor | list[float | Tensor], like: Tensor) -> Tensor:
    """Fixed thresholds as a vector with the device and dtype of `like`. Do not write to it."""
    device, dtype = like.device, like.dtype
    limits = limit if isinstance(limit, list) else [limit]
    if any(isinstance(each, Tensor) for each in limits):
        return torch.cat(
            [
                devices.move(each, device).to(dtype)[None]
                if isinstance(each, Tensor)
                else as_vector(each, like)
                for each in limits
            ]
        )

    def make() -> Tensor:
        if len(limits) == 1:
            return torch.full((1,), float(limits[0]), dtype=dtype, device=device)
        return devices.upload(limits, device, dtype)

    return devices.kept((as_vector, *limits), device, make)


def first_state(rule: Rule, count: int) -> RuleState:
    state = rule.init(count)
    if not (
        isinstance(state, Mapping)
        and all(isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items())
    ):
        raise TypeError(f"{type(rule).__name__}.init must return a dict from names to tensors.")
    return {key: value.detach().clone() for key, value in state.items()}


def run(rule: Rule, norms: Tensor, state: RuleState) -> tuple[Tensor, RuleState]:
    """A rule's thresholds and new state, checked. Neither `norms` nor `state` changes."""
    if str(type(rule).update.__module__).startswith("fsdp_clip."):
        return rule.update(norms, state)
    result: Any = rule.update(norms.clone(), {key: value.clone() for key, value in state.items()})
    name = f"{type(rule).__name__}.update"
    if not (
        isinstance(result, (tuple, list))
        and len(result) == 2
        and isinstance(result[0], Tensor)
        and isinstance(result[1], Mapping)
    ):
        raise TypeError(f"{name} must return a pair: a tensor of thresholds, and the new state.")
    thresholds, new = result
    if thresholds.shape != norms.shape:
        raise ValueError(
            f"{name} must return one threshold for each norm, in the shape {tuple(norms.shape)}, "
            f"but its shape is {tuple(thresholds.shape)}."
        )
    if _forms(new) != _forms(state):
        raise ValueError(
            f"{name} must return a state with the keys, shapes and dtypes of init's, "
            f"{_forms(state)}, but it returned {_forms(new)}."
        )
    moved = {key: devices.move(value, norms.device) for key, value in new.items()}
    return devices.move(thresholds, norms.device).to(norms.dtype), moved


def _forms(state: Mapping[str, Any]) -> dict[str, object]:
    return {
        key: (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else type(value)
        for key, value in state.items()
    }
