"""The wrappers that Accelerate, Lightning, Fabric and torchtitan put around optimizers.

They are recognised by their attributes, so that no framework is imported.
"""

from __future__ import annotations

from typing import Any


def layers_of(optimizer: Any) -> list[Any]:
    """`optimizer` and what it wraps, down to the one that a loss scaler knows."""
    attributes = getattr(optimizer, "__dict__", {})
    inner = attributes.get("optimizer", attributes.get("_optimizer"))
    return [optimizer, *(layers_of(inner) if hasattr(inner, "param_groups") else ())]


def step_of(kind: Any) -> Any:
    """The `step` that a class defines or inherits, without the wrapper that runs torch's hooks."""
    step = getattr(kind, "step", None)
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[union-attr]


def is_container(optimizer: Any) -> bool:
    """Whether its step is that of torchtitan's container, which only steps each member."""
    step = step_of(type(optimizer))
    is_titans = str(getattr(step, "__module__", "")).startswith("torchtitan.")
    return is_titans and step.__qualname__ == "OptimizersContainer.step"


def members_of(optimizer: Any) -> list[Any]:
    """The optimizers that update the weights when this one steps."""
    return optimizer.optimizers if is_container(optimizer) else [optimizer]


def own_scaler(optimizer: Any) -> Any:
    """The loss scaler that a wrapper's `step` steps and updates, or None."""
    attributes = getattr(optimizer, "__dict__", {})
    if "_is_overflow" in attributes:
        return attributes["scaler"]
    strategy = attributes.get("_strategy")
    precision = getattr(strategy, "precision_plugin", None) or getattr(strategy, "precision", None)
    return getattr(precision, "scaler", None)


def is_accumulating(optimizer: Any) -> bool:
    """Whether it is Accelerate's, and waits for more micro-batches."""
    state = getattr(optimizer, "__dict__", {}).get("gradient_state")
    return state is not None and not state.sync_gradients


def is_of_torchft(value: Any) -> bool:
    """The step of such an optimizer is also its vote, for which the other replicas wait."""
    return any("torchft" in kind.__module__.split(".") for kind in type(value).__mro__)


def tell_scheduler(optimizer: Any, skipped: bool) -> None:
    for layer in layers_of(optimizer):
        attributes = getattr(layer, "__dict__", {})
        if "_is_overflow" in attributes:  # Accelerate and Trainer hold theirs back
            attributes["_is_overflow"] = skipped
        if skipped:  # or after a first step, torch's would warn that they come too early
            attributes["_opt_called"] = True


def report_outcome(optimizer: Any, skipped: bool) -> None:
    """Do the bookkeeping that a wrapper needs for a step, also for one that is left out."""
    tell_scheduler(optimizer, skipped)
    attributes = getattr(optimizer, "__dict__", {})
    if skipped and "_on_after_step" in attributes:  # Lightning counts the step all the same
        optimizer._on_before_step()
        optimizer._on_after_step()
    if skipped and is_container(optimizer):
        _run_hooks_alone(optimizer)


def _run_hooks_alone(container: Any) -> None:
    """Its hooks reset what a model counts in each step, such as the tokens of each expert."""
    members, container.optimizers = container.optimizers, []
    try:
        container.step()
    finally:
        container.optimizers = members
