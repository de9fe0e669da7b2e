"""The clipper's dealings with optimizers."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from .._base import devices
from .._base.warn import warn_once
from .._engine.gradients import Gradients
from .._model.model import Model
from .._model.selection import parameters_in
from .._torch.optimizer_wrappers import (
    is_accumulating,
    is_container,
    is_of_torchft,
    layers_of,
    members_of,
    report_outcome,
    step_of,
)
from .._torch.tensors import stored_values
from .gate import refuse_sam

Optimizers = Optimizer | Iterable[Optimizer]


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    """It may be empty, as on a frozen pipeline stage."""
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
    """`as_list`, for a call that steps them itself."""
    optimizers = as_list(given)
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


def check_not_accumulating(optimizers: Sequence[Optimizer]) -> None:
    if any(map(is_accumulating, optimizers)):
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


def check_outsiders(model: Model, held: Sequence[Tensor], multiplied: bool) -> None:
    """Complain if the optimizers, which hold `held`, would update more than the clipper sees."""
    outsiders = model.parameters[model.own_count :]
    if not (unseen := sum(param.requires_grad for param in outsiders)):
        return
    cause = f"The optimizers hold {unseen} trainable parameters that this GradClipper does not"
    cure = "Build it from the modules that hold them all."
    if not model.own_count:
        raise ValueError(f"{cause}, as it has none: a generator can be read only once. {cure}")
    if model.tensors and not model.selection.roots and len(outsiders) == len(set(map(id, held))):
        raise RuntimeError(f"{cause}, and none that it does: its list is stale. {cure}")
    if multiplied:
        raise ValueError(f"{cause}, so multiply_by would leave their gradients out. {cure}")
    warn_once(
        f"{cause}. They are stepped, but neither clipped nor checked against skip_above. A "
        f"non-finite gradient in them skips the step. {cure} In a trainer, make them part of the "
        "model."
    )


class InUse:
    """The optimizers that a loop steps, as far as its calls of one clipper tell."""

    def __init__(self) -> None:
        self._recent: list[weakref.ref[Optimizer]] = []  # in the order of their last calls

    def with_call(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """These, and the others that have been given since these last were."""
        given = set(map(id, optimizers))
        alive = [each for ref in self._recent if (each := ref()) is not None]
        start = next((at for at, each in enumerate(alive) if id(each) in given), 0)
        in_use = [*(each for each in alive[start:] if id(each) not in given), *optimizers]
        self._recent = list(map(weakref.ref, in_use))
        return in_use


def drop_unowned(gradients: Gradients, known: Iterable[Optimizer], skipped: bool | Tensor) -> None:
    """After a skip, clear the gradients that the loop may never clear. They would stay NaN.

    A loop clears those of its optimizers or those of its model, so only those in both are safe.
    They stay for `explain`.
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
    # A flag that a fused optimizer copies to the CPU may arrive after it is read.
    if len(gradients.devices) > 1 or devices.is_host(gradients.device):
        return False
    return all(_obeys_found_inf(member) for each in optimizers for member in members_of(each))


def _obeys_found_inf(optimizer: Optimizer) -> bool:
    # Only torch's own steps: a subclass's or a wrapper's may do more than the fused kernel.
    step = step_of(type(optimizer))
    if not any(step is step_of(kind) for kind in (AdamW, Adam, SGD, Adagrad)):
        return False
    if isinstance(optimizer, SGD) and _lacks_momentum(optimizer):
        return False
    return all(group.get("fused") for group in optimizer.param_groups)


def _lacks_momentum(optimizer: SGD) -> bool:
    """Its first step makes buffers without values, and a skip would leave them so for the next."""
    return any(
        param.grad is not None and optimizer.state.get(param, {}).get("momentum_buffer") is None
        for group in optimizer.param_groups
        if group["momentum"]
        for param in group["params"]
    )


def step_unless(optimizers: Sequence[Optimizer], skipped: bool | Tensor) -> None:
    """A tensor stays on the device, where fused kernels do nothing if `found_inf` is set."""
    if isinstance(skipped, bool):
        for optimizer in optimizers:
            if not skipped:
                optimizer.step()
            report_outcome(optimizer, skipped)
        return
    found_inf = skipped.to(torch.float32)
    for optimizer in optimizers:
        try:
            if is_container(optimizer):
                with optimizer.register_step_pre_hook(functools.partial(_flag_members, found_inf)):
                    optimizer.step()
            else:
                vars(optimizer)["found_inf"] = found_inf
                optimizer.step()
        finally:
            for member in members_of(optimizer):
                vars(member).pop("found_inf", None)


def _flag_members(found_inf: Tensor, container: Optimizer, *_: object) -> None:
    """This runs after the container's own hooks, which may have set a flag of theirs."""
    for member in members_of(container):
        theirs = vars(member).get("found_inf")
        vars(member)["found_inf"] = found_inf if theirs is None else theirs.maximum(found_inf)
