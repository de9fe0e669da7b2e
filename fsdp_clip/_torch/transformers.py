"""Hugging Face's transformers, which is never imported from here."""

from __future__ import annotations

from typing import Any

from torch import nn

# Words in the names of the styles that leave a module's own weights whole.
_WHOLE = ("replicate", "router", "sequence_parallel", "all_reduce", "mla_kv_a_proj", "identity")


def splits_weights(module: nn.Module) -> bool:
    """Whether transformers has given it a style of tensor parallelism that splits its weights."""
    style = vars(module).get("_hf_tp_plan")
    return isinstance(style, str) and not any(word in style for word in _WHOLE)


def parallel_group(modules: list[nn.Module]) -> Any:
    """The group of that tensor parallelism, or None if none of `modules` names its mesh."""
    names = "_hf_device_mesh", "_device_mesh"
    for mesh in (vars(module).get(name) for name in names for module in modules):
        if mesh is not None:
            return mesh.get_group("tp" if mesh.ndim > 1 else None)
    return None
