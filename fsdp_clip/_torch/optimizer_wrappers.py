"""The wrappers that Accelerate, Lightning and Fabric put around an optimizer.

They are recognised by their attributes, so that no framework is imported.
"""

from __future__ import annotations

from typing import Any


def layers_of(optimizer: Any) -> list[Any]:
    """`optimizer` and what it wraps, down to the one that a loss scaler knows."""
    attributes = getattr(optimizer, "__dict__", {})
    inner = attributes.get("optimizer", attributes.get("_optimizer"))
    return [optimizer, *(layers_of(inner) if hasattr(inner, "param_groups") else ())]


def own_scaler(optimizer: Any) -> Any:
    """The loss scaler that a wrapper's `step` steps and updates, or None."""
    attributes = getattr(optimizer, "__dict__", {})
    if "_is_overflow" in attributes:
        return attributes["scaler"]
    strategy = attributes.get("_strategy")
    precision = getattr(strategy, "precision_plugin", None) or getattr(strategy, "precision", None)
    return getattr(precision, "scaler", None)


def report_outcome(optimizer: Any, skipped: bool) -> None:
    """Do the bookkeeping that a wrapper does itself when its scaler skips a step."""
    attributes = getattr(optimizer, "__dict__", {})
    if "_is_overflow" in attributes:  # Accelerate holds its scheduler back
        attributes["_is_overflow"] = skipped
    if skipped and "_on_after_step" in attributes:  # Lightning counts the step all the same
        optimizer._on_before_step()
        optimizer._on_after_step()
