"""The clipper's dealings with optimizers and loss scalers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Adam, AdamW, Optimizer

from . import _private, _readers
from ._plan import Plan
from ._readers.reading import Reading
from ._runs import make_runs
from ._scale import unscale_
from ._selection import Selection
from ._warn import warn_once


def as_list(optimizers: Optimizer | Iterable[Optimizer]) -> list[Optimizer]:
    given: list[Any] = [optimizers]
    if isinstance(optimizers, Iterable) and not isinstance(optimizers, Optimizer):
        given = list(optimizers)
    if not given or not all(hasattr(each, "param_groups") for each in given):
        raise TypeError(f"Expected an optimizer or several, not {type(optimizers).__name__}.")
    return list({id(each): each for each in given}.values())


def parameters_in(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


def check_guarded(optimizers: Sequence[Optimizer], reading: Reading, scaled: bool) -> bool:
    """Whether the clipper sees all that `optimizers` would update. Complains if it does not."""
    seen = set(map(id, reading.parameters))
    params = list(parameters_in(optimizers))
    unseen = sum(id(param) not in seen and param.requires_grad for param in params)
    if not unseen:
        return True
    cause = f"The optimizers hold {unseen} trainable parameters that this GradClipper does not"
    cure = "Build it from the modules that hold them all."
    if not reading.tree.roots and seen.isdisjoint(map(id, params)):
        raise RuntimeError(f"{cause}, and none that it does: its list is stale. {cure}")
    if scaled:
        raise ValueError(f"{cause}, so an overflow in them would reach the weights. {cure}")
    warn_once(f"{cause}. They are stepped, but neither clipped nor checked. {cure}")
    return False


def unscale(
    scaler: GradScaler, optimizers: Sequence[Optimizer], reading: Reading, plan: Plan
) -> None:
    """Unscale whatever the caller has not.

    The scaler's own `unscale_` goes through DTensor dispatch and all-reduces a flag of its own.
    The norm carries the same news.
    """
    runs = plan.runs
    done = [optimizer for optimizer in optimizers if _private.is_unscaled(scaler, optimizer)]
    if done:
        unscaled = set(map(id, parameters_in(done)))
        rest = Selection([param for param in reading.parameters if id(param) not in unscaled])
        runs = make_runs(_readers.read(rest.tree(), for_norm=False).pieces)
    unscale_(runs, _private.loss_scale(scaler, plan.device))


def report_overflow(scaler: GradScaler, optimizers: Sequence[Optimizer], overflow: Tensor) -> None:
    """Give the scaler the verdict of all ranks in place of this rank's own."""
    for optimizer in optimizers:  # a tensor each, as `update` adds them up in place
        _private.record_unscaled(scaler, optimizer, overflow.to(torch.float32))


def can_skip_on_device(optimizer: Optimizer) -> bool:
    # Exact types: a subclass or wrapper may do more in `step` than the fused kernel.
    return type(optimizer) in (Adam, AdamW) and all(g["fused"] for g in optimizer.param_groups)


def step_unless(optimizers: Sequence[Optimizer], skipped: Tensor) -> None:
    """Step fused optimizers, whose kernels do nothing where `found_inf` is set."""
    found_inf = skipped.to(torch.float32)
    for optimizer in optimizers:
        vars(optimizer)["found_inf"] = found_inf
        try:
            optimizer.step()
        finally:
            del vars(optimizer)["found_inf"]
