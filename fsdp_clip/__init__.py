"""Gradient clipping for sharded PyTorch training: FSDP1, fully_shard and DTensor."""

from . import _old_pickles, _pickles  # noqa: F401
from ._api.functions import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from ._api.marks import mark_sharded, mark_tied
from ._diagnose.explain import Explanation
from ._diagnose.incidents import Incident
from ._diagnose.validate import ValidationReport, validate
from ._guard.clipper import GradClipper
from ._guard.result import ClipResult
from ._patch.patch import patch
from ._rules.adagc import AdaGC
from ._rules.autoclip import AutoClip
from ._rules.rule import Rule
from ._rules.sigmas import Sigmas
from ._rules.zclip import ZClip

__version__ = "0.2.0"

__all__ = [
    "AdaGC",
    "AutoClip",
    "ClipResult",
    "Explanation",
    "GradClipper",
    "Incident",
    "Rule",
    "Sigmas",
    "ValidationReport",
    "ZClip",
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "mark_sharded",
    "mark_tied",
    "patch",
    "validate",
]


def _blank(name: str) -> object:
    """An empty object of a public class. Pickles call this, so it must keep its name and place."""
    return object.__new__(_pickles.CLASSES[name])


_pickles.register(_blank)
