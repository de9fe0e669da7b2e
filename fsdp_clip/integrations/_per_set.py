"""For a loop with several optimizers: an actor and a critic must share no rule and no count."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fsdp_clip import GradClipper

from ._adapter import ASSIGNABLE, STATE_FILE, HostedClipper, MaxNorm, save_atomically

Key = tuple[int, ...]  # the numbers of the optimizers that one call is for
_FILE = f"more_{STATE_FILE}"


class ClipperPerSet(HostedClipper):
    """`clipper` is that of the first set of optimizers. What is assigned to it reaches all."""

    def __init__(self, max_norm: MaxNorm, options: Mapping[str, Any]) -> None:
        super().__init__(max_norm, options)
        self._first: Key | None = None
        self._others: dict[Key, GradClipper] = {}
        self._latest: Key | None = None

    def bind(self, model: Any, is_leader: bool, afresh: bool = False, **changes: Any) -> None:
        super().bind(model, is_leader, afresh, **changes)
        self._model, self._changes = model, changes
        self._rebuild_others(self._other_states())

    def choose(self, key: Key) -> None:
        """Say which set the next step is for. Every rank must call this."""
        if self._first is None:
            self._first = key
        if key != self._first and key not in self._others:
            self._others[key] = self.build(self._model, self._changes)
        self._latest = key

    def _clipper_of_step(self) -> GradClipper:
        if self._latest not in self._others:
            return self.clipper
        clipper = self._others[self._latest]
        for name in ASSIGNABLE:
            setattr(clipper, name, getattr(self.clipper, name))
        return clipper

    def metrics(self, is_logged: bool = True) -> dict[str, float]:
        """Those of the last call, but with the skips of all sets."""
        metrics = super().metrics(is_logged)
        if self._others:
            states = self.state_dict(), *self._other_states().values()
            metrics["clip/skips"] = float(sum(state["skipped_steps"] for state in states))
        return metrics

    def save(self, folder: str) -> None:
        save_atomically({"first": self._first, "others": self._other_states()}, Path(folder, _FILE))
        super().save(folder)

    def load(self, folder: str) -> None:
        """Every rank must call this. Without our file, all sets but the first start afresh."""
        super().load(folder)
        stored: dict[str, Any] = {"first": None, "others": {}}
        if (path := Path(folder, _FILE)).exists():
            stored = torch.load(path, weights_only=True)
        self._first = stored["first"]
        self._rebuild_others(stored["others"])

    def _other_states(self) -> dict[Key, dict[str, Any]]:
        return {key: clipper.state_dict() for key, clipper in self._others.items()}

    def _rebuild_others(self, states: Mapping[Key, Mapping[str, Any]]) -> None:
        self._others = {key: self.build(self._model, self._changes) for key in states}
        for key, state in states.items():
            self._others[key].load_state_dict(state)
