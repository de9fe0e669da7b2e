"""Keep users' pickles loading, however the files of the package move.

A pickle of one of our objects names only `fsdp_clip` itself. Older pickles, and pickled classes and
functions, name modules that are gone, so those get aliases.
"""

from __future__ import annotations

import copyreg
import math
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ._core.labels import layer_of
from ._guard.clipper import GradClipper
from ._guard.rules import ZCLIP_STATISTICS, AdaGC, AutoClip, Rule, Sigmas, ZClip
from ._guard.state import COUNTS
from ._guard.step import ByLabel, ClipResult
from ._reports import Diverged, Explanation, Incident, ValidationReport

_RULES = Rule, AdaGC, AutoClip, Sigmas, ZClip
_REPORTS = ClipResult, Diverged, Explanation, Incident, ValidationReport
CLASSES: dict[str, type] = {kind.__name__: kind for kind in (GradClipper, *_RULES, *_REPORTS)}


def register(blank: Callable[[str], object]) -> None:
    """Set up pickling. `blank` makes an empty object from the name of its class."""

    def reduce(value: Any) -> tuple[Any, ...]:
        state = value.__getstate__() if isinstance(value, GradClipper) else vars(value)
        if isinstance(value, Diverged):
            state = {"args": value.args, **state}
        return blank, (type(value).__name__,), state

    for kind in CLASSES.values():
        copyreg.pickle(kind, reduce)
    # `torch.load(weights_only=True)` goes by the names in the file. Earlier releases wrote these.
    public_names = [(kind, f"fsdp_clip.{name}") for name, kind in CLASSES.items()]
    torch.serialization.add_safe_globals([blank, *public_names])
    _alias_old_modules()


class _FirstClipper(GradClipper):
    """Turns into a `GradClipper` as it is unpickled."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        self.__class__ = GradClipper  # type: ignore[assignment]
        selection, state, labels = old.pop("_selection"), old.pop("_state"), old.pop("_labels")
        max_norm, skip_above = old.pop("_max_norm"), old.pop("_skip_above")
        if labels is not None:
            track = "layers" if labels._rule is layer_of else labels._rule
            labels = {"track": track, "tracked": list(labels.slots), "ranks": labels._ranks}
        numbers = zip((*COUNTS, *ZCLIP_STATISTICS), (*state.counts, *state.statistics), strict=True)
        del old["_last"]
        new = {
            "parameters": [*selection.roots, *selection.tensors],
            "norm_type": old.pop("_order"),
            "groups": old.pop("_groups"),
            "max_consecutive_skips": old.pop("_patience"),
            "labels": labels,
            "limits": (max_norm, None if skip_above == math.inf else skip_above),
            "state": {"format": 1, "adaptive": isinstance(max_norm, ZClip), **dict(numbers)},
            "attributes": old,
        }
        GradClipper.__setstate__(self, new)


_FIRST_RELEASE_MODULES: dict[str, dict[str, Any]] = {
    "_zclip": {"ZClip": ZClip},
    "_result": {"ClipResult": ClipResult, "LabelNorms": ByLabel},
    "_explain": {"Explanation": Explanation},
    "_validate": {"ValidationReport": ValidationReport},
    "_clipper": {"GradClipper": _FirstClipper},
    # Parts of a clipper, of which `_FirstClipper` reads only some attributes.
    "_selection": {"Selection": SimpleNamespace, "Tree": SimpleNamespace},
    "_state": {"State": SimpleNamespace},
    "_labels": {"Labels": SimpleNamespace, "_layer_of": layer_of},
}

# A pickled class or function, unlike an instance, names the module that defined it at the time.
_FORMER_HOMES_OF_PUBLIC_NAMES = [
    *("_api", "_api.functions", "_api.marks", "_patch", "_patch.patch", "_guard.result"),
    *("_diagnose", "_diagnose.explain", "_diagnose.incidents", "_diagnose.validate"),
    *("_rules", "_rules.adagc", "_rules.autoclip", "_rules.rule", "_rules.sigmas", "_rules.zclip"),
]


def _alias_old_modules() -> None:
    """Make the module names that stored pickles and OLMo-core's configurations have importable."""
    for name, contents in _FIRST_RELEASE_MODULES.items():
        module = sys.modules[f"fsdp_clip.{name}"] = ModuleType(f"fsdp_clip.{name}")
        vars(module).update(contents)
    for name in _FORMER_HOMES_OF_PUBLIC_NAMES:
        sys.modules[f"fsdp_clip.{name}"] = sys.modules["fsdp_clip"]
