"""Gradient clipping for sharded PyTorch training: FSDP1, fully_shard and DTensor."""

import importlib as _importlib
import typing as _typing

from . import _pickles
from ._clip import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from ._guard.clipper import GradClipper
from ._guard.rules import AdaGC, AutoClip, Rule, Sigmas, ZClip
from ._guard.step import ClipResult
from ._marks import mark_sharded, mark_tied
from ._reports import Diverged, Explanation, Incident, ValidationReport

__version__ = "0.2.0"

__all__ = [
    "AdaGC",
    "AutoClip",
    "ClipResult",
    "Diverged",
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


# A training step needs neither of these, so their modules load on first use.
_LAZY = {"patch": "._audit.patch", "validate": "._diagnostics.validate"}

if _typing.TYPE_CHECKING:
    from ._audit.patch import patch
    from ._diagnostics.validate import validate
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(_LAZY[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


def _blank(name: str) -> object:
    """An empty object of a public class. Pickles call this, so it must keep its name and place."""
    kind: _typing.Any = _pickles.CLASSES[name]
    return kind.__new__(kind)


_pickles.register(_blank)
