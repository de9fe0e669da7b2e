"""Check the optimizers of a step, and step them all or none.

Accelerate, Lightning, Fabric and torchtitan put wrappers around optimizers. Those are recognised by
their attributes, so that no framework is imported.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from .._core import devices
from .._core.arguments import parameters_in
from .._core.gradients import Gradients
from .._core.internals import stored_values
from .._core.model import Model
from .._core.warn import warn_once

Optimizers = Optimizer | Iterable[Optimizer]


def optimizer_list(optimizers: Optimizers) -> list[Optimizer]:
    """The argument as a list without repeats. It may be empty, as on a frozen pipeline stage."""
    given: list[Any] = [optimizers]
    if isinstance(optimizers, Iterable) and not isinstance(
        optimizers, (Optimizer, torch.nn.Module)
    ):
        given = list(optimizers)
    if not all(hasattr(each, "param_groups") for each in given):
        raise TypeError(f"Expected an optimizer or several, not {type(optimizers).__name__}.")
    for optimizer in given:
        refuse_sam(optimizer)
    return list({id(layers_of(each)[-1]): each for each in given}.values())


def steppable(given: Optimizers) -> list[Optimizer]:
    """`optimizer_list`, for a call that steps them itself, and so must be able to."""
    optimizers = optimizer_list(given)
    for optimizer in optimizers:
        kind: Any = type(layers_of(optimizer)[-1])
        if _needs_arguments(kind):
            raise TypeError(
                f"{kind.__name__}.step needs an argument, such as a closure, so GradClipper.step "
                "cannot call it. Call clip_() inside the closure, or before_step() before the step."
            )
        if is_of_torchft(optimizer):
            raise TypeError(
                f"{kind.__name__}.step is also this replica's vote in TorchFT, which a skip would "
                "leave out. Clip with fsdp_clip.clip_grad_norm_, and let TorchFT decide."
            )
    return optimizers


def scaler_for(given: Any, optimizers: Sequence[Optimizer]) -> GradScaler | None:
    """The enabled scaler of this step: the one given, or the one that a wrapper brings."""
    if not (given is None or isinstance(given, GradScaler)):
        raise TypeError(f"scaler must be a GradScaler or None, not {type(given).__name__}.")
    found = [given, *(_own_scaler(layer) for each in optimizers for layer in layers_of(each))]
    enabled = {id(s): s for s in found if isinstance(s, GradScaler) and s.is_enabled()}
    if len(enabled) > 1:
        raise ValueError(
            "The optimizers' wrappers use another loss scaler than the one given, or than each "
            "other. Leave `scaler` out, and the wrapper's own is used."
        )
    return next(iter(enabled.values()), None)


def check_caller_can_step(optimizers: Sequence[Optimizer]) -> None:
    """Raise if the caller could not step these optimizers one by one after `before_step`."""
    if len(optimizers) > 1 and any(scaler_for(None, [each]) for each in optimizers):
        raise ValueError(
            "Each of these optimizer wrappers updates the loss scaler in its step, so the next one "
            "could unscale again. Call GradClipper.step, which steps them together."
        )


def check_not_accumulating(optimizers: Sequence[Optimizer]) -> None:
    if any(map(_is_accumulating, optimizers)):
        raise RuntimeError(
            "Accelerate is in the middle of accumulating these gradients, so a clip would change a "
            "part of their sum. Make this call under `if accelerator.sync_gradients:`."
        )


@functools.lru_cache(maxsize=64)
def _needs_arguments(kind: Any) -> bool:
    try:
        inspect.signature(kind.step).bind(None)
    except TypeError:
        return True
    except (AttributeError, ValueError):  # it has no signature to read
        pass
    return False


def check_unclipped(model: Model, held: Sequence[Tensor], multiplied: bool) -> None:
    """Warn or raise if the optimizers, which hold `held`, train more than the clipper sees."""
    unclipped = model.parameters[model.own_count :]
    if not (unseen := sum(param.requires_grad for param in unclipped)):
        return
    cause = f"The optimizers hold {unseen} trainable parameters that this GradClipper does not"
    cure = "Build it from the modules that hold them all."
    if not model.own_count:
        raise ValueError(f"{cause}, as it has none: a generator can be read only once. {cure}")
    if model.tensors and not model.selection.roots and len(unclipped) == len(set(map(id, held))):
        raise RuntimeError(f"{cause}, and none that it does: its list is stale. {cure}")
    if multiplied:
        raise ValueError(f"{cause}, so multiply_by would leave their gradients out. {cure}")
    warn_once(
        f"{cause}. They are stepped, but neither clipped nor checked against skip_above. A "
        f"non-finite gradient in them skips the step. {cure} In a trainer, make them part of the "
        "model."
    )


class RecentOptimizers:
    """Tracks which optimizers a loop uses, as it may pass each to a call of its own."""

    def __init__(self) -> None:
        self._recent: list[weakref.ref[Optimizer]] = []  # in the order of their last calls

    def with_call(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Note a call with `optimizers`. Returns them, and those passed since their last call."""
        given = set(map(id, optimizers))
        alive = [each for ref in self._recent if (each := ref()) is not None]
        start = next((at for at, each in enumerate(alive) if id(each) in given), 0)
        in_use = [*(each for each in alive[start:] if id(each) not in given), *optimizers]
        self._recent = list(map(weakref.ref, in_use))
        return in_use


def drop_unowned(gradients: Gradients, known: Iterable[Optimizer], skipped: bool | Tensor) -> None:
    """After a skip, clear the gradients that the loop may never clear, which would stay NaN.

    A loop clears the gradients of its optimizers, or those of its model. So only those that both
    hold are sure to be cleared. They are left in place, for `explain`.
    """
    if skipped is False:
        return
    held, own_count = set(map(id, parameters_in(known))), gradients.plan.own_count
    for index, param in enumerate(gradients.parameters):
        tensor, is_own = gradients.tensors[index], index < own_count
        if tensor is None or (is_own and id(param) in held):
            continue
        if is_own and skipped is True:  # an optimizer that we do not know would step on zeros
            param.grad = None
        else:
            values = tensor if tensor.layout is torch.strided else stored_values(tensor)
            if skipped is True:
                values.zero_()
            else:
                values.masked_fill_(skipped, 0)


def can_skip_on_device(optimizers: Sequence[Optimizer], gradients: Gradients) -> bool:
    """Whether all optimizers can skip by a flag on the GPU, so that the step needs no host sync."""
    # A flag that a fused optimizer copies to the CPU may arrive after it is read.
    if len(gradients.devices) > 1 or devices.is_host(gradients.device):
        return False
    return all(_obeys_found_inf(member) for each in optimizers for member in members_of(each))


def _obeys_found_inf(optimizer: Optimizer) -> bool:
    # Only torch's own steps: a subclass's or a wrapper's may do more than the fused kernel.
    step = _step_of(type(optimizer))
    if not any(step is _step_of(kind) for kind in (AdamW, Adam, SGD, Adagrad)):
        return False
    if isinstance(optimizer, SGD) and _lacks_momentum(optimizer):
        return False
    return all(group.get("fused") for group in optimizer.param_groups)


def _lacks_momentum(optimizer: SGD) -> bool:
    """Whether SGD has yet to make its buffers. A skipped first step would leave garbage in them."""
    return any(
        param.grad is not None and optimizer.state.get(param, {}).get("momentum_buffer") is None
        for group in optimizer.param_groups
        if group["momentum"]
        for param in group["params"]
    )


def step_unless(optimizers: Sequence[Optimizer], skipped: bool | Tensor) -> None:
    """Step the optimizers unless `skipped`. A tensor goes to their fused kernels as `found_inf`."""
    if isinstance(skipped, bool):
        for optimizer in optimizers:
            if not skipped:
                optimizer.step()
            _report_outcome(optimizer, skipped)
        return
    found_inf = skipped.to(torch.float32)
    for optimizer in optimizers:
        try:
            if _is_container(optimizer):
                with optimizer.register_step_pre_hook(functools.partial(_flag_members, found_inf)):
                    optimizer.step()
            else:
                vars(optimizer)["found_inf"] = found_inf
                optimizer.step()
        finally:
            for member in members_of(optimizer):
                vars(member).pop("found_inf", None)


def _flag_members(found_inf: Tensor, container: Optimizer, *_: object) -> None:
    """Set `found_inf` on a container's optimizers, merged with any that its hooks have set."""
    for member in members_of(container):
        theirs = vars(member).get("found_inf")
        vars(member)["found_inf"] = found_inf if theirs is None else theirs.maximum(found_inf)


MOVES_WEIGHTS = (
    "{} moves the weights between the backward passes of one step, so a skip could not leave them "
    "as they were. Clip with fsdp_clip.clip_grad_norm_, or write the step yourself, and give "
    "GradClipper.step the base optimizer once the weights are back."
)


def refuse_sam(optimizer: Any) -> None:
    """Raise for SAM, whose usual implementations have this method. The gate catches the others."""
    if hasattr(type(inner := layers_of(optimizer)[-1]), "second_step"):
        raise TypeError(MOVES_WEIGHTS.format(type(inner).__name__))


def layers_of(optimizer: Any) -> list[Any]:
    """`optimizer` and what it wraps, down to the one that a loss scaler knows."""
    attributes = getattr(optimizer, "__dict__", {})
    inner = attributes.get("optimizer", attributes.get("_optimizer"))
    return [optimizer, *(layers_of(inner) if hasattr(inner, "param_groups") else ())]


def _step_of(kind: Any) -> Any:
    """The `step` that a class defines or inherits, without the wrapper that runs torch's hooks."""
    step = getattr(kind, "step", None)
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[union-attr]


def _is_container(optimizer: Any) -> bool:
    """Whether it is torchtitan's container, whose step only steps each member."""
    step = _step_of(type(optimizer))
    is_titans = str(getattr(step, "__module__", "")).startswith("torchtitan.")
    return is_titans and step.__qualname__ == "OptimizersContainer.step"


def members_of(optimizer: Any) -> list[Any]:
    """The optimizers that update the weights when this one steps."""
    return optimizer.optimizers if _is_container(optimizer) else [optimizer]


def _own_scaler(optimizer: Any) -> Any:
    """The loss scaler that a wrapper's `step` steps and updates, or None."""
    attributes = getattr(optimizer, "__dict__", {})
    if "_is_overflow" in attributes:
        return attributes["scaler"]
    strategy = attributes.get("_strategy")
    precision = getattr(strategy, "precision_plugin", None) or getattr(strategy, "precision", None)
    return getattr(precision, "scaler", None)


def _is_accumulating(optimizer: Any) -> bool:
    """Whether it is Accelerate's, and waits for more micro-batches."""
    state = getattr(optimizer, "__dict__", {}).get("gradient_state")
    return state is not None and not state.sync_gradients


def is_of_torchft(value: Any) -> bool:
    """Whether it is TorchFT's. Its step is also a vote, for which the other replicas wait."""
    return any("torchft" in kind.__module__.split(".") for kind in type(value).__mro__)


def tell_scheduler(optimizer: Any, skipped: bool) -> None:
    """Set the flags by which learning-rate schedulers tell whether the optimizer has stepped."""
    for layer in layers_of(optimizer):
        attributes = getattr(layer, "__dict__", {})
        if "_is_overflow" in attributes:  # Accelerate and Trainer hold theirs back
            attributes["_is_overflow"] = skipped
        if skipped:  # or after a first step, torch's would warn that they come too early
            attributes["_opt_called"] = True


def _report_outcome(optimizer: Any, skipped: bool) -> None:
    """Do the bookkeeping that a wrapper needs for a step, also for one that is left out."""
    tell_scheduler(optimizer, skipped)
    attributes = getattr(optimizer, "__dict__", {})
    if skipped and "_on_after_step" in attributes:  # Lightning counts the step all the same
        optimizer._on_before_step()
        optimizer._on_after_step()
    if skipped and _is_container(optimizer):
        _run_hooks_alone(optimizer)


def _run_hooks_alone(container: Any) -> None:
    """Run a container's hooks, which reset per-step counts such as each expert's tokens."""
    members, container.optimizers = container.optimizers, []
    try:
        container.step()
    finally:
        container.optimizers = members
