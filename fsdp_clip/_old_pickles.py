"""Pickles name the modules of their classes. These are the names that the first release wrote."""

from __future__ import annotations

import math
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from ._diagnose.explain import Explanation
from ._diagnose.validate import ValidationReport
from ._engine.labelers import layer_of
from ._guard.clipper import GradClipper
from ._guard.result import ByLabel, ClipResult
from ._guard.state import COUNTS
from ._rules.zclip import STATISTICS, ZClip


class _FirstClipper(GradClipper):
    """Turns into a `GradClipper` as it is unpickled."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        self.__class__ = GradClipper  # type: ignore[assignment]
        selection, state, labels = old.pop("_selection"), old.pop("_state"), old.pop("_labels")
        max_norm, skip_above = old.pop("_max_norm"), old.pop("_skip_above")
        if labels is not None:
            track = "layers" if labels._rule is layer_of else labels._rule
            labels = {"track": track, "tracked": list(labels.slots), "ranks": labels._ranks}
        numbers = zip((*COUNTS, *STATISTICS), (*state.counts, *state.statistics), strict=True)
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


_MODULES: dict[str, dict[str, Any]] = {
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

for _name, _contents in _MODULES.items():
    _module = sys.modules[f"fsdp_clip.{_name}"] = ModuleType(f"fsdp_clip.{_name}")
    vars(_module).update(_contents)
