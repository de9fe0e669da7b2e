"""For a loop with several optimizers: an actor and a critic must share no rule and no count."""

from __future__ import annotations

import contextlib
import math
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fsdp_clip
from fsdp_clip import GradClipper

from .._core.arguments import has_gradients
from .._core.internals import HIDING_BACKENDS, before_forward, needed_by, replaced_attribute
from .._core.model import shown_parameters
from .._core.search import instances_of
from .._core.wrappers.ddp import running_wrapper
from .._guard import gate
from .._guard.options import ASSIGNABLE, MaxNorm
from ._adapter import (
    STATE_FILE,
    HostedClipper,
    StepLoss,
    held_by,
    require_release,
    save_atomically,
    set_aside,
)

require_release("accelerate", (1, 10), (2, 0))

__all__ = ["attach"]


def attach(accelerator: Any, **options: Any) -> _Attachment:
    """Send `accelerator.clip_grad_norm_` through a `GradClipper`, which also skips bad steps.

    Call it after `accelerator.prepare`, on every rank.

    Args:
        accelerator: The `Accelerator`.
        options: Those of `GradClipper`. A `max_norm` among them takes the place of each call's.

    Returns:
        An object whose `clipper` is the `GradClipper`.
    """
    if not hasattr(accelerator, "_models"):
        raise TypeError(f"Expected an accelerate.Accelerator, not {type(accelerator).__name__}.")
    if isinstance(getattr(accelerator.clip_grad_norm_, "__self__", None), _Attachment):
        raise ValueError("fsdp_clip is already attached to this accelerator. Call attach once.")
    if (backend := accelerator.distributed_type.name) in HIDING_BACKENDS:
        raise ValueError(
            f"{backend} keeps its gradients to itself, so fsdp_clip cannot clip them. Use its own "
            "clipping, or train with FSDP or DDP."
        )
    if not (accelerator._models and accelerator._optimizers):
        raise ValueError(
            "This accelerator has no model or no optimizer yet. Call attach after "
            "accelerator.prepare(model, optimizer)."
        )
    return _Attachment(accelerator, options)


class _Attachment:
    """Stands in for some methods of one accelerator."""

    def __init__(self, accelerator: Any, options: dict[str, Any]) -> None:
        self._accelerator = accelerator
        max_norm = options.pop("max_norm", None)
        self._follows_max_norm = max_norm is None
        self._groups: dict[str, Any] = {
            name: options.get(name) for name in ("pp_mesh", "process_group")
        }
        self._start(1.0 if max_norm is None else max_norm, options)
        self._follow(options.get("norm_type", 2.0))
        self._log, self._free_memory = accelerator.log, accelerator.free_memory
        self._backward, accelerator.backward = accelerator.backward, self._note_loss_and_backward
        accelerator.clip_grad_norm_ = self._clip_grad_norm_
        accelerator.log = self._log_with_metrics
        accelerator.free_memory = self._let_go
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def _start(self, max_norm: MaxNorm, options: dict[str, Any]) -> None:
        self._host = _ClipperPerSet(max_norm, options)
        self._models: list[nn.Module] = []
        self._holders: dict[int, _AsCalled] = {}  # by the id of the model
        self._steps: dict[int, _WrappedStep] = {}  # by the id of the optimizer
        self._prepared: object = None
        self._norm_type = 2.0
        self._has_news = False

    @property
    def clipper(self) -> GradClipper:
        """The clipper of the optimizers that came first. What is assigned to it reaches all."""
        return self._host.clipper

    def _follow(self, norm_type: float) -> None:
        """Build the clipper, and again if more has been prepared or the order has changed."""
        models, optimizers = self._accelerator._models, self._accelerator._optimizers
        self._norm_type = norm_type = float(self._host.options.get("norm_type", norm_type))
        prepared = [*map(id, models), *map(id, optimizers), norm_type]
        if prepared == self._prepared:
            return
        inside = {id(param) for model in models for param in model.parameters()}
        loose = [param for key, param in held_by(optimizers).items() if key not in inside]
        unprepared = nn.ModuleDict({"unprepared": nn.ParameterList(loose)})
        self._models = [*map(self._as_called, models), unprepared]
        for optimizer in optimizers:
            gate.install(optimizer)
        group = self._host.group_for(models, self._accelerator.num_processes)
        is_main = self._accelerator.is_main_process
        self._host.bind(self._models, is_main, norm_type=norm_type, process_group=group)
        self._steps = {
            id(each): self._steps.get(id(each)) or _WrappedStep(each, self._host.loss)
            for each in optimizers
        }
        self._prepared = prepared

    def _as_called(self, model: nn.Module) -> nn.Module:
        if not self._accelerator.distributed_type.name.startswith("MULTI_"):  # those get DDP
            return model
        if id(model) not in self._holders:
            self._holders[id(model)] = _AsCalled(model)
        return self._holders[id(model)]

    def _note_loss_and_backward(self, loss: Tensor, **options: Any) -> Any:
        self._host.loss.add(loss)
        return self._backward(loss, **options)

    def _clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        only_measures = not isinstance(max_norm, Tensor) and max_norm in (None, math.inf)
        self._follow(self._norm_type if only_measures else norm_type)
        given = {id(p): p for p in ([parameters] if isinstance(parameters, Tensor) else parameters)}
        known = {id(param): param for model in self._models for param in shown_parameters(model)}
        if not given.keys() <= known.keys() | held_by(self._accelerator._optimizers).keys():
            raise ValueError(
                "Some of these parameters belong to no prepared model or optimizer. Pass them "
                "through accelerator.prepare, or clip them with fsdp_clip.clip_grad_norm_."
            )
        others = [param for key, param in known.items() if key not in given and param.is_leaf]
        steps = self._steps_of(given)
        with contextlib.ExitStack() as stack:
            for holder in self._holders.values() if self._accelerator.sync_gradients else ():
                stack.enter_context(holder.accepting_local_sgd())
            if only_measures:
                self._unscale(steps)
                return self._norm_without(others, norm_type)
            if self._follows_max_norm:
                self.clipper.max_norm = max_norm
            return self._guard(steps, others) if given else self._guard_nothing(steps, others)

    def _guard_nothing(self, steps: list[_WrappedStep], others: Sequence[Tensor]) -> Tensor:
        """`_guard` for an empty list, which a filter by `.grad` may leave one rank under FSDP1."""
        with _without_gradients():
            norm = self._guard(steps, others)
        if norm == 0:
            warnings.warn(
                "`parameters` is empty, so nothing is clipped. A generator or a filter can be read "
                "only once. Pass model.parameters(), or make a list of it.",
                stacklevel=3,
            )
        return norm

    def _guard(self, steps: list[_WrappedStep], others: Sequence[Tensor]) -> Tensor:
        """Take one decision for the optimizers of `steps`, and clip all parameters but `others`."""
        held = held_by(step.optimizer for step in steps)
        unrelated = [param for param in others if id(param) not in held]
        # Either an earlier call has dropped these gradients, or the loop left that step out.
        skipped_norms = [step.skipped_norm for step in steps if step.skipped_norm is not None]
        if steps and len(skipped_norms) == len(steps) and self._are_all_zero(unrelated):
            if has_gradients(held.values()):
                return torch.zeros_like(skipped_norms[0])
            return skipped_norms[0]

        unclipped = [param for param in others if id(param) in held and param.requires_grad]
        if unclipped:  # they are stepped too, so a NaN among them has to show
            self._unscale(steps)
            if not self._norm_without(unrelated).isfinite():
                others = unrelated
        self._host.choose(tuple(i for i, step in enumerate(self._steps.values()) if step in steps))
        with set_aside(others):
            inner = [step.optimizer.optimizer for step in steps]
            scaler, parts = self._accelerator.scaler, self._accelerator.gradient_accumulation_steps
            norm = self._host.before_step(inner, scaler, None, lambda _: parts).total_norm
        self._has_news, is_skipped = True, self._host.incident is not None
        if is_skipped:
            for param in unclipped:
                param.grad = None
        for step in steps:
            step.settle(norm if is_skipped else None)
        return norm

    def _norm_without(self, others: Sequence[Tensor], norm_type: float = 2.0) -> Tensor:
        with set_aside(others):
            return fsdp_clip.clip_grad_norm_(self._models, math.inf, norm_type, **self._groups)

    def _are_all_zero(self, others: Sequence[Tensor]) -> bool:
        """Whether all gradients but those of `others` are zero or missing, on all ranks."""
        with _without_gradients():
            return bool(self._norm_without(others) == 0)

    def _steps_of(self, given: dict[int, Tensor]) -> list[_WrappedStep]:
        """The steps whose optimizers hold any of `given`. With only one, every call is for it."""
        steps = list(self._steps.values())
        holding = [s for s in steps if not given.keys().isdisjoint(held_by([s.optimizer]))]
        return holding if len(steps) > 1 else steps

    def _unscale(self, steps: list[_WrappedStep]) -> None:
        if self._accelerator.scaler is None:
            return
        for step in steps:
            try:
                self._accelerator.scaler.unscale_(step.optimizer.optimizer)
            except RuntimeError as error:
                if "already been called" not in str(error):
                    raise

    def _log_with_metrics(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._has_news:
            values, self._has_news = self._host.metrics() | values, False
        return self._log(values, *args, **kwargs)

    def _save(self, models: object, weights: object, folder: str) -> None:
        accelerator = self._accelerator
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            self._host.save(folder)

    def _load(self, models: object, folder: str) -> None:
        self._follow(self._norm_type)
        self._host.load(folder)

    def _let_go(self, *objects: Any) -> Any:
        """Stands in for `free_memory`. What is prepared next is a new run with the same options."""
        for holder in self._holders.values():
            holder.stop_looking()
        self._start(self.clipper.max_norm, self._host.assigned_options())
        return self._free_memory(*objects)


@contextlib.contextmanager
def _without_gradients() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No gradient to clip")
        yield


class _WrappedStep:
    """Stands in for the `step` of a prepared optimizer, to tell Accelerate of our skips."""

    skipped_norm: Tensor | None = None  # from a skip until the next step or decision

    def __init__(self, optimizer: Any, loss: StepLoss) -> None:
        self._loss = loss
        self.optimizer, self._original = optimizer, vars(optimizer).get("step")
        optimizer.step = self

    @property
    def __func__(self) -> Any:
        """A scheduler takes `step` for a method, and binds its function to the optimizer anew."""
        return lambda optimizer, *args, **kwargs: self(*args, **kwargs)

    def settle(self, skipped_norm: Tensor | None) -> None:
        self.skipped_norm = skipped_norm
        self.optimizer._is_overflow = skipped_norm is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self.optimizer
        step = self._original or type(optimizer).step.__get__(optimizer)
        if not optimizer.gradient_state.sync_gradients:
            return step(*args, **kwargs)
        self.settle(None)
        self._loss.close()  # also in a step without a clip
        result = step(*args, **kwargs)  # after a skip it only updates the scaler
        optimizer._is_overflow = optimizer._is_overflow or gate.is_shut(optimizer.optimizer)
        return result


Key = tuple[int, ...]  # the numbers of the optimizers that one call is for
_FILE = f"more_{STATE_FILE}"


class _ClipperPerSet(HostedClipper):
    """A clipper for each set of optimizers, so that an actor and a critic share no rule or count.

    `clipper` is that of the first set. What is assigned to it reaches all.
    """

    def __init__(self, max_norm: MaxNorm, options: Mapping[str, Any]) -> None:
        super().__init__(max_norm, options)
        self._first: Key | None = None
        self._others: dict[Key, GradClipper] = {}
        self._latest: Key | None = None

    def bind(self, model: Any, is_leader: bool, afresh: bool = False, **changes: Any) -> None:
        super().bind(model, is_leader, afresh, **changes)
        self._model, self._changes = model, changes
        self._rebuild_others(self._other_states())

    def choose(self, key: Key) -> None:
        """Say which set the next step is for. Every rank must call this."""
        if self._first is None:
            self._first = key
        if key != self._first and key not in self._others:
            self._others[key] = self.build(self._model, self._changes)
        self._latest = key

    def _clipper_of_step(self) -> GradClipper:
        if self._latest not in self._others:
            return self.clipper
        clipper = self._others[self._latest]
        for name in ASSIGNABLE:
            setattr(clipper, name, getattr(self.clipper, name))
        return clipper

    def metrics(self, is_logged: bool = True) -> dict[str, float]:
        """Those of the last call, but with the skips of all sets."""
        metrics = super().metrics(is_logged)
        if self._others:
            states = self.state_dict(), *self._other_states().values()
            metrics["clip/skips"] = float(sum(state["skipped_steps"] for state in states))
        return metrics

    def save(self, folder: str) -> None:
        save_atomically({"first": self._first, "others": self._other_states()}, Path(folder, _FILE))
        super().save(folder)

    def load(self, folder: str) -> None:
        """Every rank must call this. Without our file, all sets but the first start afresh."""
        super().load(folder)
        stored: dict[str, Any] = {"first": None, "others": {}}
        if (path := Path(folder, _FILE)).exists():
            stored = torch.load(path, weights_only=True)
        self._first = stored["first"]
        self._rebuild_others(stored["others"])

    def _other_states(self) -> dict[Key, dict[str, Any]]:
        return {key: clipper.state_dict() for key, clipper in self._others.items()}

    def _rebuild_others(self, states: Mapping[Key, Mapping[str, Any]]) -> None:
        self._others = {key: self.build(self._model, self._changes) for key in states}
        for key, state in states.items():
            self._others[key].load_state_dict(state)


class _AsCalled(nn.Module):
    """Holds `model` and, from its next forward on, the DDP wrapper through which it is called.

    Accelerate does not keep the wrappers that it makes, and only they know the replicas' group.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        with needed_by("the adapter under DDP", "call fsdp_clip.clip_grad_norm_ on the model"):
            running_wrapper()  # or the name would first be missed inside a forward
        self._original_module = model  # the names of parameters leave this attribute out
        self._local_sgd: weakref.WeakSet[Any] = weakref.WeakSet()
        self._hook = before_forward(model, self._look)

    def _look(self) -> None:
        wrapper = running_wrapper()
        if wrapper is not None and wrapper.module is self._original_module:
            self._original_module = wrapper
            self.stop_looking()

    def accepting_local_sgd(self) -> contextlib.AbstractContextManager[None]:
        """A context that accepts the unsynced gradients of Accelerate's `LocalSGD`."""
        from accelerate.local_sgd import LocalSGD

        wrapper = self._original_module
        if getattr(wrapper, "require_backward_grad_sync", True):
            return contextlib.nullcontext()
        if not self._local_sgd:  # nothing leads from the model to it
            found = instances_of(LocalSGD)
            self._local_sgd.update(each for each in found if vars(each).get("model") is wrapper)
        if not self._local_sgd:
            return contextlib.nullcontext()
        return replaced_attribute(wrapper, "require_forward_param_sync", True)

    def stop_looking(self) -> None:
        if self._hook:
            self._hook.remove()
