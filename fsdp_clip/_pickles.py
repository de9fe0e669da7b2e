"""Pickles of our objects name only `fsdp_clip` itself, so that the files inside it can move."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

import torch

from ._diagnose.explain import Explanation
from ._diagnose.incidents import Incident
from ._diagnose.validate import ValidationReport
from ._guard.clipper import GradClipper
from ._guard.result import ClipResult
from ._rules.adagc import AdaGC
from ._rules.autoclip import AutoClip
from ._rules.rule import Rule
from ._rules.sigmas import Sigmas
from ._rules.zclip import ZClip

_RULES = Rule, AdaGC, AutoClip, Sigmas, ZClip
_REPORTS = ClipResult, Explanation, Incident, ValidationReport
CLASSES: dict[str, type] = {kind.__name__: kind for kind in (GradClipper, *_RULES, *_REPORTS)}


def register(blank: Callable[[str], object]) -> None:
    """`blank` makes an empty object from the name of its class."""

    def reduce(value: Any) -> tuple[Any, ...]:
        state = value.__getstate__() if isinstance(value, GradClipper) else vars(value)
        return blank, (type(value).__name__,), state

    for kind in CLASSES.values():
        copyreg.pickle(kind, reduce)
    # `torch.load(weights_only=True)` goes by the names in the file. Earlier releases wrote these.
    public_names = [(kind, f"fsdp_clip.{name}") for name, kind in CLASSES.items()]
    torch.serialization.add_safe_globals([blank, *public_names])
