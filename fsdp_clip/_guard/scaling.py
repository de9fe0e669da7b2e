"""Loss scaling: take the scale off the gradients exactly once, and update it exactly once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from .._engine.gradients import Gradients
from .._engine.labelers import parameters_in
from .._engine.scale import unscale_
from .._torch import scaler as internals
from .._torch.optimizer_wrappers import always_unscales, layers_of, own_scaler


def scaler_for(given: Any, optimizers: Sequence[Optimizer]) -> GradScaler | None:
    """The enabled scaler of this step: the one given, or the one that a wrapper brings."""
    if not (given is None or isinstance(given, GradScaler)):
        raise TypeError(f"scaler must be a GradScaler or None, not {type(given).__name__}.")
    found = [given, *(own_scaler(layer) for each in optimizers for layer in layers_of(each))]
    enabled = {id(s): s for s in found if isinstance(s, GradScaler) and s.is_enabled()}
    if len(enabled) > 1:
        raise ValueError(
            "The optimizers' wrappers use another loss scaler than the one given, or than each "
            "other. Leave `scaler` out, and the wrapper's own is used."
        )
    return next(iter(enabled.values()), None)


def check_caller_can_step(optimizers: Sequence[Optimizer]) -> None:
    if len(optimizers) > 1 and any(scaler_for(None, [each]) for each in optimizers):
        raise ValueError(
            "Each of these optimizer wrappers updates the loss scaler in its step, so the next one "
            "would unscale again. Call GradClipper.step, which steps them together."
        )


class _LastUpdate(NamedTuple):
    scale: Tensor  # from before the update
    tracker: Tensor
    overflow: Tensor
    optimizers: frozenset[int]  # the ids of those that have stepped
    unscaled: frozenset[int]  # and of those that the caller had unscaled, which it has forgotten


class _Interposed:
    """Stands in for a method on one scaler. Copies and pickles get the plain method back."""

    name: str

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler, self.original = scaler, vars(scaler).get(self.name)
        setattr(scaler, self.name, self)

    @classmethod
    def on(cls, scaler: GradScaler) -> Any:
        found = vars(scaler).get(cls.name)
        return found if isinstance(found, cls) else cls(scaler)

    def call_original(self, *args: Any, **kwargs: Any) -> Any:
        if self.original is not None:
            return self.original(*args, **kwargs)
        return getattr(type(self.scaler), self.name)(self.scaler, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.scaler), self.name), self.scaler)


class _Scale(_Interposed):
    """Until a new loss is scaled, gradients still carry the scale from before our last update."""

    name = "scale"
    last_update: _LastUpdate | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.last_update = None
        return self.call_original(*args, **kwargs)


class _Unscale(_Interposed):
    """Lets Lightning's wrapper call `unscale_` for an optimizer that we have unscaled."""

    name = "unscale_"
    excused: int | None = None

    def __call__(self, optimizer: Optimizer) -> None:
        excused, self.excused = self.excused == id(optimizer), None
        if not (excused and id(optimizer) in internals.unscaled_optimizers(self.scaler)):
            self.call_original(optimizer)


class ScaledStep:
    """One step under a loss scaler."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Optimizer], home: torch.device):
        self.scaler, self.optimizers = scaler, optimizers
        self._inner = [layers_of(each)[-1] for each in optimizers]
        self._scale, self._tracker = internals.scale_and_tracker(scaler, home)
        # Another clipper may already have stepped its own optimizers on this backward.
        last = getattr(vars(scaler).get(_Scale.name), "last_update", None)
        same_round = last and optimizers and last.optimizers.isdisjoint(map(id, self._inner))
        self._earlier: _LastUpdate | None = last if same_round else None
        self.loss_scale = self._earlier.scale if self._earlier else self._scale

    def unscale_(self, gradients: Gradients) -> None:
        """Unscale whatever the caller has not.

        The scaler's own `unscale_` goes through DTensor dispatch and all-reduces a flag of its
        own. The norm carries the same news.
        """
        earlier = self._earlier
        before = self._held(earlier.unscaled) if earlier else set()
        now = self._held(internals.unscaled_optimizers(self.scaler))
        if not (before or now):
            unscale_(gradients.batches, self.loss_scale)
        else:
            ids = list(map(id, gradients.parameters))
            rest = [key not in before and key not in now for key in ids]
            unscale_(gradients.batches_of(rest), self.loss_scale)
            if earlier and now:  # the caller has divided by the updated scale
                unscale_(
                    gradients.batches_of([key in now for key in ids]), earlier.scale / self._scale
                )
        self.report(torch.zeros_like(self._scale, dtype=torch.bool))  # in case the step raises

    def _held(self, keys: frozenset[int]) -> set[int]:
        """The ids of the parameters of those optimizers that the scaler knows by `keys`."""
        chosen = (o for o in self.optimizers if not keys.isdisjoint(map(id, layers_of(o))))
        return set(map(id, parameters_in(chosen)))

    def report(self, overflow: Tensor) -> None:
        """Give the scaler the verdict of all ranks in place of this rank's own."""
        self._overflow = overflow
        layers = [layer for each in self.optimizers for layer in layers_of(each)]
        for key in layers or [self.scaler]:  # a tensor each, as `update` adds them up in place
            internals.record_unscaled(self.scaler, key, overflow.to(torch.float32))

    @contextlib.contextmanager
    def updating_on_error(self) -> Iterator[None]:
        """A caller that catches an error and goes on must find the scaler ready for a new step."""
        try:
            yield
        except BaseException:
            self.update()
            raise

    def leave_to_caller(self) -> None:
        for optimizer in filter(always_unscales, self.optimizers):
            _Unscale.on(self.scaler).excused = id(layers_of(optimizer)[-1])

    def update(self) -> None:
        """Update the scale. Clippers that share a backward make one update between them."""
        done, unscaled = frozenset(map(id, self._inner)), internals.unscaled_optimizers(self.scaler)
        if earlier := self._earlier:
            self._scale.copy_(earlier.scale)
            self._tracker.copy_(earlier.tracker)
            self.report(self._overflow | earlier.overflow.to(self._overflow.device))
            done, unscaled = done | earlier.optimizers, unscaled | earlier.unscaled
        before = _LastUpdate(
            self._scale.clone(), self._tracker.clone(), self._overflow, done, unscaled
        )
        self.scaler.update()
        _Scale.on(self.scaler).last_update = before if done else None
