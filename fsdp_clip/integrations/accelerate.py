"""Clipping for loops that are written with Hugging Face's Accelerate."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fsdp_clip
from fsdp_clip import GradClipper

from ._adapter import HostedClipper, held_by, set_aside
from ._releases import require

require("accelerate", (1, 10), (2, 0))

__all__ = ["attach"]

_HIDING_BACKENDS = ("DEEPSPEED", "MEGATRON_LM", "XLA")


def attach(accelerator: Any, **options: Any) -> _Attachment:
    """Send `accelerator.clip_grad_norm_` through a `GradClipper`, which also skips bad steps.

    Call it after `accelerator.prepare`, on every rank. `options` go to `GradClipper`, and a
    `max_norm` among them takes the place of each call's.

    Returns:
        An object whose `clipper` is the `GradClipper`.
    """
    if not hasattr(accelerator, "_models"):
        raise TypeError(f"Expected an accelerate.Accelerator, not {type(accelerator).__name__}.")
    if isinstance(getattr(accelerator.clip_grad_norm_, "__self__", None), _Attachment):
        raise ValueError("fsdp_clip is already attached to this accelerator. Call attach once.")
    if (backend := accelerator.distributed_type.name) in _HIDING_BACKENDS:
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


def _wrapped(models: list[nn.Module]) -> list[nn.Module]:
    """Accelerate does not keep the DDP wrappers that it makes, and only they name the replicas."""
    wrappers = (
        each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)
    )
    by_module = {id(getattr(wrapper, "module", None)): wrapper for wrapper in wrappers}
    return [by_module.get(id(model), model) for model in models]


class _Attachment:
    def __init__(self, accelerator: Any, options: dict[str, Any]) -> None:
        self._accelerator = accelerator
        max_norm = options.pop("max_norm", None)
        self._follows_max_norm = max_norm is None
        self._host = HostedClipper(1.0 if max_norm is None else max_norm, options)
        self._groups: dict[str, Any] = {
            name: options.get(name) for name in ("pp_mesh", "process_group")
        }
        self._steps: dict[int, _Step] = {}
        self._prepared: object = None
        self._has_news = False
        self._follow(options.get("norm_type", 2.0))
        self._log = accelerator.log
        accelerator.clip_grad_norm_, accelerator.log = self._clip_grad_norm_, self._log_with_metrics
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(lambda models, folder: self._host.load(folder))

    @property
    def clipper(self) -> GradClipper:
        return self._host.clipper

    def _follow(self, norm_type: float) -> None:
        """Build the clipper, and again if more has been prepared or the order has changed."""
        models, optimizers = self._accelerator._models, self._accelerator._optimizers
        norm_type = float(self._host.options.get("norm_type", norm_type))
        prepared = [*map(id, models), *map(id, optimizers), norm_type]
        if prepared == self._prepared:
            return
        inside = {id(param) for model in models for param in model.parameters()}
        loose = [param for key, param in held_by(optimizers).items() if key not in inside]
        self._models = [*_wrapped(models), nn.ModuleDict({"unprepared": nn.ParameterList(loose)})]
        self._host.bind(self._models, self._accelerator.is_main_process, norm_type=norm_type)
        self._steps = {id(each): self._steps.get(id(each)) or _Step(each) for each in optimizers}
        self._prepared = prepared

    def _clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        only_measures = not isinstance(max_norm, Tensor) and max_norm == math.inf
        if not only_measures:
            self._follow(norm_type)
        given = {id(p): p for p in ([parameters] if isinstance(parameters, Tensor) else parameters)}
        known = {id(param): param for model in self._models for param in model.parameters()}
        if not given.keys() <= known.keys() | held_by(self._accelerator._optimizers).keys():
            raise ValueError(
                "Some of these parameters belong to no prepared model or optimizer. Pass them "
                "through accelerator.prepare, or clip them with fsdp_clip.clip_grad_norm_."
            )
        others = [param for key, param in known.items() if key not in given and param.is_leaf]
        steps = self._steps_of(given)
        optimizers = [step.optimizer for step in steps]
        if self._follows_max_norm and not only_measures:
            self.clipper.max_norm = max_norm
        held = held_by(optimizers)
        unclipped = [param for param in others if id(param) in held and param.requires_grad]
        if only_measures or unclipped:
            self._unscale(optimizers)
        if only_measures:
            with set_aside(others):
                return fsdp_clip.clip_grad_norm_(self._models, math.inf, norm_type, **self._groups)
        if self._host.result is not None and steps and all(step.skips for step in steps):
            return self._host.result.total_norm  # an earlier call has dropped these gradients
        if unclipped:  # they are stepped too, so a NaN among them has to show
            with set_aside(param for param in others if id(param) not in held):
                if not fsdp_clip.clip_grad_norm_(self._models, math.inf, **self._groups).isfinite():
                    others = [param for param in others if id(param) not in held]

        with set_aside(others):
            inner = [optimizer.optimizer for optimizer in optimizers]
            result = self._host.before_step(inner, self._accelerator.scaler, None)
        self._has_news = True
        if self._host.incident is not None:
            for param in unclipped:
                param.grad = None
            for step in steps:
                step.skip()
        return result.total_norm

    def _steps_of(self, given: dict[int, Tensor]) -> list[_Step]:
        """Those whose optimizers hold any of `given`. With only one, every call is for it."""
        steps = list(self._steps.values())
        holding = [s for s in steps if not given.keys().isdisjoint(held_by([s.optimizer]))]
        return holding if len(steps) > 1 else steps

    def _unscale(self, optimizers: list[Any]) -> None:
        if self._accelerator.scaler is None:
            return
        for optimizer in optimizers:
            try:
                self._accelerator.scaler.unscale_(optimizer.optimizer)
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


class _Step:
    """Stands in for the `step` of a prepared optimizer, to tell Accelerate of our skips."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.skips = optimizer, False
        self._original = vars(optimizer).get("step")
        optimizer.step = self

    def skip(self) -> None:
        self.skips = self.optimizer._is_overflow = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self.optimizer
        step = self._original or type(optimizer).step.__get__(optimizer)
        if not optimizer.gradient_state.sync_gradients:
            return step(*args, **kwargs)
        optimizer._is_overflow = False
        result = step(*args, **kwargs)  # it has no gradients to apply, but updates the scaler
        optimizer._is_overflow, self.skips = optimizer._is_overflow or self.skips, False
        return result
