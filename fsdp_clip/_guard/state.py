"""What a `GradClipper` remembers between steps, and the format in which it is stored.

Note [Stored state]
  Format 1 has nine 0-dim tensors: "format", "adaptive", the counts and the statistics of a plain
  `ZClip`. Other rules add keys that start with the name of their option, as "max_norm." does.
  torch.distributed.checkpoint loads only the keys that the loading clipper has, and fails on one
  that the checkpoint lacks. So the nine keys are always there, and a mismatch has to show in
  them: "adaptive" tells the kind of `max_norm` in its low 24 bits, and the groups above those.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.devices import CPU, move
from .._core.labels import as_once_merged
from .rules import ZCLIP_STATISTICS, AdaGC, AutoClip, Rule, RuleState, Sigmas, ZClip, first_state

FORMAT = 1
COUNTS = ("accepted_steps", "skipped_steps", "clipped_steps", "consecutive_skips")
_KINDS: tuple[Any, ...] = (type(None), ZClip, Sigmas, AutoClip, AdaGC)  # only ever append
_KIND_BITS = 24
_OPTIONS = "max_norm", "skip_above", "skip_loss_above"  # which may have a rule


class State:
    """The counts and the rules' states. They change in place, so that CUDA graphs follow them."""

    def __init__(self, groups: Sequence[str]) -> None:
        self._group_count = max(len(groups), 1)
        self._labels, self._groups = groups, _checksum(groups)
        self._rules: dict[str, Rule | None] = dict.fromkeys(_OPTIONS)
        self._states: dict[str, RuleState] = {option: {} for option in _OPTIONS}
        with torch.inference_mode(False):
            self.counts = torch.zeros(len(COUNTS), dtype=torch.int64, device=CPU)
            self._true = torch.ones((), dtype=torch.bool, device=CPU)

    @property
    def clip_rule(self) -> RuleState:
        return self._states["max_norm"]

    @property
    def skip_rule(self) -> RuleState:
        return self._states["skip_above"]

    @property
    def loss_rule(self) -> RuleState:
        return self._states["skip_loss_above"]

    def tensors(self) -> list[Tensor]:
        return [self.counts, *(each for state in self._states.values() for each in state.values())]

    def use(self, option: str, value: object) -> None:
        """Take `value` for `option`. A rule inherits the state of an earlier one of its kind."""
        rule = value if isinstance(value, Rule) else None
        if rule is self._rules[option]:
            return
        state, old = self._fresh(option, rule), self._states[option]
        shared = [key for key in state if key in old]
        fits = all(state[key].shape == old[key].shape for key in shared)
        if fits and _kind(rule) == _kind(self._rules[option]):
            state.update({key: old[key] for key in shared if state[key].dtype == old[key].dtype})
        self._rules[option], self._states[option] = rule, state

    def _fresh(self, option: str, rule: Rule | None) -> RuleState:
        with torch.inference_mode(False):
            count = self._group_count if option == "max_norm" else 1
            state = {} if rule is None else first_state(rule, count)
            return {key: move(value, self.counts.device) for key, value in state.items()}

    def move_to(self, device: torch.device) -> None:
        if self.counts.device != device:
            with torch.inference_mode(False):
                self.counts, self._true = move(self.counts, device), move(self._true, device)
                for state in self._states.values():
                    state.update({key: move(value, device) for key, value in state.items()})

    def advance(self, option: str, new: RuleState, where: bool | Tensor) -> None:
        """Take the rule's `new` state if `where` is true, without a host sync."""
        for key, old in self._states[option].items():
            if isinstance(where, Tensor):
                old.copy_(torch.where(where, new[key], old))
            elif where:
                old.copy_(new[key])

    def count(self, accepted: Tensor, skipped: Tensor, clipped: Tensor) -> Tensor:
        """Count one step on the device. Returns the counts, whose last is not yet reset."""
        adds = accepted, skipped, clipped, skipped
        keeps = self._true, self._true, self._true, skipped  # accepting ends the skips in a row
        flags = torch.stack([*adds, *keeps])
        counts = self.counts + flags[: len(adds)]
        torch.mul(counts, flags[len(adds) :], out=self.counts)
        return counts

    def count_on_host(self, accepted: bool, clipped: bool) -> Tensor:
        """The same in Python numbers, for a state on the CPU."""
        accepts, skips, clips, streak = self.counts.tolist()
        if accepted:
            counts = [accepts + 1, skips, clips + clipped, 0]
        else:
            counts = [accepts, skips + 1, clips + clipped, streak + 1]
        new = torch.tensor(counts, device=CPU)
        self.counts.copy_(new)
        return new

    def consecutive_skips(self) -> Tensor:
        return self.counts[COUNTS.index("consecutive_skips")]

    def _key(self, option: str, name: str) -> str:
        """The stored key of a rule's tensor. A plain `ZClip` has its statistics among the nine."""
        plain = (
            not self._groups and isinstance(self._rules[option], ZClip) and name in ZCLIP_STATISTICS
        )
        return name if plain else f"{option}.{name}"

    def save(self) -> dict[str, Tensor]:
        adaptive = _kind(self._rules["max_norm"]) + (self._groups << _KIND_BITS)
        head = torch.tensor([FORMAT, adaptive], dtype=torch.int64, device=CPU)
        keys, values = ("format", "adaptive", *COUNTS), (*head, *self.counts.cpu())
        stored = {key: value.clone() for key, value in zip(keys, values, strict=True)}
        stored |= {
            key: torch.zeros((), dtype=torch.float64, device=CPU) for key in ZCLIP_STATISTICS
        }
        for option, state in self._states.items():
            for name, value in state.items():
                key, copy = self._key(option, name), value.to(CPU, copy=True)
                stored[key] = copy.double().reshape(()) if key == name else copy
        return stored

    def load(self, stored: Mapping[str, Any]) -> None:
        """Load a stored state. Everything is checked before anything changes."""
        if (version := _entry(stored, "format")) != FORMAT:
            raise ValueError(
                f"This GradClipper state has format {version:g}, but this release reads format "
                f"{FORMAT}. Upgrade fsdp_clip."
            )
        groups, kind = divmod(int(_entry(stored, "adaptive", whole=True)), 1 << _KIND_BITS)
        self._check_kind(kind)
        if groups != self._groups:
            stored = self._with_groups_apart(stored, groups)
        counts = [int(_entry(stored, key, whole=True)) for key in COUNTS]
        for key in ZCLIP_STATISTICS:
            _entry(stored, key, whole=key == "norm_count")
        loaded = {option: self._loaded(option, stored) for option in self._states}
        self.counts.copy_(torch.tensor(counts, dtype=torch.int64, device=CPU))
        for option, state in loaded.items():
            for name, value in state.items():
                self._states[option][name].copy_(value)

    def _check_kind(self, kind: int) -> None:
        if kind != (own := _kind(self._rules["max_norm"])):
            names = ["a fixed threshold", *(each.__name__ for each in _KINDS[1:])]
            saved = names[kind] if kind < len(names) else "a rule of another class"
            here = names[own] if own < len(names) else type(self._rules["max_norm"]).__name__
            raise ValueError(
                f"This state was saved with {saved}, but the clipper has {here}. Load it into a "
                "clipper of the same kind, and then assign the new `max_norm`."
            )

    def _with_groups_apart(self, stored: Mapping[str, Any], checksum: int) -> Mapping[str, Any]:
        """Migrate a state in which an earlier release has merged the groups of several models."""
        merged, sources = as_once_merged(self._labels)
        if checksum != _checksum(merged):
            raise ValueError(
                "This state was saved with other groups than the clipper has. Use the same "
                "clip_by on the same model, or skip loading to start afresh."
            )
        by_group = {
            key: value[sources]
            for key, value in stored.items()
            if key.startswith("max_norm.") and getattr(value, "shape", ())[:1] == (len(merged),)
        }
        return {**stored, **by_group}

    def _loaded(self, option: str, stored: Mapping[str, Any]) -> RuleState:
        rule = self._rules[option]
        state = self._fresh(option, rule)
        keys = {name: self._key(option, name) for name in state}
        if option != "max_norm" and not all(key in stored for key in keys.values()):
            return state
        for name, key in keys.items():
            value = stored.get(key)
            if key == name:
                value = torch.tensor([_entry(stored, key)], dtype=torch.float64, device=CPU)
            elif value is None and isinstance(rule, ZClip) and name not in ZCLIP_STATISTICS:
                continue  # it was saved without `restart_after`
            if not isinstance(value, Tensor) or value.shape != state[name].shape:
                raise ValueError(
                    f"The state's {key!r} is missing, or is not of the shape "
                    f"{tuple(state[name].shape)} that this clipper's rule has. Give the rule the "
                    "settings with which the state was saved, or skip loading to start afresh."
                )
            # A user's own rule may have a use for such values.
            if isinstance(rule, _KINDS) and not value.isfinite().all():
                raise ValueError(
                    f"The state's {key!r} is not finite, so this rule would skip every step. Load "
                    "an earlier state, or skip loading to start afresh."
                )
            state[name] = value
        return state


def _kind(rule: Rule | None) -> int:
    """The number that stands for the rule's class in a stored state."""
    known = (index for index, kind in enumerate(_KINDS) if isinstance(rule, kind))
    return next(known, 256 + _digest(type(rule).__name__) % ((1 << _KIND_BITS) - 256))


def _checksum(groups: Sequence[str]) -> int:
    return 1 + _digest(repr(list(groups))) if groups else 0


def _digest(text: str) -> int:
    """28 bits, so that "adaptive" stays exact as a float."""
    return zlib.crc32(text.encode(errors="backslashreplace")) >> 4


def _entry(stored: Mapping[str, Any], key: str, whole: bool = False) -> float:
    """One number of a stored state, checked."""
    try:
        value = float(stored[key])
    except (KeyError, TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(
            f"Not a GradClipper state: {key!r} is missing, or is not one finite number of 0 or "
            "more. Pass what state_dict() returned, or skip loading to start afresh."
        )
    if whole and not (value.is_integer() and value <= 2**53):
        raise ValueError(
            f"Not a GradClipper state: {key!r} is {value:g}, and not a whole number of steps. "
            "Pass what state_dict() returned, or skip loading to start afresh."
        )
    return value
